"""What the kernels for attention share: finding a head's tokens, and masking a score."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Step
from qpipe_dialect.tensors import heads_first
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.expr import Expr, Index, constant, minimum, product, ravel, select
from qpipe_passes.lower.gpu.block import Buffer, Registers
from qpipe_passes.lower.gpu.kernel import Kernel

LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Tokens:
    """One head of a tensor."""

    buffer: Buffer
    start: Expr
    count: Index
    stride: Index

    @property
    def features(self) -> int:
        return int(product(self.buffer.shape[3:]))

    def load(self, token: Expr, feature: Expr, width: int) -> Registers:
        """Past the end, the last token and the last features repeat."""
        at = minimum(token, self.count - 1) * self.stride + minimum(feature, self.features - width)
        return self.buffer.load(self.start + at, width)


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """It keeps the largest score so far, and rescales what it has summed when that grows, so no scores are stored."""

    name = "attention"

    scale: float
    tokens_first: tuple[bool, ...]
    steps: tuple[Step, ...]

    def sizes(self, result: tuple[Index, ...]) -> tuple[Index, ...]:
        """Batches, heads, queries and features."""
        return tuple(heads_first(result, self.tokens_first[3]))

    def heads(self, buffers: Sequence[Buffer], batch: Expr, head: Expr) -> list[Tokens]:
        """Of the query, the key, the value and the result."""
        return [
            Tokens(each, ravel((batch, 0, head, 0), each.shape), each.shape[1], product(each.shape[2:]))
            if tokens_first
            else Tokens(each, ravel((batch, head, 0, 0), each.shape), each.shape[2], each.shape[3])
            for each, tokens_first in zip(buffers, self.tokens_first, strict=True)
        ]

    def masked(self, product: Expr, masks: Sequence[Buffer], position: Sequence[Expr]) -> Expr:
        """A mask's axis of length 1 is broadcast, and a dynamic one may turn out to be so."""
        score = product * self.scale
        for mask in masks:
            at = [0 if size == 1 else minimum(each, size - 1) for each, size in zip(position, mask.shape, strict=True)]
            score = score + mask[ravel(at, mask.shape)]
        return score

    def write(self, result: Tokens, token: Expr, feature: Expr, sums: Registers, factor: Expr) -> None:
        values = [epilogue.apply(each * factor, self.steps) for each in sums]
        result.buffer.store(result.start + token * result.stride + feature, values)


def reciprocal(total: Expr, keys: Index) -> Expr:
    """Of the sum of a query's weights. With no keys, the result is an empty sum."""
    return 1.0 / total if isinstance(keys, int) else select(keys > 0, 1.0 / total, constant(0, np.float32))
