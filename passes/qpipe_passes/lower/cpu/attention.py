"""The kernel for attention, in float32.

A unit of work is one head and a panel of queries. Its scores are kept as [key, query], so that vectors run along the
queries and the softmax needs no sums across lanes. The head's keys and values are copied together first: where they
lie, their stride maps them to a few sets of the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qpipe_dialect.records import Step
from qpipe_passes.lower.control import branch, fold, for_, in_chunks
from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.cpu.kernel import Kernel, share
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.cpu.results import finished
from qpipe_passes.lower.expr import (
    Expr,
    Index,
    ceil_div,
    constant,
    fma,
    maximum,
    minimum,
    product,
    ravel,
    round_up,
    unravel,
)
from qpipe_passes.lower.functions import exp_of_negative

_AHEAD = 8  # tokens


def panel_width(isa: Isa) -> int:
    return 2 * isa.lanes


def _transposed(rows: list[Expr]) -> list[Expr]:
    """Of a square of vectors, by swapping ever smaller blocks."""
    size = len(rows)
    for block in (size >> shift for shift in range(1, size.bit_length())):
        low = [size + lane - block if lane & block else lane for lane in range(size)]
        high = [size + lane if lane & block else lane + block for lane in range(size)]
        rows = [rows[at & ~block].shuffle(high if at & block else low, rows[at | block]) for at in range(size)]
    return rows


def _products(
    depth: Index, scalars: Sequence[Callable[[Expr], Expr]], vector: Callable[[Expr], Expr], lanes: int
) -> list[Expr]:
    """For each row of scalars, its sum of products with the vectors."""

    def advance(step: Expr, totals: list[Expr]) -> list[Expr]:
        shared = vector(step)
        return [fma(scalar(step), shared, total) for scalar, total in zip(scalars, totals, strict=True)]

    return fold(0, depth, 1, [constant(0, np.float32, lanes)] * len(scalars), advance)


@dataclass(frozen=True)
class _Tokens:
    """One head of a tensor."""

    buffer: Buffer
    count: Index
    stride: Index

    def __getitem__(self, token: Index) -> Buffer:
        return self.buffer + token * self.stride


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """The mask comes as [batch, head, key, query], with whole panels of queries or just one."""

    name = "attention"

    scale: float
    tokens_first: tuple[bool, ...]
    steps: tuple[Step, ...]

    @property
    def _key_tile(self) -> int:
        return self.isa.registers * 3 // 8

    def scratch(self, keys: Index, features: Index, value_features: Index) -> Index:
        """In floats: a panel's factors, queries and scores, then the head's values and keys."""
        panel = panel_width(self.isa) * (1 + features + keys)
        return 4 * (panel + (features + value_features) * round_up(keys, self._key_tile))

    def _gathered(self, tokens: _Tokens, target: Buffer, is_new: Expr) -> _Tokens:
        """A short last tile repeats its last token."""
        length = product(tokens.buffer.shape[3:])

        def copy() -> None:
            with for_(0, round_up(tokens.count, self._key_tile)) as token:
                row = tokens[minimum(token, tokens.count - 1)]
                tokens[token + _AHEAD].prefetch(0, level=1)

                def move(at: Index, lanes: int) -> None:
                    target[token * length + at] = row.load(at, lanes)

                in_chunks(length, 4 * self.isa.lanes, move)

        branch(is_new, copy)
        return _Tokens(replace(target, shape=tokens.buffer.shape), tokens.count, length)

    def _head(self, buffer: Buffer, which: int, batch: Expr, head: Expr) -> _Tokens:
        if self.tokens_first[which]:
            return _Tokens(
                buffer + ravel((batch, 0, head, 0), buffer.shape), buffer.shape[1], product(buffer.shape[2:])
            )
        return _Tokens(buffer + ravel((batch, head, 0, 0), buffer.shape), buffer.shape[2], buffer.shape[3])

    def _load_queries(self, query: _Tokens, first: Expr, target: Buffer) -> None:
        """As [feature, query], scaled. A short last panel repeats its last query."""
        lanes, width = self.isa.lanes, panel_width(self.isa)
        with for_(0, width, lanes) as top:
            rows = [query[minimum(first + top + row, query.count - 1)] for row in range(lanes)]

            def square(feature: Index, count: int) -> None:
                for offset, column in enumerate(
                    _transposed([row.load_padded(feature, count, lanes) for row in rows])[:count]
                ):
                    target[(feature + offset) * width + top] = column * self.scale

            in_chunks(product(query.buffer.shape[3:]), lanes, square)

    def _score(self, key: _Tokens, queries: Buffer, mask: Callable[[Expr], Expr] | None, scores: Buffer) -> Expr:
        """Writes the scores, and returns the largest of each query."""
        width, height = panel_width(self.isa), self._key_tile

        def tile(top: Expr, largest: list[Expr]) -> list[Expr]:
            tokens = [minimum(top + row, key.count - 1) for row in range(height)]
            first = key[top]
            rows = [lambda step, row=row: (first + step)[row * key.stride] for row in range(height)]
            totals = _products(key.buffer.shape[3], rows, lambda step: queries.load(step * width, width), width)
            for token, total in zip(tokens, totals, strict=True):
                scores[token * width] = score = total if mask is None else total + mask(token)
                largest = [maximum(score, largest[0])]
            return largest

        return fold(0, key.count, height, [constant(-np.inf, np.float32, width)], tile)[0]

    def _mix(self, value: _Tokens, weights: Buffer, factors: Buffer, result: _Tokens, first: Expr) -> None:
        width, height = panel_width(self.isa), self.isa.registers // 4
        count = minimum(result.count - first, width)
        with for_(0, count, height) as top:

            def tile(feature: Index, lanes: int) -> None:
                rows = [lambda token, row=row: (weights + (token * width + top))[row] for row in range(height)]
                totals = _products(value.count, rows, lambda token: value[token].load(feature, lanes), lanes)
                for row, total in enumerate(totals):
                    query = minimum(top + row, count - 1)
                    result[first + query][feature] = finished(self.isa, total * factors[query], self.steps)

            in_chunks(product(value.buffer.shape[3:]), width, tile)

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: Buffer) -> None:
        width, (batches, *middle, features) = panel_width(self.isa), inputs[0].shape
        heads, tokens = middle[::-1] if self.tokens_first[0] else middle
        factors = scratch.view(np.float32)
        queries, scores = factors + width, factors + (1 + features) * width
        units = (batches, heads, ceil_div(tokens, width))
        start, stop = share(product(units))
        with for_(start, stop) as unit:
            batch, head, panel = unravel(unit, units)
            query, key, value, result = (
                self._head(each, at, batch, head) for at, each in enumerate(inputs[:3] + outputs)
            )

            is_new, copies = panel.equals(0) | unit.equals(start), scores + key.count * width
            value = self._gathered(value, copies, is_new)
            key = self._gathered(key, copies + round_up(key.count, self._key_tile) * value.stride, is_new)

            def mask(token: Expr) -> Expr:
                # An axis of length 1 is broadcast, and a dynamic one may turn out to be so.
                shape, position = inputs[3].shape, (batch, head, token, panel * width)
                at = ravel([minimum(where, size - 1) for where, size in zip(position, shape, strict=True)], shape)
                return inputs[3][at] if isinstance(shape[3], int) and shape[3] == 1 else inputs[3].load(at, width)

            self._load_queries(query, panel * width, queries)
            largest = self._score(key, queries, mask if len(inputs) > 3 else None, scores)

            def exponentiate(token: Expr, sums: list[Expr]) -> list[Expr]:
                scores[token * width] = weight = exp_of_negative(scores.load(token * width, width) - largest)
                return [sums[0] + weight]

            factors[0] = 1.0 / fold(0, key.count, 1, [constant(0, np.float32, width)], exponentiate)[0]
            self._mix(value, scores, factors, result, panel * width)
