"""The general lowerings that most ops are cases of: broadcasting, reducing, and folding over a window."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from qpipe_passes.graph import BROADCASTS
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.control import fold
from qpipe_passes.lower.expr import Expr, Index, constant, index, select
from qpipe_passes.lower.onnx.known import Constant, Known
from qpipe_passes.lower.onnx.node import Node
from qpipe_passes.lower.onnx.sizes import Truth, choose, either, equal, every
from qpipe_passes.lower.tensor import Axes, Tensor, elementwise, empty, filled, generate, generic

_UNROLLED = 16  # steps of a window


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type to compute in: at least 32 bits wide."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if dtype.kind == "f" else np.int32)


def widened(x: Expr) -> Expr:
    return x.astype(accumulator(x.dtype))


def cast(x: Expr, dtype: DTypeLike) -> Expr:
    """As ONNX's Cast."""
    target = np.dtype(dtype)
    if x.dtype == target:
        return x
    if target.kind == "b":
        return ~widened(x).equals(0)
    if np.float16 in (x.dtype, target) and np.float32 not in (x.dtype, target):
        return cast(x.astype(np.float32), target)
    if x.dtype.kind == "f" and target.kind != "f":
        x = select(x < 0, x.ceil(), x.floor())  # IREE's host would round to the nearest
        if target.kind == "u" and target.itemsize >= 4:  # the upper half does not fit the signed type
            half = 1 << 8 * target.itemsize - 1
            return select(x >= half, (x - half).astype(target) | half, x.astype(target))
        return x.astype(accumulator(target)).astype(target)
    return x.astype(target)


def converted(tensor: Tensor, dtype: DTypeLike) -> Tensor:
    return tensor if tensor.dtype == dtype else elementwise([tensor], dtype, lambda x: cast(x, dtype))


def where(condition: Truth, if_true: Expr, if_false: Expr | float) -> Expr:
    if isinstance(condition, Expr):
        return select(condition, if_true, if_false)
    if condition:
        return if_true
    return if_false if isinstance(if_false, Expr) else constant(if_false, if_true.dtype)


def common_shape(node: Node, shapes: Sequence[Sequence[Index]], stretch: bool) -> list[Index]:
    """What shapes broadcast to. Only with `stretch` may a free size be 1 where another is not."""
    rank, sizes, fits = max(map(len, shapes)), [], []
    for axis in range(-rank, 0):
        given = list(dict.fromkeys(each[axis] for each in shapes if len(each) >= -axis and each[axis] != 1)) or [1]
        size = next((each for each in given if isinstance(each, int)), given[0])
        if stretch and isinstance(size, Expr):
            for other in given[1:]:
                size = choose(equal(size, 1), other, size)
        fits += [either(equal(each, size), stretch and equal(each, 1)) for each in given if len(given) > 1]
        sizes.append(size)
    node.check(every(fits), "has operands that differ in size")
    return sizes


def stretches(node: Node) -> bool:
    return BROADCASTS in node.op.attributes


def broadcast_position(tensor: Tensor, at: Sequence[Index], shape: Sequence[Index]) -> list[Index]:
    """Where `tensor` is read for the position `at` of the `shape` that it broadcasts to."""
    skipped = len(shape) - tensor.rank
    return [
        each if size is whole else choose(equal(size, 1), 0, each)
        for size, each, whole in zip(tensor.shape, at[skipped:], shape[skipped:], strict=True)
    ]


def loops_of(shape: Sequence[Index], rank: int) -> list[int | None]:
    """The loop for each axis of an operand that broadcasts along its fixed sizes of 1."""
    return [None if size == 1 else axis for axis, size in enumerate(shape, rank - len(shape))]


def _is_stretched(tensor: Tensor, shape: Sequence[Index]) -> bool:
    return any(isinstance(a, Expr) and a is not b for a, b in zip(tensor.shape[::-1], shape[::-1], strict=False))


def expanded(tensor: Tensor, shape: Sequence[Index]) -> Tensor:
    if _is_stretched(tensor, shape):
        return generate(shape, tensor.dtype, lambda at: tensor[broadcast_position(tensor, at, shape)])
    return mapped(shape, tensor.dtype, [tensor], lambda x: x)


def mapped(shape: Sequence[Index], dtype: DTypeLike, operands: Sequence[Tensor], body: Callable[..., Expr]) -> Tensor:
    """Elementwise, on operands whose free sizes are those of `shape`. Numbers that the host has are not loaded."""
    direct = [isinstance(each, Known | Constant) and all(size == 1 for size in each.shape) for each in operands]
    loaded: list[tuple[Tensor, Axes]] = [
        (each, loops_of(each.shape, len(shape))) for each, known in zip(operands, direct, strict=True) if not known
    ]

    def element(*elements: Expr) -> Expr:
        rest = iter(elements)
        return body(
            *(each[[0] * each.rank] if known else next(rest) for each, known in zip(operands, direct, strict=True))
        )

    return generic([*loaded, (empty(shape, dtype), range(len(shape)))], element)


def broadcasting(node: Node, operands: Sequence[Tensor], body: Callable[..., Expr]) -> Tensor:
    """The node's result, element by element."""
    shape = node.shape(common_shape(node, [each.shape for each in operands], stretches(node)))
    if node.on_host:
        return node.generate(shape, lambda at: body(*(each[broadcast_position(each, at, shape)] for each in operands)))
    if stretches(node):
        operands = [expanded(each, shape) if _is_stretched(each, shape) else each for each in operands]
    return mapped(shape, node.dtype, operands, body)


def is_column(source: Tensor, shape: Sequence[Index]) -> bool:
    """Whether the elements of a part lie apart. IREE's gather from a view of such a part fails, or reads others.

    So it must be copied, from `masked` positions, or IREE would turn the copy into that view.
    """
    return next((size == 1 for size, whole in zip(shape[::-1], source.shape[::-1], strict=True) if whole != 1), False)


def reduced(source: Tensor, axes: Collection[int], start: float, combine: Callable[[Expr, Expr], Expr]) -> Tensor:
    """Drops `axes`. One at a time, which keeps the chains of additions short."""
    for axis in sorted(axes, reverse=True):
        kept = [each for each in range(source.rank) if each != axis]
        initial = filled([source.shape[each] for each in kept], source.dtype, start)
        loops = [*range(axis), source.rank - 1, *range(axis, source.rank - 1)]
        source = generic([(source, loops), (initial, range(len(kept)))], combine)
    return source


def over(extents: Sequence[Index], initial: Sequence[Expr], step: Callable[..., Sequence[Expr]]) -> list[Expr]:
    """Folds `step(position, *values)` over a window, inside one element's computation.

    IREE's own windowed ops accumulate in the result, which is wrong on NVIDIA's Vulkan driver.
    """
    fixed = [size for size in extents if isinstance(size, int)]
    if len(fixed) == len(extents) and math.prod(fixed) <= _UNROLLED:
        for position in itertools.product(*map(range, fixed)):
            initial = step(list(position), *initial)
        return list(initial)

    def inner(first: Expr, values: list[Expr]) -> list[Expr]:
        return over(extents[1:], values, lambda rest, *carried: step([first, *rest], *carried))

    return fold(0, extents[0], 1, initial, inner)


def check_elements(node: Node, source: Tensor, holds: Callable[[Expr, Sequence[Index]], Truth], fault: str) -> None:
    """Stops the call unless `holds(element, position)` everywhere."""
    if isinstance(source, Known | Constant):
        positions = np.ndindex(*(size for size in source.shape if isinstance(size, int)))
        node.check(every(holds(source[at], at) for at in positions), fault)
    else:
        check_on_device(source, holds, f"{node} {fault}", node.op.operation.block)


def check_on_device(
    source: Tensor, holds: Callable[[Expr, Sequence[Index]], Truth], message: str, block: ir.Block
) -> None:
    """Reads are clamped, so the verdict can wait for the block's end, where it holds no launch up."""
    if source.is_empty:
        return
    faults = generate(source.shape, np.int32, lambda at: where(holds(source[at], at), constant(0, np.int32), 1))
    found = reduced(faults, range(source.rank), 0, lambda first, second: first | second)
    with ir.InsertionPoint.at_block_terminator(block):
        iree_ops.check(found[()].equals(0), message)


def as_float(size: Index, dtype: DTypeLike = np.float32) -> Expr:
    return index(size).astype(np.int32).astype(dtype)
