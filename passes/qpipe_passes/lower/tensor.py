"""Builtin tensors, as the lowered code sees them, and linalg ops over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir
from torch_mlir.dialects import linalg, tensor

from qpipe_dialect.tensors import dtype_of, shape_of
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, index, mlir_type

Axes = Sequence[int | None]  # the loop that runs over each axis of an operand; None for one of size 1


def builtin_type(shape: Sequence[Index | None], dtype: DTypeLike) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([size if isinstance(size, int) else dynamic for size in shape], mlir_type(dtype))


def dynamic_sizes(shape: Sequence[Index]) -> list[Expr]:
    return [size for size in shape if isinstance(size, Expr)]


@dataclass(frozen=True, eq=False)
class Tensor:
    value: Any
    shape: tuple[Index, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def of(value: ir.Value) -> "Tensor":
        """From a value of the graph."""
        kind = builtin_type(shape_of(value), dtype_of(value))
        return Tensor.like(iree_ops.create("torch_c.to_builtin_tensor", [value], [kind]).result, value)

    @staticmethod
    def like(builtin: ir.Value, like: ir.Value) -> "Tensor":
        """From a builtin tensor with the type of the graph's value `like`."""
        return Tensor.wrap(builtin, shape_of(like), dtype_of(like))

    @staticmethod
    def wrap(builtin: ir.Value, shape: Sequence[int | None], dtype: DTypeLike) -> "Tensor":
        sizes = (
            Expr(tensor.dim(builtin, index(axis).value), INDEX) if size is None else size
            for axis, size in enumerate(shape)
        )
        return Tensor(builtin, tuple(sizes), np.dtype(dtype))

    def cast(self, kind: ir.Type) -> ir.Value:
        return self.value if kind == self.value.type else tensor.cast(kind, self.value)

    def typed(self, like: ir.Value) -> ir.Value:
        """The builtin tensor, with those sizes fixed that `like` has fixed."""
        return self.cast(builtin_type(shape_of(like), self.dtype))

    def to_graph(self, like: ir.Value) -> ir.Value:
        return iree_ops.create("torch_c.from_builtin_tensor", [self.typed(like)], [like.type]).result

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_empty(self) -> bool:
        """Whether it has no elements on any call. IREE's passes fail on such tensors, so none is read."""
        return 0 in self.shape

    def __getitem__(self, position: Sequence[Index]) -> Expr:
        if self.is_empty:
            return constant(0, self.dtype)
        return Expr(tensor.extract(self.value, [index(each).value for each in position]), self.dtype)

    def reshape(self, shape: Sequence[Index]) -> "Tensor":
        if self.is_empty or 0 in shape:
            return empty(shape, self.dtype)
        kind = builtin_type(shape, self.dtype)
        value = iree_ops.reshape(self.value, dynamic_sizes(self.shape), kind, dynamic_sizes(shape))
        return Tensor(value, tuple(shape), self.dtype)

    def part(self, start: Sequence[Index], shape: Sequence[Index]) -> "Tensor":
        if self.is_empty or 0 in shape:
            return empty(shape, self.dtype)
        value = tensor.extract_slice(builtin_type(shape, self.dtype), self.value, *_box(start, shape))
        return Tensor(value, tuple(shape), self.dtype)

    def with_part(self, start: Sequence[Index], part: "Tensor") -> "Tensor":
        if self.is_empty or part.is_empty:
            return self
        return Tensor(tensor.insert_slice(part.value, self.value, *_box(start, part.shape)), self.shape, self.dtype)


def masked(number: Expr, bits: int = 31) -> Expr:
    """The same size or position, which IREE's patterns no longer see through. A GPU's kernels have only 32 bits."""
    return number & 2**bits - 1


def _box(start: Sequence[Index], shape: Sequence[Index]) -> list[list[object]]:
    """Offsets, sizes and strides as the slice ops take them: the computed ones, then all.

    The mask ends IREE's search for a slice's bounds, which would follow every size back to the inputs, in a time that
    is exponential in the model's depth.
    """
    groups, dynamic = (start, shape, [1] * len(shape)), ir.ShapedType.get_dynamic_size()
    computed: list[list[object]] = [[masked(size, 63).value for size in dynamic_sizes(group)] for group in groups]
    return [*computed, *([size if isinstance(size, int) else dynamic for size in group] for group in groups)]


def empty(shape: Sequence[Index], dtype: DTypeLike) -> Tensor:
    sizes = [size.value if isinstance(size, Expr) else size for size in shape]
    return Tensor(tensor.empty(sizes, mlir_type(dtype)), tuple(shape), np.dtype(dtype))


def generic(operands: Sequence[tuple[Tensor, Axes]], body: Callable[..., Expr]) -> Tensor:
    """The last operand is the result's initial value. Loops that it does not run over are reductions."""
    *inputs, (output, kept) = operands
    if any(each.is_empty for each, _ in operands):
        return output
    loops = 1 + max((axis for _, axes in operands for axis in axes if axis is not None), default=-1)
    zero = ir.AffineConstantExpr.get(0)
    maps = [
        ir.AffineMap.get(loops, 0, [zero if axis is None else ir.AffineDimExpr.get(axis) for axis in axes])
        for _, axes in operands
    ]
    kinds = [f"#linalg.iterator_type<{'parallel' if loop in kept else 'reduction'}>" for loop in range(loops)]
    op = linalg.GenericOp(
        [output.value.type],
        [each.value for each, _ in inputs],
        [output.value],
        ir.ArrayAttr.get([ir.AffineMapAttr.get(each) for each in maps]),
        ir.ArrayAttr.get([ir.Attribute.parse(each) for each in kinds]),
    )
    block = op.regions[0].blocks.append(*(mlir_type(each.dtype) for each, _ in operands))
    with ir.InsertionPoint(block):
        elements = (Expr(argument, each.dtype) for argument, (each, _) in zip(block.arguments, operands, strict=True))
        linalg.YieldOp([body(*elements).value])
    return Tensor(op.result, output.shape, output.dtype)


def elementwise(
    inputs: Sequence[Tensor], dtype: DTypeLike, body: Callable[..., Expr], leading: Sequence[Tensor] = ()
) -> Tensor:
    """Shaped like the first input. One of lower rank runs over the last axes, and a `leading` one over the first."""
    rank = len(inputs[0].shape)
    operands = [(each, range(rank - len(each.shape), rank)) for each in inputs]
    operands += [(each, range(len(each.shape))) for each in (*leading, empty(inputs[0].shape, dtype))]
    return generic(operands, lambda *elements: body(*elements[:-1]))


def generate(shape: Sequence[Index], dtype: DTypeLike, body: Callable[[list[Expr]], Expr]) -> Tensor:
    """A tensor whose every element is computed from its position."""
    axes = range(len(shape))
    return generic(
        [(empty(shape, dtype), axes)], lambda _: body([Expr(linalg.IndexOp(axis).result, INDEX) for axis in axes])
    )


def filled(shape: Sequence[Index], dtype: DTypeLike, number: float = 0) -> Tensor:
    blank = empty(shape, dtype)
    if blank.is_empty:
        return blank
    return Tensor(linalg.fill(constant(number, dtype).value, outs=[blank.value]), blank.shape, blank.dtype)


def reduced(source: Tensor, kept: int, combine: Callable[[Expr, Expr], Expr]) -> Tensor:
    """Combines all but the first `kept` axes, starting from 0."""
    start = filled(source.shape[:kept], source.dtype)
    return generic([(source, range(len(source.shape))), (start, range(kept))], combine)


def summed(inputs: Sequence[tuple[Tensor, Axes]], shape: Sequence[Index], dtype: DTypeLike) -> Tensor:
    """The sum of the inputs' products. The result runs over the first loops."""

    def add(first: Expr, *rest: Expr) -> Expr:
        term = first.astype(dtype)
        for factor in rest[:-1]:
            term = term * factor.astype(dtype)
        return rest[-1] + term

    return generic([*inputs, (filled(shape, dtype), range(len(shape)))], add)
