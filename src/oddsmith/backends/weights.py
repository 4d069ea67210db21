"""A weight as a checkpoint stores it."""

from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from oddsmith.base.arrays import Floats

WeightFormat = Literal["bfloat16", "float16", "float32"]

# NumPy has no bfloat16, so such weights travel as their bits. (ml_dtypes takes a second to import.)
STORAGE_TYPES: dict[WeightFormat, type[np.generic]] = {
    "bfloat16": np.uint16,
    "float16": np.float16,
    "float32": np.float32,
}


class Weight(NamedTuple):
    format: WeightFormat
    data: npt.NDArray[np.generic]

    def transposed(self) -> "Weight":
        return Weight(self.format, self.data.T)

    def widened(self) -> Floats:
        if self.format == "bfloat16":
            return (self.data.astype(np.uint32) << 16).view(np.float32)
        return self.data.astype(np.float32)

    def equals(self, other: "Weight") -> bool:
        return self.format == other.format and np.array_equal(self.data, other.data)
