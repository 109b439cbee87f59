"""Ops that combine the elements along axes, in an accumulator of at least 32 bits."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from torch_mlir.dialects import arith

from qpipe_passes.lower.control import fold
from qpipe_passes.lower.expr import Expr, Index, constant, index, maximum, minimum, product, select
from qpipe_passes.lower.onnx import maths
from qpipe_passes.lower.onnx.general import (
    accumulator,
    as_float,
    cast,
    common_shape,
    converted,
    expanded,
    mapped,
    over,
    reduced,
    widened,
)
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.serial import Array, in_rows
from qpipe_passes.lower.onnx.shapes import axis_flags, without
from qpipe_passes.lower.onnx.sizes import Truth, choose, position_of, with_axis
from qpipe_passes.lower.tensor import Tensor, elementwise, empty, generate, generic

_BLOCK = 2048


def lowest(dtype: np.dtype[Any]) -> float:
    return -math.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else int(np.iinfo(dtype).min)


def highest(dtype: np.dtype[Any]) -> float:
    return math.inf if dtype.kind == "f" else 1 if dtype.kind == "b" else int(np.iinfo(dtype).max)


def _single(on_floats: Any, on_signed: Any, on_unsigned: Any) -> Callable[[Expr, Expr], Expr]:
    """IREE vectorizes a reduction only if one op combines."""
    builders = {"f": on_floats, "i": on_signed, "u": on_unsigned}
    return lambda first, second: Expr(builders[first.dtype.kind](first.value, second.value), first.dtype)


LARGER = _single(arith.maximumf, arith.maxsi, arith.maxui)
SMALLER = _single(arith.minimumf, arith.minsi, arith.minui)


def _each(x: Tensor, formula: Callable[[Expr], Expr] = lambda value: value) -> Tensor:
    return elementwise([x], accumulator(x.dtype), lambda value: formula(widened(value)))


def _beside(
    x: Tensor, axes: Collection[int], others: Sequence[Tensor], body: Callable[..., Expr], dtype: Any
) -> Tensor:
    """Elementwise on `x` and on tensors that lack its `axes`."""
    loops, kept = range(x.rank), [axis for axis in range(x.rank) if axis not in axes]
    operands = [(x, loops), *((each, kept) for each in others), (empty(x.shape, dtype), loops)]
    return generic(operands, lambda value, *rest: body(widened(value), *rest[:-1]))


def _sum_in_blocks(node: Node, x: Tensor, axis: int) -> Tensor:
    """In a kernel of its own, since IREE would copy these loops into each element that reads the sum."""

    def line(row: Expr, source: Array, target: Array) -> None:
        (_, length, width), zero = source.shape, [constant(0, x.dtype)]
        outer, inner = row // maximum(width, 1), row % maximum(width, 1)

        def add_term(place: Expr, sums: list[Expr]) -> list[Expr]:
            return [sums[0] + source[outer, place, inner]]

        def add_block(start: Expr, sums: list[Expr]) -> list[Expr]:
            return [sums[0] + fold(start, minimum(start + _BLOCK, length), 1, zero, add_term)[0]]

        target[row,] = fold(0, length, _BLOCK, zero, add_block)[0]

    before, after = x.shape[:axis], x.shape[axis + 1 :]
    lines, count = x.reshape([product(before), x.shape[axis], product(after)]), product([*before, *after])
    return in_rows(node.graph, count, [lines], [empty([count], x.dtype)], line)[0].reshape([*before, *after])


def _sum(node: Node, x: Tensor, axes: Collection[int]) -> Tensor:
    """An axis that may be long is summed in blocks. In one chain, a million equal terms would be off by 1%."""
    for axis in sorted(axes, reverse=True):
        size = x.shape[axis]
        may_be_long = x.dtype == np.float32 and (isinstance(size, Expr) or size > 4 * _BLOCK)
        is_chain = may_be_long and not node.graph.native  # pyqpipe's own loops make blocks of any long sum
        x = _sum_in_blocks(node, x, axis) if is_chain else reduced(x, [axis], 0, operator.add)
    return x


def _largest(x: Tensor, axes: Collection[int]) -> Tensor:
    return reduced(_each(x), axes, lowest(x.dtype), LARGER)


def _smallest(x: Tensor, axes: Collection[int]) -> Tensor:
    return reduced(_each(x), axes, highest(x.dtype), SMALLER)


def _mean(node: Node, x: Tensor, axes: Collection[int]) -> Tensor:
    count = product([x.shape[axis] for axis in axes])

    def divide(total: Expr) -> Expr:
        if total.dtype.kind == "f":
            return total / as_float(count, total.dtype)
        quotient = abs(total) // index(maximum(count, 1)).astype(total.dtype)
        return select(total < 0, -quotient, quotient)

    return _each(_sum(node, _each(x), axes), divide)


def _floats(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else converted(x, np.float64)


def _exponentials(x: Tensor, axes: Collection[int]) -> tuple[Tensor, Tensor]:
    """Of `x` less its largest element, which is returned too."""
    top = _each(_largest(x, axes), lambda value: select(maths.is_infinite(value), 0, value))
    return _beside(x, axes, [top], lambda value, shift: maths.exp(value - shift), top.dtype), top


def _log_sum_exp(node: Node, x: Tensor, axes: Collection[int]) -> Tensor:
    terms, top = _exponentials(_floats(x), axes)
    return elementwise([_sum(node, terms, axes), top], top.dtype, lambda total, shift: maths.log(total) + shift)


REDUCTIONS: dict[str, Callable[[Node, Tensor, Collection[int]], Tensor]] = {
    "ReduceL1": lambda node, x, axes: _sum(node, _each(x, abs), axes),
    "ReduceL2": lambda node, x, axes: _each(
        _sum(node, _each(_floats(x), lambda value: value * value), axes), Expr.sqrt
    ),
    "ReduceLogSum": lambda node, x, axes: _each(_sum(node, _each(_floats(x)), axes), maths.log),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda _, x, axes: _largest(x, axes),
    "ReduceMean": _mean,
    "ReduceMin": lambda _, x, axes: _smallest(x, axes),
    "ReduceProd": lambda _, x, axes: reduced(_each(x), axes, 1, operator.mul),
    "ReduceSum": lambda node, x, axes: _sum(node, _each(x), axes),
    "ReduceSumSquare": lambda node, x, axes: _sum(node, _each(x, lambda value: value * value), axes),
}
_ON_HOST = {
    "ReduceMax": maths.larger,
    "ReduceMin": maths.smaller,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}


def _sorted_axes(x: Tensor, flags: Sequence[Truth]) -> tuple[Tensor, list[int]]:
    """`x` and its axes to reduce. If they are computed, it becomes a matrix with a row for each result."""
    if all(isinstance(flag, bool) for flag in flags):
        return x, [axis for axis, flag in enumerate(flags) if flag]
    kept = [choose(flag, 1, size) for flag, size in zip(flags, x.shape, strict=True)]
    gone = [choose(flag, size, 1) for flag, size in zip(flags, x.shape, strict=True)]

    def element(at: list[Expr]) -> Expr:
        return x[list(map(operator.add, position_of(at[0], kept), position_of(at[1], gone)))]

    return generate([product(kept), product(gone)], x.dtype, element), [1]


def _finished(node: Node, result: Tensor, shape: Sequence[Index]) -> Tensor:
    return converted(result, node.dtype).reshape(node.shape(shape))


@lowers(*_ON_HOST, host=True)
@lowers(*REDUCTIONS)
def reduce(
    node: Node, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    listed = node.integers(axes, length=None if keepdims else x.rank - node.rank)
    flags = axis_flags(node, listed, x.rank) if listed else [not noop_with_empty_axes] * x.rank
    ones = [choose(flag, 1, size) for flag, size in zip(flags, x.shape, strict=True)]
    shape = ones if keepdims else without(x.shape, flags, node.rank)
    if node.on_host and x.dtype.kind == "i" and not x.is_empty and all(flag is True for flag in flags):
        first, *rest = node.elements(x)
        for element in rest:
            first = _ON_HOST[node.op_type](first, element)
        return node.generate(node.shape(shape), lambda _: first)
    return _finished(node, REDUCTIONS[node.op_type](node, *_sorted_axes(x, flags)), shape)


@lowers("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node, x: Tensor) -> Tensor:
    result = REDUCTIONS["ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"](node, x, range(2, x.rank))
    return _finished(node, result, [*x.shape[:2], *[1] * (x.rank - 2)])


@lowers("GlobalLpPool")
def global_lp_pool(node: Node, x: Tensor, *, p: int = 2) -> Tensor:
    total = _sum(node, _each(x, lambda value: maths.power(abs(value), constant(p, value.dtype))), range(2, x.rank))
    root = _each(total, lambda value: maths.power(value, constant(1 / p, value.dtype)))
    return _finished(node, root, [*x.shape[:2], *[1] * (x.rank - 2)])


def _first_place(x: Tensor, axis: int, best: Tensor, last: bool) -> Tensor:
    """Where `best` lies along the axis. As in NumPy, a NaN beats every number."""
    missing = -1 if last else highest(np.dtype(np.int32))

    def place(at: list[Expr]) -> Expr:
        value = widened(x[at])
        found = value.equals(best[[*at[:axis], *at[axis + 1 :]]])
        return select(found | maths.is_nan(value) if x.dtype.kind == "f" else found, at[axis].astype(np.int32), missing)

    return reduced(generate(x.shape, np.int32, place), [axis], missing, LARGER if last else SMALLER)


@lowers("ArgMax", "ArgMin")
def place_of_extreme(node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    axis %= x.rank
    node.check(x.shape[axis] > 0, "has no elements to choose from")
    best = (_largest if node.op_type == "ArgMax" else _smallest)(x, [axis])
    places = _first_place(x, axis, best, bool(select_last_index))
    return _finished(node, places, with_axis(x.shape, axis, 1) if keepdims else places.shape)


@lowers("Hardmax")
def hardmax(node: Node, x: Tensor, *, axis: int = -1) -> Tensor:
    axis %= x.rank
    places = _first_place(x, axis, _largest(x, [axis]), False)
    return node.generate(
        x.shape, lambda at: cast(places[[*at[:axis], *at[axis + 1 :]]].equals(at[axis].astype(np.int32)), x.dtype)
    )


@lowers("Softmax")
def softmax(node: Node, x: Tensor, *, axis: int = -1) -> Tensor:
    axes = [axis % x.rank]
    terms, _ = _exponentials(x, axes)
    return _beside(terms, axes, [_sum(node, terms, axes)], lambda term, whole: cast(term / whole, x.dtype), x.dtype)


@lowers("LogSoftmax")
def log_softmax(node: Node, x: Tensor, *, axis: int = -1) -> Tensor:
    """The terms that are 1 are summed apart, or a probability near 1 would get a logarithm of 0."""
    axes = [axis % x.rank]
    terms, top = _exponentials(x, axes)
    ones = _sum(node, _each(terms, lambda term: select(term.equals(1), term, 0)), axes)
    others = _sum(node, _each(terms, lambda term: select(term.equals(1), 0, term)), axes)
    logs = elementwise([ones, others], top.dtype, lambda count, rest: maths.log1p(count - 1.0 + rest))
    return _beside(x, axes, [top, logs], lambda value, shift, log: cast(value - shift - log, x.dtype), x.dtype)


@lowers("LayerNormalization")
def layer_norm(
    node: Node,
    x: Tensor,
    gain: Tensor,
    offset: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    """`stash_type` is the type of the statistics that are returned."""
    axes = range(axis % x.rank, x.rank)
    mean = _mean(node, x, axes)
    squares = _beside(x, axes, [mean], lambda value, centre: (value - centre) * (value - centre), mean.dtype)
    inverse = _each(_mean(node, squares, axes), lambda variance: 1.0 / (variance + epsilon).sqrt())
    normal = _beside(x, axes, [mean, inverse], lambda value, centre, factor: (value - centre) * factor, mean.dtype)
    factors = [each for each in (gain, offset) if each is not None]
    node.check_equal(common_shape(node, [x.shape, *(each.shape for each in factors)], stretch=True), x.shape)
    factors = [
        each if all(isinstance(size, int) for size in each.shape) else expanded(each, x.shape) for each in factors
    ]

    def scaled(value: Expr, factor: Expr, *shift: Expr) -> Expr:
        return cast(sum(map(widened, shift), value * widened(factor)), x.dtype)

    kept = [*x.shape[: axes[0]], *[1] * len(axes)]
    statistics = [
        converted(each, np.float32 if stash_type == 1 else each.dtype).reshape(kept) for each in (mean, inverse)
    ]
    return [mapped(x.shape, x.dtype, [normal, *factors], scaled), *statistics]


@lowers("CumSum", "CumProd")
def running(node: Node, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    start, combine = (0, operator.add) if node.op_type == "CumSum" else (1, operator.mul)
    outer: Index = 1
    inner: Index = 1
    length: Index = 1
    passed: Truth = False
    for size, flag in zip(x.shape, axis_flags(node, node.integers(axis, length=1), x.rank), strict=True):
        outer, inner = outer * choose(passed | flag, 1, size), inner * choose(passed, size, 1)
        length, passed = choose(flag, size, length), passed | flag

    def line(row: Expr, source: Array, target: Array) -> None:
        _, steps, width = source.shape

        def step(time: Expr, totals: list[Expr]) -> list[Expr]:
            at = row // maximum(width, 1), index(steps) - 1 - time if reverse else time, row % maximum(width, 1)
            total = combine(totals[0], widened(source[at]))
            target[at] = cast(totals[0] if exclusive else total, x.dtype)
            return [total]

        fold(0, steps, 1, [constant(start, accumulator(x.dtype))], step)

    shape = [outer, length, inner]
    return in_rows(node.graph, outer * inner, [x.reshape(shape)], [empty(shape, x.dtype)], line)[0].reshape(x.shape)


@lowers("LRN")
def local_response(
    node: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    def element(at: list[Expr]) -> Expr:
        def add(tap: list[Index], total: Expr) -> list[Expr]:
            channel = at[1] + tap[0] - (size - 1) // 2
            value = widened(x[with_axis(at, 1, maximum(minimum(channel, x.shape[1] - 1), 0))])
            return [total + select((channel >= 0) & (channel < x.shape[1]), value * value, 0)]

        (total,) = over([size], [constant(0, accumulator(x.dtype))], add)
        return cast(widened(x[at]) * maths.power(total * (alpha / size) + bias, constant(-beta, total.dtype)), x.dtype)

    return node.generate(x.shape, element)
