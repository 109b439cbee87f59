"""Ops that read or write where a tensor of indices says. An index out of range stops the call."""

import operator
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from qpipe_passes.graph import CHECKED
from qpipe_passes.lower.control import for_
from qpipe_passes.lower.expr import INDEX, Expr, Index, index, product, select
from qpipe_passes.lower.onnx import maths
from qpipe_passes.lower.onnx.general import cast, check_elements, is_column, widened
from qpipe_passes.lower.onnx.known import Constant
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.onnx.serial import Array, apart_from, in_rows
from qpipe_passes.lower.onnx.sizes import Truth, choose, clamped, equal, every, from_end, position_of, with_axis
from qpipe_passes.lower.tensor import Tensor, generate, masked

OUT_OF_RANGE = "has an index out of range"
Reduction = Literal["none", "add", "mul", "max", "min"]
_UPDATES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "none": lambda _, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": maths.larger,
    "min": maths.smaller,
}


def in_range(element: Expr, size: Index) -> Expr:
    """Compared in the index's own type, since a GPU's positions have only 32 bits."""
    limit = index(size).astype(element.dtype)
    return (element >= -limit) & (element < limit)


def _place(element: Expr, size: Index) -> Index:
    return clamped(from_end(element.astype(INDEX), size), size)


def _check_axis(node: Node, indices: Tensor, size: Index) -> None:
    if isinstance(indices, Constant):
        if not indices.is_empty:
            node.check(every([size > int(indices.array.max()), size >= -int(indices.array.min())]), OUT_OF_RANGE)
    elif CHECKED not in node.op.attributes:
        check_elements(node, indices, lambda element, _: in_range(element, size), OUT_OF_RANGE)


def _check_tuples(node: Node, indices: Tensor, sizes: Sequence[Index]) -> None:
    def holds(element: Expr, at: Sequence[Index]) -> Truth:
        size = sizes[0]
        for number, other in enumerate(sizes[1:], 1):
            size = choose(equal(at[-1], number), other, size)
        return in_range(element, size)

    check_elements(node, indices, holds, OUT_OF_RANGE)


def _check_elementwise(node: Node, x: Tensor, indices: Tensor, axis: int) -> None:
    fits = (indices.shape[each] <= x.shape[each] for each in range(x.rank) if each != axis)
    node.check(every(fits), "has more indices than data along an axis")
    _check_axis(node, indices, x.shape[axis])


@lowers("Gather", host=True)
def gather(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.rank
    size, end = x.shape[axis], axis + indices.rank
    _check_axis(node, indices, size)
    shape = node.shape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    is_apart = is_column(x, with_axis(x.shape, axis, product(indices.shape)))

    def element(at: list[Expr]) -> Expr:
        outer = map(masked, at[:axis]) if is_apart else at[:axis]
        return x[[*outer, _place(indices[at[axis:end]], size), *at[end:]]]

    return node.read_from(x, shape, element)


@lowers("GatherElements")
def gather_elements(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.rank
    _check_elementwise(node, x, indices, axis)
    return node.read_from(x, indices.shape, lambda at: x[with_axis(at, axis, _place(indices[at], x.shape[axis]))])


def _tuple_length(node: Node, indices: Tensor, length: int) -> int:
    """The ranks fix it, also where the last size of `indices` is free."""
    node.check(equal(indices.shape[-1], length), f"needs indices in tuples of {length}")
    return length


@lowers("GatherND")
def gather_tuples(node: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    outer = indices.rank - 1
    end = batch_dims + _tuple_length(node, indices, outer + x.rank - batch_dims - node.rank)
    sizes = x.shape[batch_dims:end]
    node.check_equal(x.shape[:batch_dims], indices.shape)
    _check_tuples(node, indices, sizes)

    def element(at: list[Expr]) -> Expr:
        places = [_place(indices[[*at[:outer], number]], size) for number, size in enumerate(sizes)]
        return x[[*at[:batch_dims], *places, *at[outer:]]]

    return node.read_from(x, node.shape([*indices.shape[:-1], *x.shape[end:]]), element)


def _update(target: Array, position: Sequence[Index], new: Expr, reduction: str, is_bool: bool) -> None:
    combine = _UPDATES["max" if is_bool and reduction == "add" else reduction]
    target[position] = cast(combine(widened(target[position]), widened(new)), target.dtype)


@lowers("ScatterElements")
def scatter_elements(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    axis %= x.rank
    node.check_equal(indices.shape, updates.shape)
    _check_elementwise(node, x, indices, axis)

    def line(row: Expr, places: Array, values: Array, target: Array) -> None:
        at = position_of(row, with_axis(places.shape, axis, 1))
        with for_(0, choose(target.shape[axis] > 0, places.shape[axis], 0)) as step:
            here = with_axis(at, axis, step)
            there = with_axis(at, axis, _place(places[here], target.shape[axis]))
            _update(target, there, values[here], reduction, x.dtype == bool)

    inputs = [apart_from(node.graph, x, each) for each in (indices, updates)]
    return in_rows(node.graph, product(with_axis(indices.shape, axis, 1)), inputs, [x], line)[0]


@lowers("ScatterND")
def scatter_tuples(node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    length = _tuple_length(node, indices, indices.rank - 1 + x.rank - updates.rank)
    node.check_equal(updates.shape, [*indices.shape[:-1], *x.shape[length:]])
    _check_tuples(node, indices, x.shape[:length])
    count, width = product(indices.shape[:-1]), product(x.shape[length:])

    def write(_: Expr, places: Array, values: Array, target: Array) -> None:
        with for_(0, choose(product(target.shape) > 0, places.shape[0], 0)) as row:
            there = [_place(places[row, number], size) for number, size in enumerate(target.shape[:-1])]
            with for_(0, target.shape[-1]) as step:
                _update(target, [*there, step], values[row, step], reduction, x.dtype == bool)

    inputs = [indices.reshape([count, length]), updates.reshape([count, width])]
    inputs = [apart_from(node.graph, x, each) for each in inputs]
    return in_rows(node.graph, 1, inputs, [x.reshape([*x.shape[:length], width])], write)[0].reshape(x.shape)


@lowers("OneHot")
def one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    """An index out of range gives a row with nothing set, as ONNX has it."""
    axis %= node.rank
    count = int(depth.array.item()) if isinstance(depth, Constant) else _host_number(depth)
    node.check(every([count > 0, equal(values.shape[0], 2)]), "needs a positive depth, and two values")

    def element(at: list[Expr]) -> Expr:
        place = from_end(cast(indices[[*at[:axis], *at[axis + 1 :]]], np.int32).astype(INDEX), count)
        return select(at[axis].equals(place), values[1,], values[0,])

    return node.generate(node.sized([*indices.shape[:axis], count, *indices.shape[axis:]]), element)


def _host_number(tensor: Tensor) -> Expr:
    return generate([], np.int32, lambda _: cast(tensor[[0] * tensor.rank], np.int32))[()].astype(INDEX)
