"""The Open Compute Project's MXFP4: 4-bit floats (E2M1), with a power of two as the scale of each block of 32."""

from types import MappingProxyType

import numpy as np

from qpipe_dialect.blocks import reduce_blocks, spread
from qpipe_dialect.records import MIN_SCALE
from qpipe_passes.encodings.base import WeightOptions, WeightPlan
from qpipe_passes.encodings.fixed_table import FixedTable
from qpipe_passes.numerics.narrow_floats import E2M1, as_small_as_exact


class MicroscaledFloat4(FixedTable):
    name = "mxfp4"
    presets = MappingProxyType({"mxfp4": WeightOptions(name, bits=4)})
    widths = (4,)
    table, part, words, block_size = E2M1.table, E2M1.name, "float4 E2M1", 32

    def nearest(self, values: np.ndarray) -> np.ndarray:
        return E2M1.nearest(values)

    def scales(self, weight: np.ndarray, plan: WeightPlan) -> np.ndarray:
        """The usual power puts a peak between 4 and 8, and cuts it at 6. Twice that is taken where it errs less."""
        peaks = reduce_blocks(np.maximum, np.abs(weight), plan.block)
        usual = np.maximum(np.ldexp(np.float32(1), np.frexp(peaks)[1] - 3), np.float32(MIN_SCALE))
        steps, entries = weight / spread(usual, weight.shape, plan.block), self.table.astype(np.float32)
        once, twice = (
            reduce_blocks(np.add, np.square(entries[self.nearest(steps / factor)] * factor - steps), plan.block)
            for factor in (1, 2)
        )
        return as_small_as_exact(np.where(twice < once, 2 * usual, usual))
