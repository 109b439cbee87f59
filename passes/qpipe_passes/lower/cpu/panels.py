"""Weights packed into panels of columns, and the loop that multiplies a tile of rows by one panel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qpipe_dialect.records import Window
from qpipe_passes.lower.control import fold
from qpipe_passes.lower.cpu import tiling
from qpipe_passes.lower.cpu.isa import Dot, Isa
from qpipe_passes.lower.cpu.loader import Loader
from qpipe_passes.lower.cpu.memory import CACHE_LINE, Buffer
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, index
from qpipe_passes.lower.tensor import Tensor

Accumulators = list[Expr]  # row by row, one for each vector of the panel

AHEAD = 2048  # bytes between a prefetch and its use, in weights that are read only once
_LONG_LOOP = 16  # dot products that make a loop's own cost small


@dataclass(frozen=True)
class Tile:
    """The depth lies in `taps` equal runs. `rows` gives the start of one of them in each row."""

    height: int
    taps: int
    rows: Callable[[Index], list[Buffer]]


@dataclass(frozen=True)
class Panels:
    """[panel, step, column, depth of the dot product]: the order in which the loop reads them."""

    decodes: ClassVar[bool] = False
    copies: ClassVar[int] = 1  # accumulators for each result
    together: ClassVar[int] = 1  # steps that `product` takes

    isa: Isa
    dot: Dot
    vectors: int
    steps: int

    @property
    def width(self) -> int:
        return self.vectors * self.isa.lanes

    @property
    def scratch(self) -> int:
        """Bytes that `prepare` needs."""
        return 0

    @property
    def row_words(self) -> int:
        return self.steps

    def tiles(self, rows: Index, weight_bytes: int, taps: int = 1) -> tuple[int, int]:
        """The rows in a tile, and the tiles in a block."""
        few = self.decodes and isinstance(rows, int) and rows <= tiling.FEW_ROWS
        height = 1 if few else tiling.tile_rows(self.isa, self.dot, self.vectors, rows, self.copies, self.together)
        return height, tiling.block_tiles(self.isa, rows, height, 4 * self.steps // taps, weight_bytes, self.decodes)

    def loader(self, window: Window | None, groups: int, depth: int) -> Loader:
        return Loader(window, groups, depth, 4 * self.isa.lanes)

    def for_plain_rows(self) -> "Panels | None":
        """The same weights, for whole tiles of rows that are read where they lie, and so are not arranged."""
        return None if self.decodes else self

    def arrange(self, row: Buffer) -> None:
        """Runs once on each row that is loaded."""

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """From [group, column, depth]. Each group gets whole panels."""
        padding = (0, 0), (0, -weights.shape[1] % self.width), (0, self.steps * self.dot.depth - weights.shape[2])
        padded = np.pad(weights, padding) if np.any(padding) else weights
        return padded.reshape(-1, self.width, self.steps, self.dot.depth).transpose(0, 2, 1, 3).copy()

    def by_panel(self, parameters: np.ndarray) -> np.ndarray:
        """[group, column, block] as [panel, block, column]."""
        padded = np.pad(parameters, ((0, 0), (0, -parameters.shape[1] % self.width), (0, 0)))
        return padded.reshape(-1, self.width, parameters.shape[2]).transpose(0, 2, 1)

    def element(self, tensors: Sequence[Tensor], column: Index, step: Index) -> Expr:
        """One float weight from the packed arrays, for a Gather that shares them."""
        return tensors[0][(column // self.width * self.steps + step) * self.width + column % self.width,].astype(
            np.float32
        )

    def block_scratch(self, rows: int) -> int:
        """The same, for a block of so many rows."""
        return self.scratch

    def arrange_block(self, row: Callable[[Expr], Buffer], start: Expr, stop: Expr, scratch: Buffer) -> None:
        """Runs once on the rows of a block that are loaded, before any `prepare`."""

    def prepare(self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer) -> None:
        """Runs once before a block of rows meets a panel."""

    def row_vector(self, row: Buffer, step: Index) -> Expr:
        word = row if self.dot.depth == 1 else row.view(np.int32)
        return word[step].broadcast(self.isa.lanes).view(self.dot.row_type)

    def product(self, total: Expr, rows: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        """Adds one row's products with one vector of columns, for the steps that go `together`."""
        return self.dot.multiply(self.isa, total, rows[0], weights[0])

    def multiply(
        self, weights: Buffer, tile: Tile, ahead: Buffer | None, pace: Index, sums: Accumulators | None = None
    ) -> Accumulators:
        """Adds to `sums`. While it works, it prefetches `pace` bytes for each step, starting at `ahead`."""
        count, steps, accumulators = (
            self.isa.lanes * self.dot.depth,
            self.steps // tile.taps,
            tile.height * self.vectors,
        )
        unroll = next(
            factor
            for factor in (4, 2, 1)
            if steps % factor == 0 and (factor // self.together - 1) * accumulators < _LONG_LOOP
        )

        def add_tap(tap: Expr, totals: Accumulators) -> Accumulators:
            rows = tile.rows(tap)

            def advance(first: Expr, totals: Accumulators) -> Accumulators:
                done = tap * steps + first
                if ahead is not None:
                    lines = ceil_div(unroll * pace, CACHE_LINE) if isinstance(pace, int) else unroll
                    for line in range(lines):
                        ahead.prefetch(done * pace + line * unroll * pace // lines)
                own = weights + done * (self.vectors * count)
                for step in range(0, unroll, self.together):
                    taken, kind = range(step, step + self.together), self.dot.weight_type
                    vectors = [
                        [own.load((at * self.vectors + vector) * count, count).astype(kind) for at in taken]
                        for vector in range(self.vectors)
                    ]
                    earlier, totals, places = iter(totals), [], [(first + at).astype(np.int64) for at in taken]
                    for row in rows:
                        x = [self.row_vector(row, at) for at in places]
                        totals += [self.product(next(earlier), x, vector) for vector in vectors]
                return totals

            return fold(0, steps, unroll, totals, advance)

        sums = sums or [constant(0, self.dot.accumulator, self.isa.lanes)] * accumulators
        return add_tap(index(0), sums) if tile.taps == 1 else fold(0, tile.taps, 1, sums, add_tap)

    def multiply_panel(
        self, packed: Buffer, panel: Expr, tile: Tile, number: Expr, tiles: Index, sums: Accumulators | None = None
    ) -> Accumulators:
        """Between them, the tiles prefetch the next panel."""
        size = self.steps * self.width * self.dot.depth
        weights = packed + panel * size
        pace = (tiles + (self.width * self.dot.depth * weights.dtype.itemsize - 1)) // tiles
        ahead = AHEAD if isinstance(tiles, int) and tiles == 1 else size * weights.dtype.itemsize
        return self.multiply(weights, tile, weights.view(np.int8) + (number * (pace * self.steps) + ahead), pace, sums)

    def accumulate(
        self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer, tile: Tile, number: Expr, tiles: Index
    ) -> Accumulators:
        """The accumulators of one tile of rows, out of `tiles`."""
        return self.multiply_panel(buffers[0], panel, tile, number, tiles)

    def accumulate_row(self, buffers: Sequence[Buffer], panel: Expr, tile: Tile) -> Accumulators:
        """Of a single row, with no `prepare` before it."""
        return self.accumulate(buffers, panel, buffers[0], tile, index(0), 1)
