"""Weights and activations that both have a scale for each block. Each block is summed by the integer dot product.

A weight is an index of 2 to 8 bits into one table of int8. The indices are cut into planes of 8, 4, 2 and 1 bits, so
that no field straddles two bytes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qpipe_dialect.records import Window
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.control import fold, for_, in_chunks
from qpipe_passes.lower.cpu.decoding import pack_fields
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.memory import CACHE_LINE, FAR_AHEAD, Buffer
from qpipe_passes.lower.cpu.panels import Accumulators, Panels, Tile
from qpipe_passes.lower.cpu.table_panels import PIECE, in_pieces
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, fma, index, maximum, round_up, vector_of
from qpipe_passes.lower.stored import Levels
from qpipe_passes.lower.tensor import Tensor

_RUN = 8  # steps of the dot product, whose fields fill whole bytes in every plane
_SAFE = 127  # pairs of products of bytes with numbers up to this fit in 16 bits


@dataclass(frozen=True)
class BlockLoader(Loader):
    """Writes a row as int8 codes. Behind them, each block has its scale, and the number that its sum starts from."""

    block: int
    offset: int  # that is added to each weight, and that the start takes off again

    def copy(
        self, source: Buffer, result: Buffer, row: Expr, group: Expr, target: Buffer, length: int, padding: Index
    ) -> None:
        codes, behind = target.view(np.int8), target.view(np.int8) + round_up(self.depth, self.block)

        def write(at: Index, count: int) -> None:
            values, own = source.load_padded(row * self.depth + at, count, self.block), behind + at // self.block * 8
            # As integers, magnitudes keep their order, and NaN is the largest.
            scale = epilogue.block_scale(_total(values.view(np.int32) & 2**31 - 1, maximum).view(np.float32))
            steps = epilogue.block_codes(values, scale)
            codes[at], own.view(np.float32)[0] = steps.astype(np.int8), scale
            own.view(np.int32)[1] = _total(steps, Expr.__add__) * -self.offset

        in_chunks(self.depth, self.block, write)


def _total(vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Of any multiple of 32 lanes."""
    total, *rest = (vector.shuffle(range(at, at + 32)) for at in range(0, vector.lanes or 0, 32))
    for part in rest:
        total = combine(total, part)
    return total.total(combine)


@dataclass(frozen=True)
class BlockPanels(Panels):
    """The buffers are [panel, run, plane, column, 4], the blocks' scales, the channels' scales, and the table."""

    decodes: ClassVar[bool] = True
    copies: ClassVar[int] = 2  # the block's sum, and the float total

    block: int
    table: tuple[int, ...]

    @property
    def bits(self) -> int:
        return len(self.table).bit_length() - 1

    @property
    def blocks(self) -> int:
        return 4 * self.steps // self.block

    @property
    def planes(self) -> list[tuple[int, int]]:
        """The bits of each, and the bits before it."""
        return [(size, self.bits - self.bits % (2 * size)) for size in (8, 4, 2, 1) if self.bits & size]

    @property
    def offset(self) -> int | None:
        """What makes the weights unsigned, as x86 wants them. None if they must keep their signs to stay exact."""
        span, is_signed = max(self.table) - min(self.table), self.dot.row_type == np.int8
        return None if span > _SAFE and (self.dot.saturates or is_signed) else -min(self.table)

    @property
    def row_words(self) -> int:
        return self.steps + 2 * self.blocks

    @property
    def scratch(self) -> int:
        return 4 * (self.steps + self.blocks) * self.width

    def loader(self, window: Window | None, groups: int, depth: int) -> Loader:
        return BlockLoader(window, groups, depth, 4 * self.isa.lanes, self.block, self.offset or 0)

    def arrays(self, levels: Levels) -> list[np.ndarray]:
        runs = self.pack(levels.indices).reshape(-1, _RUN, 4 * self.width)
        planes = [pack_fields(runs >> low & 2**size - 1, size, np.uint8) for size, low in self.planes]
        scales = (self.by_panel(each).reshape(-1) for each in (levels.block_scales, levels.channel_scales))
        return [np.concatenate(planes, 1).reshape(-1), *scales, levels.table]

    def element(self, tensors: Sequence[Tensor], column: Index, step: Index) -> Expr:
        panel, lane, step, found = column // self.width, column % self.width, index(step), constant(0, np.uint32)
        run, number = (panel * self.steps + step // 4) // _RUN, step // 4 % _RUN
        for size, low in self.planes:
            byte = tensors[0][((run * self.bits + low + number * size // 8) * self.width + lane) * 4 + step % 4,]
            found |= (byte.astype(np.uint32) >> (number * size % 8).astype(np.uint32) & 2**size - 1) << low
        scale = tensors[1][(panel * self.blocks + step // self.block) * self.width + lane,].astype(np.float32)
        return tensors[3][found.astype(INDEX),].astype(np.float32) * (scale * tensors[2][column,])

    def _weights(self, indices: Expr) -> Expr:
        """With their offset."""
        entries = (np.array(self.table) + (self.offset or 0)).astype(np.uint8)
        if (np.diff(self.table) == 1).all():
            return indices + int(entries[0])
        entries = np.resize(entries, max(PIECE, len(entries)))

        def piece(first: int) -> Expr:
            table = vector_of(np.tile(entries[first : first + PIECE], self.isa.lanes // 4))
            return self.isa.shuffle_bytes(table, indices & PIECE - 1)

        return in_pieces(len(entries), indices, piece)

    def _decode(self, packed: Buffer, panel: Expr, step: Index) -> list[list[Expr]]:
        """The vectors of each step of the run that starts at `step`."""
        row, count = 4 * self.width, 4 * self.isa.lanes
        packed += (panel * self.steps + step) // _RUN * (self.bits * row)
        for line in range(0, self.bits * row, CACHE_LINE):
            packed.prefetch(FAR_AHEAD + line)

        def vector(number: int, start: int) -> Expr:
            indices = constant(0, np.uint8, count)
            for size, low in self.planes:
                byte, shift = divmod(number * size, 8)
                words = packed.load((low + byte) * row + start, count).view(np.uint32)  # x86 shifts no bytes
                moved = words >> shift - low if shift >= low else words << low - shift
                indices |= moved.view(np.uint8) & (2**size - 1) << low
            return self._weights(indices)

        return [[vector(number, start) for start in range(0, row, count)] for number in range(_RUN)]

    def _scales(self, buffers: Sequence[Buffer], panel: Expr, block: Expr) -> list[Expr]:
        own, lanes = buffers[1] + (panel * self.blocks + block) * self.width, self.isa.lanes
        own.prefetch(FAR_AHEAD // 4)
        return [own.load(at, lanes).astype(np.float32) for at in range(0, self.width, lanes)]

    def _step(self, sums: Accumulators, rows: Sequence[Buffer], step: Expr, vectors: Sequence[Expr]) -> Accumulators:
        codes = [self.row_vector(row, step).view(np.int8) for row in rows]
        pairs = zip(sums, ((x, weights) for x in codes for weights in vectors), strict=True)
        return [self._multiply(total, x, weights) for total, (x, weights) in pairs]

    def _multiply(self, total: Expr, x: Expr, weights: Expr) -> Expr:
        if self.dot.row_type == np.int8:
            return self.dot.multiply(self.isa, total, x, weights.view(np.int8))
        if self.offset is None:  # the signs move to the codes, which are never -128
            x, weights = self.isa.with_signs(x, weights.view(np.int8)), abs(weights.view(np.int8)).view(np.uint8)
        return self.dot.multiply(self.isa, total, weights, x)

    def _sum_blocks(
        self,
        rows: Sequence[Buffer],
        channel_scales: Buffer,
        add_block: Callable[[Expr, Accumulators], Accumulators],
        scales_of: Callable[[Expr], list[Expr]],
    ) -> Accumulators:
        lanes = self.isa.lanes

        def add_scaled(block: Expr, totals: Accumulators) -> Accumulators:
            behind = [row.view(np.int32) + (self.steps + 2 * block) for row in rows]
            sums = add_block(block, [own[1].broadcast(lanes) for own in behind for _ in range(self.vectors)])
            of_weights, of_rows = scales_of(block), [own.view(np.float32)[0] for own in behind]
            parts = zip(sums, ((first, second) for first in of_rows for second in of_weights), totals, strict=True)
            return [fma(own.astype(np.float32) * second, first, total) for own, (first, second), total in parts]

        totals = fold(0, self.blocks, 1, [constant(0, np.float32, lanes)] * (len(rows) * self.vectors), add_scaled)
        return [total * channel_scales.load(at % self.vectors * lanes, lanes) for at, total in enumerate(totals)]

    def accumulate_row(self, buffers: Sequence[Buffer], panel: Expr, tile: Tile) -> Accumulators:
        rows, steps = tile.rows(0), self.block // 4

        def add_block(block: Expr, sums: Accumulators) -> Accumulators:
            def add_run(start: Expr, sums: Accumulators) -> Accumulators:
                for number, vectors in enumerate(self._decode(buffers[0], panel, first := block * steps + start)):
                    sums = self._step(sums, rows, first + number, vectors)
                return sums

            return fold(0, steps, _RUN, sums, add_run)

        channels = buffers[2] + panel * self.width
        return self._sum_blocks(rows, channels, add_block, lambda block: self._scales(buffers, panel, block))

    def prepare(self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer) -> None:
        words, lanes = scratch.view(np.int32), self.isa.lanes
        with for_(0, self.steps, _RUN) as first:
            vectors = (vector for step in self._decode(buffers[0], panel, first) for vector in step)
            for number, vector in enumerate(vectors):
                words[first * self.width + number * lanes] = vector
        with for_(0, self.blocks) as block:
            for number, vector in enumerate(self._scales(buffers, panel, block)):
                words[(self.steps + block) * self.width + number * lanes] = vector

    def accumulate(
        self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer, tile: Tile, number: Expr, tiles: Index
    ) -> Accumulators:
        rows, steps, lanes = tile.rows(0), self.block // 4, self.isa.lanes

        def vectors(number: Expr) -> list[Expr]:
            words = scratch.view(np.uint32) + number * self.width
            return [words.load(at, lanes) for at in range(0, self.width, lanes)]

        def add_block(block: Expr, sums: Accumulators) -> Accumulators:
            def add_step(start: Expr, sums: Accumulators) -> Accumulators:
                step = block * steps + start
                return self._step(sums, rows, step, [each.view(np.uint8) for each in vectors(step)])

            return fold(0, steps, 1, sums, add_step)

        def scales_of(block: Expr) -> list[Expr]:
            return [each.view(np.float32) for each in vectors(block + self.steps)]

        return self._sum_blocks(rows, buffers[2] + panel * self.width, add_block, scales_of)
