"""The kernel for attention, in float32.

A block takes 64 queries of one head through all the keys, 32 at a time. A team of threads shares a few queries. Each
scores a few keys, and after the team has exchanged the weights through shared memory, each sums its own features.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_passes.lower.control import branch
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, fma, maximum, minimum, product, select, unravel
from qpipe_passes.lower.functions import exp_of_negative
from qpipe_passes.lower.gpu.attention import LOWEST, AttentionKernel, Tokens, reciprocal
from qpipe_passes.lower.gpu.block import Registers, chunks, int32
from qpipe_passes.lower.vulkan.block import Block, Buffer

_QUERIES, _KEYS = 64, 32
_UNROLLED = 4  # keys
_PITCH = _KEYS + 1  # of a team's weights. The spare slot spreads the teams over the banks


def _added(total: Expr, lefts: Sequence[Expr], rights: Sequence[Expr]) -> Expr:
    for left, right in zip(lefts, rights, strict=True):
        total = fma(left, right, total)
    return total


def _products(block: Block, query: Tokens, key: Tokens, tokens: Registers, others: Registers) -> list[Registers]:
    """[query, key]."""
    width = math.gcd(4, query.features)

    def add(turn: Expr, totals: Registers) -> Registers:
        queries = [query.load(token, turn * width, width) for token in tokens]
        keys = [key.load(other, turn * width, width) for other in others]
        pairs = ((left, right) for left in queries for right in keys)
        return [_added(total, *pair) for pair, total in zip(pairs, totals, strict=True)]

    return chunks(
        block.fold(query.features // width, [constant(0, np.float32)] * (len(tokens) * len(others)), add), len(others)
    )


@dataclass(frozen=True)
class SharedAttention(AttentionKernel):
    height: int  # the queries, and the keys, of a thread
    accumulators: int  # the most for each thread. Wider heads are split among blocks

    @property
    def team(self) -> int:
        return _KEYS // self.height

    @property
    def threads(self) -> int:
        return _QUERIES // self.height * self.team

    def _runs(self, features: Index) -> tuple[int, int]:
        """How many adjacent features make a run, and how many runs a thread has."""
        assert isinstance(features, int)
        width = math.gcd(4, features)
        return width, min(ceil_div(features, self.team * width), self.accumulators // (self.height * 4))

    def _grid(self, result: tuple[Index, ...]) -> tuple[Index, ...]:
        batches, heads, queries, features = self.sizes(result)
        return (
            batches,
            heads,
            ceil_div(queries, _QUERIES),
            ceil_div(features, self.team * math.prod(self._runs(features))),
        )

    def blocks(self, shapes: Sequence[tuple[Index, ...]]) -> Index:
        return product(self._grid(shapes[-1]))

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        batch, head, part, portion = unravel(block.number, self._grid(outputs[0].shape))
        query, key, value, result = self.heads(inputs[:3] + outputs, batch, head)
        height, members = self.height, self.team
        (team, member), (width, runs) = unravel(block.thread, (0, members)), self._runs(value.features)
        tokens = [part * _QUERIES + team * height + own for own in range(height)]
        features = [((portion * runs + run) * members + member) * width for run in range(runs)]
        # A slot has a number for each of a team's queries.
        peaks, weights = (
            block.shared(self.threads, np.float32, height),
            block.shared(_QUERIES // height * _PITCH, np.float32, height),
        )

        def advance(turn: Expr, carried: Registers) -> Registers:
            first, largest = turn * _KEYS, carried[:height]
            # Past the end the last key repeats, which leaves the largest score as it is. Its weights are 0.
            others = [minimum(first + member + own * members, key.count - 1) for own in range(height)]
            scores = [
                [self.masked(x, inputs[3:], (batch, head, token, other)) for x, other in zip(row, others, strict=True)]
                for row, token in zip(_products(block, query, key, tokens, others), tokens, strict=True)
            ]
            peaks[block.thread] = [functools.reduce(maximum, row) for row in scores]
            block.barrier()
            seen = zip(largest, *(peaks[team * members + each] for each in range(members)), strict=True)
            now = [functools.reduce(maximum, others, old) for old, *others in seen]
            for own, column in enumerate(zip(*scores, strict=True)):
                powers = [exp_of_negative(score - peak) for score, peak in zip(column, now, strict=True)]
                at = member + own * members
                weights[team * _PITCH + at] = [select(first + at < key.count, each, 0.0) for each in powers]
            block.barrier()

            def add(turn: Expr, sums: Registers) -> Registers:
                keys = [turn * _UNROLLED + each for each in range(_UNROLLED)]
                loaded = ([x for feature in features for x in value.load(first + at, feature, width)] for at in keys)
                columns, by_query = (
                    list(zip(*loaded, strict=True)),
                    zip(*(weights[team * _PITCH + at] for at in keys), strict=True),
                )
                return [
                    new
                    for own, (total, *row) in zip(by_query, chunks(sums, 1 + len(columns)), strict=True)
                    for new in (sum(own, total), *(_added(old, own, x) for old, x in zip(row, columns, strict=True)))
                ]

            factors = [exp_of_negative(old - peak) for old, peak in zip(largest, now, strict=True)]
            rows = zip(factors, chunks(carried[height:], 1 + runs * width), strict=True)
            # A choice between counts of 1 and 0 would fold to a cast of a Boolean, which IREE cannot lower.
            most = select(tokens[0] < query.count, int32(_KEYS), 0)
            count = ceil_div(minimum(int32(key.count) - first, most), _UNROLLED)
            return now + block.fold(count, [old * factor for factor, row in rows for old in row], add)

        # Each query's sums start with that of its weights.
        initial = [constant(LOWEST, np.float32)] * height + [constant(0, np.float32)] * (height * (1 + runs * width))
        carried = block.fold(ceil_div(key.count, _KEYS), initial, advance)
        for token, (total, *sums) in zip(tokens, chunks(carried[height:], 1 + runs * width), strict=True):
            factor = reciprocal(total, key.count)
            for feature, own in zip(features, chunks(sums, width), strict=True):
                inside = (token < result.count) & (feature < result.features)
                branch(inside, functools.partial(self.write, result, token, feature, own, factor))
