"""The kernel for attention, in float32.

A warp takes 16 queries of one head through all the keys, 16 at a time. The scores never leave its registers.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_passes.lower.control import branch
from qpipe_passes.lower.cuda.architectures import Mma
from qpipe_passes.lower.cuda.block import Block, Buffer
from qpipe_passes.lower.cuda.products import multiply_float32
from qpipe_passes.lower.cuda.tiling import TILE_ROWS
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, fma, maximum, product, select, unravel
from qpipe_passes.lower.functions import exp_of_negative
from qpipe_passes.lower.gpu.attention import LOWEST, AttentionKernel, reciprocal
from qpipe_passes.lower.gpu.block import THREADS, WARP, Registers
from qpipe_passes.lower.gpu.weights import BAND, QUAD

WIDTH = 4  # features in one load
MOST_FEATURES = 80  # more would not fit the registers

_QUERIES = TILE_ROWS * THREADS // WARP  # of a block
_KEYS = 2 * BAND


@dataclass(frozen=True)
class MmaAttention(AttentionKernel):
    mma: Mma

    def _grid(self, result: tuple[Index, ...]) -> tuple[Index, ...]:
        batches, heads, queries, _ = self.sizes(result)
        return batches, heads, ceil_div(queries, _QUERIES)

    def blocks(self, shapes: Sequence[tuple[Index, ...]]) -> Index:
        return product(self._grid(shapes[-1]))

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        batch, head, part = unravel(block.number, self._grid(outputs[0].shape))
        query, key, value, result = self.heads(inputs[:3] + outputs, batch, head)
        line, place = block.lane // QUAD, block.lane % QUAD
        tokens = [part * _QUERIES + block.warp * TILE_ROWS + line + band for band in (0, BAND)]
        features = [place * WIDTH + first for first in range(0, query.features, QUAD * WIDTH)]
        queries = [
            [select(at < query.features, x, 0.0) for at in features for x in query.load(token, at, WIDTH)]
            for token in tokens
        ]
        # Band b of a group of four has the features 4 * column + b, so that loads and stores are wide.
        groups = range(0, value.features, BAND * WIDTH)

        def masked(score: Expr, token: Expr, other: Expr) -> Expr:
            return select(other < key.count, self.masked(score, inputs[3:], (batch, head, token, other)), -np.inf)

        def over_quad(values: Registers, combine: Callable[[Expr, Expr], Expr]) -> Registers:
            for distance in (1, 2):
                values = list(map(combine, values, block.exchange(values, distance)))
            return values

        def advance(turn: Expr, carried: Registers) -> Registers:
            largest, totals, accumulators = carried[:2], carried[2:4], [carried[4::2], carried[5::2]]
            first = turn * _KEYS
            keys = [[x for at in features for x in key.load(first + line + band, at, WIDTH)] for band in (0, BAND)]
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
            loaded = [[value.load(other, line * WIDTH + group, WIDTH) for other in own] for group in groups]
            columns = [list(band) for rows in loaded for band in zip(*rows, strict=True)]
            added = multiply_float32(block, self.mma, weights, columns, columns_fit=False)
            accumulators = [
                [fma(old, factor, new) for old, new in zip(*pair, strict=True)]
                for factor, *pair in zip(factors, accumulators, added, strict=True)
            ]
            return [*peaks, *totals, *(each for pair in zip(*accumulators, strict=True) for each in pair)]

        lowest, zero = constant(LOWEST, np.float32), constant(0, np.float32)
        initial = [lowest] * 2 + [zero] * (2 + 4 * WIDTH * len(groups))
        carried = block.fold(ceil_div(key.count, _KEYS), initial, advance)

        for band, (token, total) in enumerate(zip(tokens, over_quad(carried[2:4], operator.add), strict=True)):
            accumulators, factor = carried[4 + band :: 2], reciprocal(total, key.count)
            for number, group in enumerate(groups):
                for side in (0, 1):
                    feature, own = (
                        (2 * place + side) * WIDTH + group,
                        accumulators[2 * WIDTH * number + side :: 2][:WIDTH],
                    )
                    inside = (token < result.count) & (feature < result.features)
                    branch(inside, functools.partial(self.write, result, token, feature, own, factor))
