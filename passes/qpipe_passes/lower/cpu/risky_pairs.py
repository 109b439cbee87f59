"""Makes `vpmaddubsw` exact. It saturates where two adjacent weights add up to more than 128.

The second weight of each such pair moves out of the panel, to a list for its column. There are few, and they differ
from column to column, so they are multiplied with vectors that run along the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_passes.lower.control import fold, for_, in_chunks
from qpipe_passes.lower.cpu.memory import CACHE_LINE, Buffer
from qpipe_passes.lower.cpu.panels import Accumulators, Panels, Tile
from qpipe_passes.lower.cpu.vectors import transposed
from qpipe_passes.lower.expr import INDEX, Expr, Index, ceil_div, constant, from_lanes, index, maximum, minimum

_MOST_EXTRAS = 0.25  # steps for each ordinary one, beyond which 16-bit weights are faster


def risky_pairs(weights: np.ndarray) -> np.ndarray:
    """Which pairs along the last axis could overflow a 16-bit sum of products with bytes."""
    even = weights[..., : weights.shape[-1] // 2 * 2]
    return np.abs(even[..., 0::2].astype(np.int16) + even[..., 1::2]) > 128


def saturates_often(weights: np.ndarray, lanes: int) -> bool:
    """Of [group, column, depth]. The columns of a vector take as long as the one with the longest list."""
    counts = risky_pairs(weights).sum(-1)
    longest = np.maximum.reduceat(counts, range(0, counts.shape[1], lanes), 1)
    return bool(longest.mean() > _MOST_EXTRAS * weights.shape[2] / 4)


def _second_bytes(words: Expr) -> Expr:
    """The second byte of each pair, and then zeros, which meet an entry's step."""
    count = 4 * (words.lanes or 0)
    order = [at for first in range(0, count, 4) for at in (first + 1, first + 3, count, count)]
    return words.view(np.uint8).shuffle(order, constant(0, np.uint8, count))


def _step(entries: Buffer, lane: int) -> Expr:
    return entries.view(np.uint16)[2 * lane + 1].astype(INDEX)


@dataclass(frozen=True)
class PanelsWithExtras(Panels):
    """The second buffer starts with where each vector's lists begin. Those lie side by side, padded with zeros.

    An entry has the step in its high half, and the weight in one of its two low bytes.
    """

    def split(self, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lanes = self.isa.lanes
        panel, column, step, pair = np.nonzero(risky_pairs(packed).transpose(0, 2, 1, 3))
        moved, column = (panel, step, column, 2 * pair + 1), panel * self.width + column
        entries = step << 16 | packed[moved].view(np.uint8).astype(np.int64) << 8 * pair
        packed[moved] = 0
        longest = np.bincount(column, minlength=len(packed) * self.width).reshape(-1, lanes).max(1)
        starts = len(longest) + 1 + lanes * np.append(0, np.cumsum(longest))
        lists, rank = np.zeros(starts[-1], np.uint32), np.arange(len(column)) - np.searchsorted(column, column)
        lists[: len(starts)], lists[starts[column // lanes] + rank * lanes + column % lanes] = starts, entries
        return packed, lists

    @property
    def _strip(self) -> int:
        """Words of scratch memory for one vector of rows: its steps, and then its sums as [row, column]."""
        return (self.steps + self.width) * self.isa.lanes

    def block_scratch(self, rows: int) -> int:
        """The strips, after a line that says which of them are in use."""
        return CACHE_LINE + 4 * self._strip * ceil_div(rows, self.isa.lanes)

    def _words(self, scratch: Buffer, strip: Index) -> Buffer:
        return (scratch + CACHE_LINE).view(np.int32) + strip * self._strip

    def _list(self, lists: Buffer, vector: Expr) -> tuple[Expr, Expr, int]:
        return lists[vector].astype(INDEX), lists[vector + 1].astype(INDEX), self.isa.lanes

    def arrange_block(self, row: Callable[[Expr], Buffer], start: Expr, stop: Expr, scratch: Buffer) -> None:
        lanes, in_use = self.isa.lanes, scratch.view(np.int64)
        first, end = start // lanes, ceil_div(stop, lanes)
        in_use[0], in_use[1] = first.astype(np.int64), end.astype(np.int64)
        with for_(first, end) as strip:
            rows = [row(minimum(maximum(strip * lanes + at, start), stop - 1)).view(np.int32) for at in range(lanes)]

            def square(step: Index, count: int) -> None:
                target = self._words(scratch, strip) + step * lanes
                for at, words in enumerate(transposed([each.load_padded(step, count, lanes) for each in rows])[:count]):
                    target[at * lanes] = _second_bytes(words)

            in_chunks(self.steps, lanes, square)

    def prepare(self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer) -> None:
        lanes, in_use = self.isa.lanes, scratch.view(np.int64)
        with for_(0, self.vectors) as vector, for_(in_use[0].astype(INDEX), in_use[1].astype(INDEX)) as strip:
            words = self._words(scratch, strip)

            def add(at: Expr, totals: Accumulators) -> Accumulators:
                entries, added = buffers[1] + at, []
                for lane, total in enumerate(totals):
                    x = words.load(_step(entries, lane) * lanes, lanes).view(np.uint8)
                    added.append(self.dot.multiply(self.isa, total, x, entries[lane].broadcast(lanes).view(np.int8)))
                return added

            zeros = [constant(0, np.int32, lanes)] * lanes
            sums = words + (self.steps + vector) * lanes
            for row, total in enumerate(
                transposed(fold(*self._list(buffers[1], panel * self.vectors + vector), zeros, add))
            ):
                sums[row * self.width] = total

    def accumulate(
        self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer, tile: Tile, number: Expr, tiles: Index
    ) -> Accumulators:
        lanes, sums = self.isa.lanes, []
        for row in (number * tile.height + at for at in range(tile.height)):
            own = self._words(scratch, row // lanes) + (self.steps * lanes + row % lanes * self.width)
            sums += [own.load(at, lanes) for at in range(0, self.width, lanes)]
        return self.multiply_panel(buffers[0], panel, tile, number, tiles, sums)

    def accumulate_row(self, buffers: Sequence[Buffer], panel: Expr, tile: Tile) -> Accumulators:
        lanes, words = self.isa.lanes, tile.rows(0)[0].view(np.int32)

        def add(at: Expr, totals: Accumulators) -> Accumulators:
            x = _second_bytes(from_lanes([words[_step(buffers[1] + at, lane)] for lane in range(lanes)]))
            return [self.dot.multiply(self.isa, totals[0], x, buffers[1].load(at, lanes).view(np.int8))]

        lists = (self._list(buffers[1], panel * self.vectors + vector) for vector in range(self.vectors))
        sums = [fold(*each, [constant(0, np.int32, lanes)], add)[0] for each in lists]
        return self.multiply_panel(buffers[0], panel, tile, index(0), 1, sums)
