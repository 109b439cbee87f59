"""Where a window lies on its input, and the pools."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from qpipe_passes.lower.control import for_
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, index, maximum, product, ravel, select
from qpipe_passes.lower.onnx import maths
from qpipe_passes.lower.onnx.general import accumulator, cast, check_elements, over, where, widened
from qpipe_passes.lower.onnx.indexing import OUT_OF_RANGE
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.reductions import lowest
from qpipe_passes.lower.onnx.serial import Array, in_rows
from qpipe_passes.lower.onnx.sizes import Truth, choose, clamped, every, inside
from qpipe_passes.lower.tensor import Tensor, filled

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


@dataclass(frozen=True)
class Slide:
    """A window along one axis."""

    length: Index  # of the input
    taps: Index
    stride: int
    dilation: int
    before: Index
    after: Index
    count: Index  # of its positions

    def place(self, position: Index, tap: Index) -> Index:
        return position * self.stride + tap * self.dilation - self.before


def slides(
    node: Node,
    lengths: Sequence[Index],
    sizes: Sequence[Index],
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> list[Slide]:
    found = []
    for axis, (length, taps) in enumerate(zip(lengths, sizes, strict=True)):
        stride, dilation = (each[axis] if each else 1 for each in (strides, dilations))
        reach = (taps - 1) * dilation + 1
        before, after = list[Index](pads[axis :: len(sizes)]) if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            count = (length + stride - 1) // stride
            total = maximum((count - 1) * stride + reach - length, 0)
            before = (total + int(auto_pad == "SAME_LOWER")) // 2
            after = total - before
        else:
            room = length + before + after - reach + (stride - 1 if ceil_mode else 0)
            node.check(room >= -stride, "has an input that is smaller than its window")
            count = maximum(room + stride, 0) // stride
            if ceil_mode:  # a window must start before the padding at the end
                count = count - choose((count - 1) * stride >= length + before, 1, 0)
        found.append(Slide(length, taps, stride, dilation, before, after, count))
    return found


def tap_of(x: Tensor, window: Sequence[Slide], at: Sequence[Index], tap: Sequence[Index]) -> tuple[Expr, Truth]:
    """What the output at `at` sees at one tap, and whether that lies inside the input."""
    places = [slide.place(*each) for slide, *each in zip(window, at[2:], tap, strict=True)]
    within = every(inside(place, slide.length) for place, slide in zip(places, window, strict=True))
    return x[[*at[:2], *map(clamped, places, x.shape[2:])]], within


def _pooled(
    node: Node, x: Tensor, window: Sequence[Slide], element: Callable[[list[Expr]], Expr], number: int = 0
) -> Tensor:
    shape = node.shape([*x.shape[:2], *(slide.count for slide in window)], number)
    return node.read_from(x, shape, element, np.int64 if number else x.dtype)


@lowers("MaxPool", like=slides)
def max_pool(
    node: Node, x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **rest: Any
) -> list[Tensor]:
    window = slides(node, x.shape[2:], kernel_shape, **rest)
    order = slice(None, None, -1 if storage_order else 1)

    def best(at: list[Expr]) -> list[Expr]:
        def step(tap: list[Index], top: Expr, offset: Expr) -> list[Expr]:
            value, within = tap_of(x, window, at, tap)
            places = [slide.place(*each) for slide, *each in zip(window, at[2:], tap, strict=True)]
            here = index(ravel([*at[:2], *places[order]], [*x.shape[:2], *x.shape[2:][order]]))
            wins = ((widened(value) > top) | (offset < 0)) & within
            return [where(within, maths.larger(widened(value), top), top), select(wins, here, offset)]

        return over(kernel_shape, [constant(lowest(x.dtype), accumulator(x.dtype)), index(-1)], step)

    results = [_pooled(node, x, window, lambda at: cast(best(at)[0], x.dtype))]
    if len(node.op.results) > 1:
        results.append(_pooled(node, x, window, lambda at: best(at)[1].astype(np.int64), 1))
    return results


def _total(x: Tensor, window: Sequence[Slide], at: list[Expr], term: Callable[[Expr], Expr]) -> Expr:
    def step(tap: list[Index], total: Expr) -> list[Expr]:
        value, within = tap_of(x, window, at, tap)
        return [total + where(within, term(widened(value)), 0)]

    return over([slide.taps for slide in window], [constant(0, accumulator(x.dtype))], step)[0]


@lowers("AveragePool", like=slides)
def average_pool(
    node: Node, x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **rest: Any
) -> Tensor:
    window = slides(node, x.shape[2:], kernel_shape, **rest)

    if count_include_pad and any(slide.dilation > 1 for slide in window):
        fits = (slide.place(slide.count - 1, slide.taps - 1) < slide.length + slide.after for slide in window)
        fault = (
            "counts padding in a dilated window that ceil_mode adds, on which ONNX's tests and ONNX Runtime disagree"
        )
        node.check(every(fits), fault)

    def counted(slide: Slide, position: Expr) -> Expr:
        """What `ceil_mode` adds to the padding never counts."""
        before, after = (slide.before, slide.after) if count_include_pad else (0, 0)

        def step(tap: list[Index], count: Expr) -> list[Expr]:
            within = inside(slide.place(position, tap[0]) + before, slide.length + before + after)
            return [where(within, count + 1, count)]

        return over([slide.taps], [constant(0, np.int32)], step)[0]

    def element(at: list[Expr]) -> Expr:
        total, count = (
            _total(x, window, at, lambda value: value),
            functools.reduce(operator.mul, map(counted, window, at[2:])),
        )
        return cast(total / maximum(count, 1).astype(total.dtype), x.dtype)

    return _pooled(node, x, window, element)


@lowers("LpPool", like=slides)
def lp_pool(node: Node, x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **rest: Any) -> Tensor:
    window = slides(node, x.shape[2:], kernel_shape, **rest)

    def element(at: list[Expr]) -> Expr:
        total = _total(x, window, at, lambda value: functools.reduce(operator.mul, [abs(value)] * p))
        return cast(maths.power(total, constant(1 / p, total.dtype)), x.dtype)

    return _pooled(node, x, window, element)


@lowers("MaxUnpool")
def max_unpool(
    node: Node,
    x: Tensor,
    indices: Tensor,
    target: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """The indices are offsets into the whole result, as ONNX Runtime and PyTorch read them."""
    lengths = [
        (length - 1) * (strides[axis] if strides else 1) + size - sum(pads[axis :: len(kernel_shape)])
        for axis, (length, size) in enumerate(zip(x.shape[2:], kernel_shape, strict=True))
    ]
    shape = node.sized(node.integers(target, [*x.shape[:2], *lengths], x.rank))
    total, count = product(shape), product(x.shape)
    node.check_equal(x.shape, indices.shape)
    check_elements(node, indices, lambda each, _: inside(each.astype(INDEX), total), OUT_OF_RANGE)

    def write(_: Expr, values: Array, places: Array, result: Array) -> None:
        with for_(0, choose(result.shape[0] > 0, values.shape[0], 0)) as step:
            result[clamped(places[step,].astype(INDEX), result.shape[0]),] = values[step,]

    inputs = [x.reshape([count]), indices.reshape([count])]
    return in_rows(node.graph, 1, inputs, [filled([total], x.dtype)], write)[0].reshape(shape)
