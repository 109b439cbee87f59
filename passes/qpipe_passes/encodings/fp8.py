"""8-bit floats with 4 bits of exponent and 3 of mantissa (E4M3), and a scale for each channel."""

from types import MappingProxyType

import numpy as np

from qpipe_dialect.blocks import reduce_blocks
from qpipe_dialect.records import MIN_SCALE
from qpipe_passes.encodings.base import WeightOptions, WeightPlan
from qpipe_passes.encodings.fixed_table import FixedTable
from qpipe_passes.numerics.narrow_floats import E4M3


class Float8(FixedTable):
    name = "fp8"
    presets = MappingProxyType({"fp8": WeightOptions(name)})
    widths = (8,)
    table, part, words = E4M3.table, E4M3.name, "float8 E4M3"

    def nearest(self, values: np.ndarray) -> np.ndarray:
        return E4M3.nearest(values)

    def scales(self, weight: np.ndarray, plan: WeightPlan) -> np.ndarray:
        peaks = reduce_blocks(np.maximum, np.abs(weight), plan.block).astype(np.float64)
        return np.maximum(peaks / E4M3.largest, MIN_SCALE).astype(np.float32)
