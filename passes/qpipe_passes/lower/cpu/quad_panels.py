"""Exact dot products of bytes without VNNI, in five instructions for two steps.

The results of two `vpmaddubsw` are added in 16 bits, so four weights share each sum. That is exact while those of each
sign add up to at most 128. Where they do not, the packing takes 64 off the largest and lists its place. What the lists
stand for is 64 times a sum of inputs, which takes only additions, on vectors that run along the rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qpipe_passes.lower.control import fold, for_, in_chunks, while_
from qpipe_passes.lower.cpu.isa import WORD_PAIRS
from qpipe_passes.lower.cpu.memory import CACHE_LINE, Buffer, on_stack
from qpipe_passes.lower.cpu.panels import Accumulators, Panels, Tile
from qpipe_passes.lower.cpu.vectors import interleaved, transposed
from qpipe_passes.lower.expr import INDEX, Expr, Index, ceil_div, constant, index, maximum, minimum, round_up, select

_SAFE, _TAKEN = 128, 64
_QUADS = np.array([[0, 1, 4, 5], [2, 3, 6, 7]])  # of the weights of two steps
_ROUND = 128  # a column's entries whose sum fits 16 bits
_LAST = 31  # an entry's bit
_DEEPEST = (1 << 15) - 2
_MOST_ENTRIES = 0.25  # for each step, or the lists would add too much to the file


def _trim(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Makes flat weights safe, in place. Gives the places at which 64 was taken off, and those where it was added."""
    lanes, taken, added = weights.reshape(-1, 8).T.astype(np.int16, order="C"), [], []
    sizes = sum(np.abs(lanes[each]) for each in _QUADS.T) + np.abs(sum(lanes[each] for each in _QUADS.T))
    quad, number = np.nonzero(sizes > 2 * _SAFE)
    places = 8 * number[:, None] + _QUADS[quad]
    while True:
        quads = weights[places].astype(np.int16)
        signs = np.where(quads.sum(1) < 0, -1, 1)[:, None].astype(np.int16)
        risky = np.maximum(quads * signs, 0).sum(1) > _SAFE
        places, quads, signs = places[risky], quads[risky], signs[risky]
        largest = np.take_along_axis(places, (quads * signs).argmax(1)[:, None], 1)
        weights[largest] -= (_TAKEN * signs).astype(np.int8)
        taken.append(largest[signs > 0])
        added.append(largest[signs < 0])
        if not len(places):
            return np.sort(np.concatenate(taken)), np.sort(np.concatenate(added))


@dataclass(frozen=True)
class QuadPanels(Panels):
    """The second buffer has each vector's lists, after a table of where they begin.

    An entry has two places along the depth, counted from 1, or 0 for none: an input to add in its low half, and one to
    subtract in its high half. Its top bit ends a column. Long lists take several rounds over the vector's columns.
    """

    together: ClassVar[int] = 2

    def arrays(self, codes: np.ndarray) -> list[np.ndarray] | None:
        """From [group, column, depth]. None if too many weights are large."""
        lanes, depth = self.isa.lanes, 4 * self.steps
        if depth > _DEEPEST:
            return None
        weights = np.zeros((len(codes), round_up(codes.shape[1], self.width), depth), np.int8)
        weights[:, : codes.shape[1], : codes.shape[2]] = codes
        sides = [np.divmod(places, depth) for places in _trim(weights.reshape(-1))]
        lengths = np.maximum(*(np.bincount(column, minlength=weights.size // depth) for column, _ in sides))
        rounds = ceil_div(lengths.reshape(-1, lanes).max(1), _ROUND)
        firsts = np.append(0, np.cumsum(rounds))  # the number of each vector's first round
        vector = np.repeat(np.arange(len(rounds)), rounds)
        done = _ROUND * (np.arange(len(vector)) - firsts[vector])
        counts = (lengths.reshape(-1, lanes)[vector] - done[:, None]).clip(1, _ROUND)  # [round, lane]
        if counts.sum() > _MOST_ENTRIES * weights.size / 4:
            return None
        starts = len(firsts) + np.append(0, np.cumsum(counts))
        lists = np.zeros(starts[-1], np.uint32)
        lists[: len(firsts)], lists[starts[1:] - 1] = starts[lanes * firsts], 1 << _LAST
        for shift, (column, place) in zip((0, 16), sides, strict=True):
            later, rank = np.divmod(np.arange(len(column)) - np.searchsorted(column, column), _ROUND)
            at = starts[(firsts[column // lanes] + later) * lanes + column % lanes] + rank
            lists[at] |= (place + 1 << shift).astype(np.uint32)
        return [self.pack(weights).reshape(-1), lists]

    def product(self, total: Expr, rows: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
        first, second = (self.isa.byte_pairs(*each) for each in zip(rows, weights, strict=True))
        return WORD_PAIRS.multiply(self.isa, total, first + second, constant(1, np.int16, 2 * self.isa.lanes))

    @property
    def _strip_rows(self) -> int:
        """A vector of bytes. Its even ones are the first half of these rows, and its odd ones the second."""
        return 4 * self.isa.lanes

    @property
    def _strip_bytes(self) -> tuple[int, int]:
        """Of a strip's inputs as [place, row], and of its sums as [row, column]."""
        return (round_up(4 * self.steps, self._strip_rows) + 1) * self._strip_rows, 4 * self._strip_rows * self.width

    def block_scratch(self, rows: int) -> int:
        """The strips, after a line that says which rows are in use."""
        return CACHE_LINE + sum(self._strip_bytes) * ceil_div(rows, self._strip_rows)

    def _strip(self, scratch: Buffer, strip: Index) -> tuple[Buffer, Buffer]:
        inputs = scratch + (CACHE_LINE + strip * sum(self._strip_bytes))
        return inputs.view(np.uint8), (inputs + self._strip_bytes[0]).view(np.int32)

    def arrange_block(self, row: Callable[[Expr], Buffer], start: Expr, stop: Expr, scratch: Buffer) -> None:
        lanes, size, in_use = self.isa.lanes, self._strip_rows, scratch.view(np.int64)
        in_use[0], in_use[1] = start.astype(np.int64), stop.astype(np.int64)
        squares = on_stack(4 * lanes * lanes, np.int32)
        with for_(start // size, ceil_div(stop, size)) as strip:
            inputs, _ = self._strip(scratch, strip)
            inputs[0] = constant(0, np.uint8, size)

            def transpose(place: Index, count: int) -> None:
                with for_(0, lanes) as word:
                    numbers = (strip * size + 2 * word + at for at in (0, size // 2, 1, size // 2 + 1))
                    rows = [
                        row(minimum(maximum(at, start), stop - 1)).load_padded(place, count, size) for at in numbers
                    ]
                    halves = zip(interleaved(*rows[:2]), interleaved(*rows[2:]), strict=True)
                    quarters = (each for a, b in halves for each in interleaved(a.view(np.int16), b.view(np.int16)))
                    for number, words in enumerate(quarters):
                        squares[(number * lanes + word) * lanes] = words
                with for_(0, 4) as quarter:
                    target, square = inputs + (1 + place + 4 * quarter) * size, squares + quarter * lanes * lanes
                    for at, codes in enumerate(transposed([square.load(at * lanes, lanes) for at in range(lanes)])):
                        target[(at // 4 * 16 + at % 4) * size] = codes

            in_chunks(4 * self.steps, size, transpose)

    def _rounds(
        self,
        lists: Buffer,
        vector: Expr,
        zeros: list[Expr],
        terms: Callable[[Expr], list[Expr]],
        running: Sequence[Buffer],
        finish: Callable[[], None],
    ) -> None:
        """Calls `finish` when `running` has, for each of the `terms` of a place, its sum up to each column's end.

        The lists differ in length, and a loop for each would end in a branch that the processor cannot foresee.
        """
        step = zeros[0].lanes or 1

        def add(at: Expr, column: Expr, *totals: Expr) -> list[Expr]:
            entry = lists[at]
            added, taken = (terms(place.astype(INDEX)) for place in (entry & 0xFFFF, entry >> 16 & 0x7FFF))
            sums = [total + (one - other) for total, one, other in zip(totals, added, taken, strict=True)]
            for buffer, total in zip(running, sums, strict=True):
                buffer[(column + 1) * step] = total
            return [at + 1, column + (entry >> _LAST).astype(INDEX), *sums]

        def one_round(at: Expr) -> list[Expr]:
            at, *_ = while_([at, index(0), *zeros], lambda _, column, *__: column < self.isa.lanes, add)
            finish()
            return [at]

        for buffer, zero in zip(running, zeros, strict=True):
            buffer[0] = zero
        start, stop = (lists[vector + at].astype(INDEX) for at in (0, 1))
        while_([start], lambda at: at < stop, one_round)

    def prepare(self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer) -> None:
        lanes, size, half = self.isa.lanes, self._strip_rows, self._strip_rows // 2
        start, stop = (scratch.view(np.int64)[at].astype(INDEX) for at in (0, 1))
        running = [on_stack((lanes + 1) * half, np.uint16) for _ in range(2)]
        squares = on_stack(2 * lanes * lanes, np.int32)
        with for_(start // size, ceil_div(stop, size)) as strip, for_(0, self.vectors) as vector:
            inputs, sums = self._strip(scratch, strip)
            sums, halves = sums + vector * lanes, minimum(ceil_div(stop - strip * size, half), 2)
            with for_(0, halves * half, 4) as row:
                for at in range(4):
                    sums[(row + at) * self.width] = constant(0, np.int32, lanes)

            def terms(place: Expr) -> list[Expr]:
                """Both bytes as one number, and the odd one alone."""
                both = inputs.load(place * size, size).view(np.uint16)
                return [both, both >> 8]

            def finish() -> None:
                def split(column: Expr, earlier: list[Expr]) -> list[Expr]:
                    later = [each.load((column + 1) * half, half) for each in running]
                    both, odd = (one - other for one, other in zip(later, earlier, strict=True))
                    squares[column * lanes], squares[(lanes + column) * lanes] = both - (odd << 8), odd
                    return later

                fold(0, lanes, 1, [constant(0, np.uint16, half)] * 2, split)
                with for_(0, halves) as which:
                    square, own = squares + which * lanes * lanes, sums + which * half * self.width
                    for pair, words in enumerate(transposed([square.load(at * lanes, lanes) for at in range(lanes)])):
                        for row in 2 * pair, 2 * pair + 1:
                            factors = constant(_TAKEN << row % 2 * 16, np.int32, lanes).view(np.int16)
                            total = own.load(row * self.width, lanes)
                            own[row * self.width] = WORD_PAIRS.multiply(self.isa, total, words.view(np.int16), factors)

            zeros = [constant(0, np.uint16, half)] * 2
            self._rounds(buffers[1], panel * self.vectors + vector, zeros, terms, running, finish)

    def accumulate(
        self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer, tile: Tile, number: Expr, tiles: Index
    ) -> Accumulators:
        lanes, size, sums = self.isa.lanes, self._strip_rows, []
        for row in (number * tile.height + at for at in range(tile.height)):
            own = self._strip(scratch, row // size)[1] + row % size * self.width
            sums += [own.load(at, lanes) for at in range(0, self.width, lanes)]
        return self.multiply_panel(buffers[0], panel, tile, number, tiles, sums)

    def accumulate_row(self, buffers: Sequence[Buffer], panel: Expr, tile: Tile) -> Accumulators:
        lanes, row = self.isa.lanes, tile.rows(0)[0]
        running, sums = on_stack(lanes + 1, np.int32), on_stack(self.width, np.int32)

        def terms(place: Expr) -> list[Expr]:
            return [select(place > 0, row[maximum(place, 1) - 1].astype(np.int32), 0)]

        with for_(0, self.vectors) as vector:
            own = sums + vector * lanes
            own[0] = constant(0, np.int32, lanes)

            def finish() -> None:
                own[0] = own.load(0, lanes) + (running.load(1, lanes) - running.load(0, lanes)) * _TAKEN

            self._rounds(buffers[1], panel * self.vectors + vector, [constant(0, np.int32)], terms, [running], finish)
        starts = [sums.load(at, lanes) for at in range(0, self.width, lanes)]
        return self.multiply_panel(buffers[0], panel, tile, index(0), 1, starts)
