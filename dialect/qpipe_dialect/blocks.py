"""Blocks of a tensor that share a parameter.

One size for each axis expresses per-tensor, per-channel and per-block. A size of 0 spans the whole axis,
and the last block of an axis may be short.
"""

from collections.abc import Sequence

import numpy as np


def block_counts(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-length // size) if size else 1 for length, size in zip(shape, block, strict=True))


def spread(parameters: np.ndarray, shape: Sequence[int], block: Sequence[int]) -> np.ndarray:
    """Repeats each block's parameter, so that the result broadcasts against a tensor of `shape`."""
    for axis, (length, size) in enumerate(zip(shape, block, strict=True)):
        if size > 1 and parameters.shape[axis] > 1:
            parameters = parameters.take(np.arange(length) // size, axis)
    return parameters


def reduce_blocks(function: np.ufunc, values: np.ndarray, block: Sequence[int]) -> np.ndarray:
    """One value for each block."""
    values = function.reduce(values, tuple(axis for axis, size in enumerate(block) if size == 0), keepdims=True)
    for axis, size in enumerate(block):
        if size > 1:
            values = function.reduceat(values, np.arange(0, values.shape[axis], size), axis)
    return values
