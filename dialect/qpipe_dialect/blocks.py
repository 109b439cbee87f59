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


def look_up(
    indices: np.ndarray, table: np.ndarray, shape: Sequence[int], block: Sequence[int], vector_axis: int
) -> np.ndarray:
    """The tensor of `shape` that `indices` stand for. `table` is [*blocks, entries, vector length]."""
    places = np.ix_(*map(np.arange, shape))
    blocks = (place // size if size else 0 for place, size in zip(places, block, strict=True))
    if (length := table.shape[-1]) == 1:
        return table[..., 0][(*blocks, indices)]
    entries = indices.take(np.arange(shape[vector_axis]) // length, vector_axis)
    return table[(*blocks, entries, places[vector_axis] % length)]
