"""The kernel for attention, in float32.

A warp takes 16 queries of one head through all the keys, 16 at a time. It keeps the largest score so far, and rescales
what it has summed when that grows, so the scores never leave its registers.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Step
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.control import branch
from qpipe_passes.lower.cuda.architectures import BAND, QUAD, WARP, Mma
from qpipe_passes.lower.cuda.block import THREADS, Block, Buffer, Registers
from qpipe_passes.lower.cuda.kernel import Kernel
from qpipe_passes.lower.cuda.products import multiply_float32
from qpipe_passes.lower.cuda.tiling import TILE_ROWS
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
    select,
    unravel,
)
from qpipe_passes.lower.functions import exp_of_negative

WIDTH = 4  # features in one load
MOST_FEATURES = 80  # more would not fit the registers

_QUERIES = TILE_ROWS * THREADS // WARP  # of a block
_KEYS = 2 * BAND


@dataclass(frozen=True)
class _Tokens:
    """One head of a tensor."""

    buffer: Buffer
    start: Expr
    count: Index
    stride: Index

    @property
    def features(self) -> int:
        return int(product(self.buffer.shape[3:]))

    def load(self, token: Expr, feature: Expr) -> Registers:
        """Past the end, the last token and the last features repeat."""
        at = minimum(token, self.count - 1) * self.stride + minimum(feature, self.features - WIDTH)
        return self.buffer.load(self.start + at, WIDTH)


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    name = "attention"

    mma: Mma
    scale: float
    tokens_first: tuple[bool, ...]
    steps: tuple[Step, ...]

    def _grid(self, query: tuple[Index, ...]) -> tuple[Index, ...]:
        heads, tokens = query[2:0:-1] if self.tokens_first[0] else query[1:3]
        return query[0], heads, ceil_div(tokens, _QUERIES)

    def blocks(self, shapes: Sequence[tuple[Index, ...]]) -> Index:
        return product(self._grid(shapes[0]))

    def _head(self, buffer: Buffer, which: int, batch: Expr, head: Expr) -> _Tokens:
        if self.tokens_first[which]:
            return _Tokens(buffer, ravel((batch, 0, head, 0), buffer.shape), buffer.shape[1], product(buffer.shape[2:]))
        return _Tokens(buffer, ravel((batch, head, 0, 0), buffer.shape), buffer.shape[2], buffer.shape[3])

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        batch, head, part = unravel(block.number, self._grid(inputs[0].shape))
        query, key, value, result = (self._head(each, at, batch, head) for at, each in enumerate(inputs[:3] + outputs))
        line, place = block.lane // QUAD, block.lane % QUAD
        tokens = [part * _QUERIES + block.warp * TILE_ROWS + line + band for band in (0, BAND)]
        features = [place * WIDTH + first for first in range(0, query.features, QUAD * WIDTH)]
        queries = [
            [select(at < query.features, x, 0.0) for at in features for x in query.load(token, at)] for token in tokens
        ]
        # Band b of a group of four has the features 4 * column + b, so that loads and stores are wide.
        groups = range(0, value.features, BAND * WIDTH)

        def masked(score: Expr, token: Expr, other: Expr) -> Expr:
            score = score * self.scale
            for mask in inputs[3:]:  # an axis of length 1 is broadcast, and a dynamic one may turn out to be so
                position = zip((batch, head, token, other), mask.shape, strict=True)
                score = score + mask[ravel([minimum(at, size - 1) for at, size in position], mask.shape)]
            return select(other < key.count, score, -np.inf)

        def over_quad(values: Registers, combine: Callable[[Expr, Expr], Expr]) -> Registers:
            for distance in (1, 2):
                values = list(map(combine, values, block.exchange(values, distance)))
            return values

        def advance(turn: Expr, carried: Registers) -> Registers:
            largest, totals, accumulators = carried[:2], carried[2:4], [carried[4::2], carried[5::2]]
            first = turn * _KEYS
            keys = [[x for at in features for x in key.load(first + line + band, at)] for band in (0, BAND)]
            own = [first + 2 * place + band + side for band in (0, BAND) for side in (0, 1)]
            scores = multiply_float32(block, self.mma, queries, keys, columns_fit=False)
            scores = [
                [masked(x, token, other) for x, other in zip(row, own, strict=True)]
                for row, token in zip(scores, tokens, strict=True)
            ]
            peaks = over_quad(
                [functools.reduce(maximum, row, old) for row, old in zip(scores, largest, strict=True)], maximum
            )
            weights = [[exp_of_negative(x - peak) for x in row] for row, peak in zip(scores, peaks, strict=True)]
            factors = [exp_of_negative(old - peak) for old, peak in zip(largest, peaks, strict=True)]
            totals = [sum(row, old * factor) for row, old, factor in zip(weights, totals, factors, strict=True)]
            loaded = [[value.load(other, line * WIDTH + group) for other in own] for group in groups]
            columns = [list(band) for rows in loaded for band in zip(*rows, strict=True)]
            added = multiply_float32(block, self.mma, weights, columns, columns_fit=False)
            accumulators = [
                [fma(old, factor, new) for old, new in zip(*pair, strict=True)]
                for factor, *pair in zip(factors, accumulators, added, strict=True)
            ]
            return [*peaks, *totals, *(each for pair in zip(*accumulators, strict=True) for each in pair)]

        lowest, zero = constant(float(np.finfo(np.float32).min), np.float32), constant(0, np.float32)
        initial = [lowest] * 2 + [zero] * (2 + 4 * WIDTH * len(groups))
        carried = block.fold(ceil_div(key.count, _KEYS), initial, advance)

        def write(token: Expr, feature: Expr, accumulators: Registers, factor: Expr) -> None:
            values = [epilogue.apply(each * factor, self.steps) for each in accumulators]
            result.buffer.store(result.start + token * result.stride + feature, values)

        for band, (token, total) in enumerate(zip(tokens, over_quad(carried[2:4], operator.add), strict=True)):
            accumulators, factor = carried[4 + band :: 2], 1.0 / total
            for number, group in enumerate(groups):
                for side in (0, 1):
                    feature, own = (
                        (2 * place + side) * WIDTH + group,
                        accumulators[2 * WIDTH * number + side :: 2][:WIDTH],
                    )
                    inside = (token < result.count) & (feature < result.features)
                    branch(inside, functools.partial(write, token, feature, own, factor))
