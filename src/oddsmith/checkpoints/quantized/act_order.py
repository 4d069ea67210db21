"""Act-order: a matrix may name the group of each input, where others have groups of neighbours."""

import numpy as np

from oddsmith.backends.weights import FloatWeight, GroupedWeight, Weight
from oddsmith.checkpoints.quantized.codes import middle_code, strips
from oddsmith.checkpoints.quantized.matrix import refuse_damaged
from oddsmith.checkpoints.safetensors_file import StoredTensor


def regrouped(weight: GroupedWeight, index: StoredTensor) -> Weight:
    """For unsigned codes. Widened, unless the groups turn out to be of neighbours after all."""
    groups, (outputs, inputs) = index.array(), weight.shape
    if np.array_equal(groups, np.arange(inputs) // weight.group_size):
        return weight
    if groups.min() < 0 or groups.max() >= weight.scales.shape[1]:
        refuse_damaged(index, "names a group that has no scale")
    values = np.empty((outputs, inputs), np.float32)
    scales = weight.scales.widened()
    zeros = np.full(scales.shape, middle_code(weight.format), np.uint8) if weight.zeros is None else weight.zeros
    for strip in strips(outputs):
        values[strip] = weight.data[strip]
        values[strip] -= zeros[strip].take(groups, axis=1)
        values[strip] *= scales[strip].take(groups, axis=1)
    return FloatWeight("float32", values)
