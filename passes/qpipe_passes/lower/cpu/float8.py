"""Decodes float8 by moving its bits. A look-up in its table of 256 entries takes five times as many instructions."""

from dataclasses import dataclass, fields

import numpy as np

from qpipe_dialect.records import Accumulation
from qpipe_passes.lower import stored
from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.cpu.packing import WordTables
from qpipe_passes.lower.cpu.panels import Panels
from qpipe_passes.lower.cpu.table_panels import TablePanels, WordTablePanels
from qpipe_passes.lower.expr import Expr, Index, select
from qpipe_passes.lower.matrices import FloatWeights, Weights
from qpipe_passes.lower.microkernel import Packed
from qpipe_passes.numerics.narrow_floats import E4M3, with_table

_BIAS = 127 - 7  # between the exponents of the two types


@dataclass(frozen=True)
class Float8Panels(WordTablePanels):
    def _look_up(self, table: Buffer, indices: Expr) -> Expr:
        size = (indices & 0x7F).view(np.int32)
        subnormal = (size.astype(np.float32) * E4M3.step).view(np.int32)
        bits = select(size < 8, subnormal, (size << 20) + (_BIAS << 23))
        return (bits | ((indices & 0x80) << 24).view(np.int32)).view(np.float32)


class Float8Codes(WordTables):
    def serves(self, isa: Isa, accumulation: Accumulation) -> bool:
        return FloatWeights.serves(accumulation) and accumulation.weight == "float16"

    def panels(self, isa: Isa, weights: Weights, found: stored.Indices) -> TablePanels | str:
        panels = super().panels(isa, weights, found)
        return panels if isinstance(panels, str) else Float8Panels(*(getattr(panels, f.name) for f in fields(panels)))

    def pack(self, isa: Isa, weights: Weights, rows: Index | None) -> Packed[Panels] | str | None:
        found = stored.indices(weights)
        if not isinstance(found, stored.Indices) or with_table(found.tables) is not E4M3:
            return None
        has_nan = (found.indices & 0x7F == 0x7F).any()
        return None if has_nan else super().pack(isa, weights, rows)
