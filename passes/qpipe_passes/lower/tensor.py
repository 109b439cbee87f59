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

Axes = Sequence[int]  # the loop that runs over each axis of an operand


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
        shape, dtype = shape_of(value), dtype_of(value)
        converted = iree_ops.create("torch_c.to_builtin_tensor", [value], [builtin_type(shape, dtype)]).result
        sizes = (
            Expr(tensor.dim(converted, index(axis).value), INDEX) if size is None else size
            for axis, size in enumerate(shape)
        )
        return Tensor(converted, tuple(sizes), dtype)

    def to_graph(self, like: ir.Value) -> ir.Value:
        kind = builtin_type(shape_of(like), self.dtype)
        value = self.value if kind == self.value.type else tensor.cast(kind, self.value)
        return iree_ops.create("torch_c.from_builtin_tensor", [value], [like.type]).result

    def __getitem__(self, position: Sequence[Index]) -> Expr:
        return Expr(tensor.extract(self.value, [index(each).value for each in position]), self.dtype)

    def reshape(self, shape: Sequence[Index]) -> "Tensor":
        kind = builtin_type(shape, self.dtype)
        value = iree_ops.reshape(self.value, dynamic_sizes(self.shape), kind, dynamic_sizes(shape))
        return Tensor(value, tuple(shape), self.dtype)


def _empty(shape: Sequence[Index], dtype: DTypeLike) -> Tensor:
    sizes = [size.value if isinstance(size, Expr) else size for size in shape]
    return Tensor(tensor.empty(sizes, mlir_type(dtype)), tuple(shape), np.dtype(dtype))


def _generic(operands: Sequence[tuple[Tensor, Axes]], body: Callable[..., Expr]) -> Tensor:
    """The last operand is the result's initial value. Loops that it does not run over are reductions."""
    *inputs, (output, kept) = operands
    loops = 1 + max((axis for _, axes in operands for axis in axes), default=-1)
    maps = [ir.AffineMap.get(loops, 0, [ir.AffineDimExpr.get(axis) for axis in axes]) for _, axes in operands]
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
    operands += [(each, range(len(each.shape))) for each in (*leading, _empty(inputs[0].shape, dtype))]
    return _generic(operands, lambda *elements: body(*elements[:-1]))


def generate(shape: Sequence[Index], dtype: DTypeLike, body: Callable[[list[Expr]], Expr]) -> Tensor:
    """A tensor whose every element is computed from its position."""
    axes = range(len(shape))
    return _generic(
        [(_empty(shape, dtype), axes)], lambda _: body([Expr(linalg.IndexOp(axis).result, INDEX) for axis in axes])
    )


def _zeros(shape: Sequence[Index], dtype: DTypeLike) -> Tensor:
    empty = _empty(shape, dtype)
    return Tensor(linalg.fill(constant(0, dtype).value, outs=[empty.value]), empty.shape, empty.dtype)


def reduced(source: Tensor, kept: int, combine: Callable[[Expr, Expr], Expr]) -> Tensor:
    """Combines all but the first `kept` axes, starting from 0."""
    start = _zeros(source.shape[:kept], source.dtype)
    return _generic([(source, range(len(source.shape))), (start, range(kept))], combine)


def summed(inputs: Sequence[tuple[Tensor, Axes]], shape: Sequence[Index], dtype: DTypeLike) -> Tensor:
    """The sum of the inputs' products. The result runs over the first loops."""

    def add(first: Expr, *rest: Expr) -> Expr:
        term = first.astype(dtype)
        for factor in rest[:-1]:
            term = term * factor.astype(dtype)
        return rest[-1] + term

    return _generic([*inputs, (_zeros(shape, dtype), range(len(shape)))], add)
