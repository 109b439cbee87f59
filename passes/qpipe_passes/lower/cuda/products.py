"""A warp's product of bands of rows with bands of columns, of which each lane holds a few words."""

from collections.abc import Sequence

import numpy as np

from qpipe_passes.lower.cuda.architectures import Mma
from qpipe_passes.lower.cuda.block import Block
from qpipe_passes.lower.expr import Expr, constant
from qpipe_passes.lower.gpu.block import Registers

Accumulators = list[Registers]  # for each band of rows, the lane's two in each band of columns

_TF32 = -1 << 13  # the bits of a float32 that the tensor cores read


def zeros(mma: Mma, rows: int, columns: int) -> Accumulators:
    return [[constant(0, mma.accumulator)] * (2 * columns) for _ in range(rows)]


def multiply(
    block: Block, mma: Mma, rows: Sequence[Registers], columns: Sequence[Registers], accumulators: Accumulators
) -> Accumulators:
    tops, across = range(0, len(rows), mma.bands), range(len(columns))
    bands = range(mma.bands)
    tiles = [
        [accumulators[top + band][2 * at + side] for band in bands for side in (0, 1)] for top in tops for at in across
    ]
    for first in range(0, len(columns[0]), mma.words):
        words = range(first, first + mma.words)
        left = [[rows[top + band][word] for word in words for band in bands] for top in tops]
        tiles = block.mma(mma, left, [column[first : first + mma.words] for column in columns], tiles)
    return [
        [tiles[row // mma.bands * len(columns) + at][row % mma.bands * 2 + side] for at in across for side in (0, 1)]
        for row in range(len(rows))
    ]


def _high(x: Expr) -> Expr:
    return x.view(np.int32) & _TF32


def _split(bands: Sequence[Registers]) -> tuple[list[Registers], list[Registers]]:
    """Two TF32 numbers that add up to the first 22 bits of each float32."""
    low = [[_high(x - _high(x).view(np.float32)) for x in band] for band in bands]
    return [[_high(x) for x in band] for band in bands], low


def multiply_float32(
    block: Block, mma: Mma, rows: Sequence[Registers], columns: Sequence[Registers], *, columns_fit: bool
) -> Accumulators:
    """Nearly as exact as float32, from two products in TF32, or three unless the columns fit that type.

    The tensor cores do not round their sums to nearest, so the caller adds these short ones up.
    """
    (high, low), accumulators = _split(rows), zeros(mma, len(rows), len(columns))
    if columns_fit:
        right = [[x.view(np.int32) for x in band] for band in columns]
    else:
        right, rest = _split(columns)
        accumulators = multiply(block, mma, high, rest, accumulators)
    return multiply(block, mma, high, right, multiply(block, mma, low, right, accumulators))
