"""NormalFloat (QLoRA; Dettmers et al. 2023): indices into one fixed table, with a scale for each block."""

from statistics import NormalDist
from types import MappingProxyType

import numpy as np

from qpipe_passes.encodings.base import WeightOptions, WeightPlan
from qpipe_passes.encodings.fixed_table import FixedTable
from qpipe_passes.numerics.affine import Codes, weight_parameters

_ZERO = 7  # the index of 0
_TERNARY = Codes(bits=2)  # -1 to 1, like the table, so its scale is a block's largest magnitude


def _quantiles(count: int) -> np.ndarray:
    """Of the normal distribution above its median, evenly spaced in probability, and scaled to end at 1."""
    last = 1 - (1 / 30 + 1 / 32) / 2
    values = np.array([NormalDist().inv_cdf(share) for share in np.linspace(0.5, last, count + 1)[1:]])
    return values / values[-1]


TABLE = np.concatenate([-_quantiles(_ZERO)[::-1], [0], _quantiles(15 - _ZERO)]).astype(np.float32)
_MIDDLES = (TABLE[1:].astype(np.float64) + TABLE[:-1]) / 2


class NormalFloat(FixedTable):
    name = "nf4"
    presets = MappingProxyType({"nf4": WeightOptions(name, bits=4)})
    widths = (4,)
    table, zero, block_size = TABLE, _ZERO, 64
    part, words = "normal_float", "NormalFloat"

    def nearest(self, values: np.ndarray) -> np.ndarray:
        return sum((values > middle for middle in _MIDDLES), np.zeros(values.shape, np.uint8))

    def scales(self, weight: np.ndarray, plan: WeightPlan) -> np.ndarray:
        return weight_parameters(weight, plan.block, _TERNARY)[0]
