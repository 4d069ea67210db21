"""The types of the NumPy arrays that pass between packages."""

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]
Doubles = npt.NDArray[np.float64]
Ints = npt.NDArray[np.int32]
Indexes = npt.NDArray[np.intp]
