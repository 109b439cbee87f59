"""Decodes any composition of a mask, a table and scales, into floats or into integer codes.

It is several times slower than the panels for a single encoding, and takes whatever those do not.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qpipe_passes.lower.control import fold
from qpipe_passes.lower.cpu import fields
from qpipe_passes.lower.cpu.isa import FLOAT
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.cpu.panels import AHEAD, Accumulators, Panels, Tile
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, select, set_bits, vector_of


@dataclass(frozen=True)
class StreamPanels(Panels):
    """Each panel is a stream of bit fields in the order [depth, column], less those that its mask drops.

    `parts` names the buffers. Of "fields", "mask", "starts", "tables", "offsets", "zero_points", "scales" and "shifts",
    those that the encoding lacks are left out.
    """

    decodes: ClassVar[bool] = True

    parts: tuple[str, ...]
    bits: int
    field_type: np.dtype
    channels: int  # the depth repeats its blocks after so many steps
    block: int
    blocks: int
    zero_point_bits: int = 8
    masks_result: bool = False  # a dropped weight is 0, rather than what a field of 0 stands for
    vector_length: int = 1  # adjacent columns that share an index
    shared_entries: int = 0  # of the table, if all columns of a vector have the same

    @property
    def scratch(self) -> int:
        return 4 * self.steps * self.width

    def _weights(self, parts: dict[str, Buffer], panel: Expr, step: Expr, first: Expr) -> tuple[list[Expr], Expr]:
        """The vectors for one step along the depth, and the number of the next step's first field."""
        isa, lanes, vectors = self.isa, np.arange(self.isa.lanes, dtype=np.uint32), []
        kind = np.float32 if self.dot == FLOAT else np.int32
        block = panel * self.blocks + (step % self.channels // self.block if self.blocks > 1 else 0)
        parts["fields"].view(np.uint8).prefetch(first * self.bits // 8 + AHEAD, level=1)
        for start in range(0, self.width, isa.lanes):
            column, own = panel * self.width + start, block * self.width + start
            kept, places = None, vector_of(lanes // self.vector_length)
            count: Index = isa.lanes // self.vector_length
            if "mask" in parts:
                bit = (panel * self.steps * self.dot.depth + step) * self.width + start
                mask = (parts["mask"] + bit // 8).view(np.uint32)[0] >> (bit % 8).astype(np.uint32) & 2**isa.lanes - 1
                (kept, places), count = fields.kept_places(isa, mask), set_bits(mask).astype(INDEX)
            value = fields.read_fields(isa, parts["fields"], first, places, self.bits, self.field_type)
            first = first + count
            if kept is not None and not self.masks_result:
                value = select(kept, value, 0)
            if self.shared_entries:
                table = parts["tables"] + parts["offsets"][column].astype(INDEX)
                at = value * self.vector_length + vector_of(lanes % self.vector_length)
                value = fields.look_up(isa, table, at, self.shared_entries, kind)
            elif "tables" in parts:
                at = value * self.vector_length + parts["offsets"].load(column, isa.lanes)
                value = fields.one_by_one(parts["tables"], at)
            if "zero_points" in parts:
                stream = parts["zero_points"]
                value = value - fields.read_fields(
                    isa, stream, own, vector_of(lanes), self.zero_point_bits, self.field_type
                )
            value = value.astype(kind)
            if kept is not None and self.masks_result:
                value = select(kept, value, 0)
            if "scales" in parts:
                value = value * parts["scales"].load(own, isa.lanes).astype(np.float32)
            if "shifts" in parts:
                value = value - parts["shifts"].load(column, isa.lanes)
            vectors.append(value)
        return vectors, first

    def _each_step(
        self,
        buffers: Sequence[Buffer],
        panel: Expr,
        totals: Accumulators,
        use: Callable[[Expr, Accumulators, Accumulators], Accumulators],
    ) -> Accumulators:
        """Hands `use` each step's weights in the form that the dot product takes."""
        parts, size = dict(zip(self.parts, buffers, strict=True)), 32 // self.dot.depth

        def advance(step: Expr, carried: list[Expr]) -> list[Expr]:
            first = carried[0]
            words: list[Expr] = []
            for place in range(self.dot.depth):
                vectors, first = self._weights(parts, panel, step * self.dot.depth + place, first)
                if self.dot.depth > 1:
                    vectors = [(vector & 2**size - 1) << place * size for vector in vectors]
                words = [word | vector for word, vector in zip(words, vectors, strict=True)] if words else vectors
            return [first, *use(step, [word.view(self.dot.weight_type) for word in words], carried[1:])]

        dense = panel * (self.steps * self.dot.depth * self.width // self.vector_length)
        first = parts["starts"][panel].astype(INDEX) if "starts" in parts else dense
        return fold(0, self.steps, 1, [first, *totals], advance)[1:]

    def prepare(self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer) -> None:
        def store(step: Expr, vectors: Accumulators, _: Accumulators) -> Accumulators:
            for number, vector in enumerate(vectors):
                scratch[4 * (step * self.width + number * self.isa.lanes)] = vector
            return []

        self._each_step(buffers, panel, [], store)

    def accumulate(
        self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer, tile: Tile, number: Expr, tiles: Index
    ) -> Accumulators:
        return self.multiply(scratch.view(self.dot.weight_type), tile, None, 0)

    def accumulate_row(self, buffers: Sequence[Buffer], panel: Expr, tile: Tile) -> Accumulators:
        def add(step: Expr, vectors: Accumulators, totals: Accumulators) -> Accumulators:
            x = self.row_vector(tile.rows(0)[0], step)
            return [self.dot.multiply(self.isa, total, x, each) for total, each in zip(totals, vectors, strict=True)]

        return self._each_step(buffers, panel, [constant(0, self.dot.accumulator, self.isa.lanes)] * self.vectors, add)
