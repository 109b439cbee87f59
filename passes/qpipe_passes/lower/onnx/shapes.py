"""Ops that read a shape, change it, or make a tensor from one."""

import itertools
from collections.abc import Sequence

import numpy as np

from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, index, maximum, product, select
from qpipe_passes.lower.onnx.general import (
    accumulator,
    broadcast_position,
    cast,
    common_shape,
    converted,
    expanded,
)
from qpipe_passes.lower.onnx.known import known
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.sizes import Truth, choose, either, equal, every, from_end, inside
from qpipe_passes.lower.tensor import Tensor, empty


def axis_flags(node: Node, axes: Sequence[Index], rank: int) -> list[Truth]:
    """Whether each axis is among `axes`, which may be computed."""
    axes = [from_end(axis, rank) for axis in axes]
    distinct = (either(a < b, a > b) for a, b in itertools.combinations(axes, 2))
    node.check(every([*(inside(axis, rank) for axis in axes), *distinct]), "has an axis twice, or one out of range")
    return [either(*(equal(axis, number) for axis in axes)) for number in range(rank)]


def without(sizes: Sequence[Index], dropped: Sequence[Truth], rank: int) -> list[Index]:
    """The `rank` sizes that are left."""
    kept: list[Index] = [1] * rank
    place: Index = 0
    for size, flag in zip(sizes, dropped, strict=True):
        kept = [choose(equal(place, number), choose(flag, old, size), old) for number, old in enumerate(kept)]
        place = place + choose(flag, 0, 1)
    return kept


def _ones_at(sizes: Sequence[Index], flags: Sequence[Truth]) -> list[Index]:
    return [choose(flag, 1, size) for flag, size in itertools.zip_longest(flags, sizes, fillvalue=False)]


def _reshaped(node: Node, x: Tensor, sizes: Sequence[Index]) -> Tensor:
    return x.reshape(node.shape(sizes))


@lowers("Identity")
def identity(node: Node, x: Tensor) -> Tensor:
    return x


@lowers("Shape")
def shape(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = [index(size).astype(np.int64) for size in x.shape[start:end]]
    return known(sizes, [len(sizes)]) if sizes else empty([0], np.int64)


@lowers("Size")
def size(node: Node, x: Tensor) -> Tensor:
    return known([index(product(x.shape)).astype(np.int64)], [])


@lowers("Reshape")
def reshape(node: Node, x: Tensor, target: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = node.integers(target, length=node.rank)
    if not allowzero:
        asked[: x.rank] = [choose(equal(size, 0), old, size) for size, old in zip(asked, x.shape, strict=False)]
    free = [equal(size, -1) for size in asked]
    # An empty tensor does not say what -1 is, unless the sizes of 0 are kept ones, and cancel.
    kept = [every([equal(old, 0), equal(size, 0)]) for old, size in zip(x.shape, asked, strict=False)]
    total, rest = product(_ones_at(x.shape, kept)), product(_ones_at(_ones_at(asked, free), kept))
    sizes = [choose(flag, total // maximum(rest, 1), size) for flag, size in zip(free, asked, strict=True)]
    fits = [
        equal(product(sizes), product(x.shape)),
        sum(choose(flag, 1, 0) for flag in free) <= 1,
        *(size >= 0 for size in sizes),
    ]
    node.check(every(fits), "gets a number of elements that does not fit its shape")
    return _reshaped(node, x, sizes)


@lowers("Flatten")
def flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    return _reshaped(node, x, [product(x.shape[:axis]), product(x.shape[axis:])])


@lowers("Squeeze")
def squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None or axes.is_empty:
        dropped = [equal(size, 1) for size in x.shape]
        node.check(equal(sum(choose(flag, 0, 1) for flag in dropped), node.rank), "would give another rank")
    else:
        dropped = axis_flags(node, node.integers(axes, length=x.rank - node.rank), x.rank)
        ones = (equal(choose(flag, size, 1), 1) for flag, size in zip(dropped, x.shape, strict=True))
        node.check(every(ones), "removes an axis whose size is not 1")
    return _reshaped(node, x, without(x.shape, dropped, node.rank))


@lowers("Unsqueeze")
def unsqueeze(node: Node, x: Tensor, axes: Tensor) -> Tensor:
    sizes: list[Index] = []
    place: Index = 0
    for flag in axis_flags(node, node.integers(axes, length=node.rank - x.rank), node.rank):
        size: Index = 1
        for number, old in enumerate(x.shape):
            size = choose(equal(place, number), old, size)
        sizes.append(choose(flag, 1, size))
        place = place + choose(flag, 0, 1)
    return _reshaped(node, x, sizes)


@lowers("Expand", host=True)
def expand(node: Node, x: Tensor, target: Tensor) -> Tensor:
    sizes = node.sized(common_shape(node, [x.shape, node.integers(target, length=node.rank)], stretch=True))
    if node.on_host:
        return node.generate(sizes, lambda at: x[broadcast_position(x, at, sizes)])
    return expanded(x, sizes)


@lowers("ConstantOfShape", host=True)
def constant_of_shape(node: Node, target: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    sizes = node.sized(node.integers(target, length=node.rank))
    return node.generate(sizes, lambda _: constant(0 if value is None else value.item(), node.dtype))


def _count(start: Expr, limit: Expr, step: Expr) -> Expr:
    if start.dtype.kind == "f":
        steps = ((limit - start) / step).ceil()
        return select(steps > 0, steps, 0).astype(np.int64).astype(INDEX)
    start, limit, step = (each.astype(INDEX) for each in (start, limit, step))
    distance, stride = select(step < 0, start - limit, limit - start), maximum(abs(step), 1)
    count: Expr = (maximum(distance, 0) + stride - 1) // stride
    return count


@lowers("Range", host=True)
def count_up(node: Node, *operands: Tensor, stash_type: int = 1) -> Tensor:
    """Half precision is computed in float32, whatever `stash_type` allows."""
    start, limit, step = (node.elements(converted(each, accumulator(each.dtype)))[0] for each in operands)
    node.check(~step.equals(0), "has a step of 0")
    sizes = node.shape([_count(start, limit, step)])
    return node.generate(sizes, lambda at: cast(start + at[0].astype(np.int32).astype(step.dtype) * step, node.dtype))


@lowers("EyeLike")
def eye(node: Node, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    """The result's type says what `dtype` does."""
    return node.generate(x.shape, lambda at: cast(at[1].equals(at[0] + k), node.dtype))
