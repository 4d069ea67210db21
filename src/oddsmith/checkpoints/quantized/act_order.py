"""Act-order: a matrix may name the group of each input, where others have groups of neighbours."""

import numpy as np

from oddsmith.backends.weights import FloatWeight, GroupedWeight, Weight
from oddsmith.checkpoints.quantized.codes import strips
from oddsmith.checkpoints.quantized.matrix import refuse_damaged
from oddsmith.checkpoints.safetensors_file import StoredTensor


def regrouped(weight: GroupedWeight, index: StoredTensor) -> Weight:
    """Widened, unless the groups turn out to be of neighbours after all."""
    groups, (outputs, inputs) = index.array(), weight.shape
    if np.array_equal(groups, np.arange(inputs) // weight.group_size):
        return weight
    if groups.min() < 0 or groups.max() >= weight.scales.shape[1]:
        refuse_damaged(index, "names a group that has no scale")
    values = np.empty((outputs, inputs), np.float32)
    for strip in strips(outputs):
        scales = FloatWeight(weight.scales.format, weight.scales.data[strip][:, groups])
        zeros = None if weight.zeros is None else weight.zeros[strip][:, groups]
        values[strip] = GroupedWeight(weight.format, weight.data[strip], 1, scales, zeros).widened()
    return FloatWeight("float32", values)
