"""A fused matmul or convolution in the one form that every lowering starts from.

Each row of the result is a patch of the input times a matrix of weights, for each group.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.records import Quantization, Step, Window
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_passes.graph import node_name
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.expr import Expr, Index, index
from qpipe_passes.lower.tensor import Tensor


def windowed_shape(op: ir.OpView, source: Tensor, window: Window, channels: Index) -> tuple[Index, ...]:
    lengths = []
    for axis, length in enumerate(source.shape[1:-1]):
        if isinstance(length, Expr):
            iree_ops.check(length >= window.shrink(axis), f"the input of {node_name(op)} is smaller than its window")
        lengths.append((length - window.shrink(axis)) // window.strides[axis] + 1)
    return (source.shape[0], *lengths, channels)


def check_sizes(op: ir.OpView, actual: tuple[Index, ...], wanted: tuple[Index, ...]) -> None:
    """The verifier cannot compare dynamic sizes, and a kernel would read past the shorter tensor."""
    for first, second in zip(actual[::-1], wanted[::-1], strict=False):
        if isinstance(first, Expr) or isinstance(second, Expr):
            iree_ops.check(index(first).equals(second), f"the operands of {node_name(op)} differ in size")


@dataclass(frozen=True)
class Matrix:
    """An op's weight."""

    op: ops.Contraction

    @property
    def axes(self) -> tuple[int, int]:
        """The stored weight's axes of output and of input channels."""
        return self.op.output_axis, 1 - self.op.output_axis

    @cached_property
    def channels(self) -> int:
        """The input channels of each group. A convolution's depth repeats them, with their scales, for each tap."""
        return static_shape(self.op.weight)[self.axes[1]]

    @cached_property
    def groups(self) -> int:
        return self.op.groups if isinstance(self.op, ops.Conv) else 1

    @cached_property
    def columns(self) -> int:
        """Of each group."""
        return int(static_shape(self.op.weight)[self.op.output_axis]) // self.groups

    @cached_property
    def depth(self) -> int:
        return math.prod(static_shape(self.op.weight)) // (self.groups * self.columns)

    def arrange(self, weight: np.ndarray) -> np.ndarray:
        """An array like the weight, as [group, column, depth]. Depth runs over the taps, then the channels."""
        if isinstance(self.op, ops.Conv):
            weight = np.moveaxis(weight, 1, -1)
        elif self.op.output_axis:
            weight = weight.T
        return weight.reshape(self.groups, self.columns, self.depth)

    def by_channel(self, parameters: np.ndarray, block: tuple[int, ...]) -> np.ndarray:
        """Parameters of the weight's blocks as [group, column, the rest]."""
        axis, channels = self.op.output_axis, self.groups * self.columns
        each = parameters.take(np.arange(channels) // (block[axis] or channels), axis)
        return np.moveaxis(each, axis, 0).reshape(self.groups, self.columns, -1)


def varying(parameters: np.ndarray, rank: int) -> set[int]:
    return {axis for axis, count in enumerate(parameters.shape[:rank]) if count > 1}


@dataclass(frozen=True)
class Contraction(Matrix):
    source: Tensor
    quantization: Quantization | None
    window: Window | None
    shape: tuple[Index, ...]
    dtype: np.dtype
    steps: tuple[Step, ...]
    extras: tuple[Tensor, ...]
    run_time: tuple[Tensor, ...]  # the input's zero points and scales, if they are computed

    @staticmethod
    def of(op: ops.Contraction) -> "Contraction":
        source, channels = Tensor.of(op.input), static_shape(op.weight)[op.output_axis]
        window = op.window if isinstance(op, ops.Conv) else None
        shape = windowed_shape(op, source, window, channels) if window else (*source.shape[:-1], channels)
        extras = tuple(Tensor.of(extra) for extra in op.extras)
        for extra in extras:
            check_sizes(op, extra.shape, shape)
        quantization, steps = op.quantization, op.epilogue
        run_time = tuple(Tensor.of(each) for each in (op.input_zero_point, op.input_scale) if each is not None)
        return Contraction(op, source, quantization, window, shape, dtype_of(op.output), steps, extras, run_time)

    def zero_point(self, dtype: DTypeLike) -> int:
        """The fixed part of the input's zero point, once its codes are moved to `dtype`."""
        if self.source.dtype.kind == "f":
            return 0
        return zero_point_as(self.quantization or Quantization("uint8", 1, 0), dtype)


def as_type(codes: Expr, dtype: DTypeLike) -> Expr:
    """8-bit codes as `dtype`. Between int8 and uint8, each code and the zero point move by 128."""
    if np.dtype(dtype).itemsize > 1 or codes.dtype == dtype:
        return codes.astype(dtype)
    return (codes ^ 0x80).view(dtype)


def zero_point_as(quantization: Quantization, dtype: DTypeLike) -> int:
    lowest = {"int8": -128, "uint8": 0}.get(np.dtype(dtype).name, quantization.limits[0])
    return quantization.zero_point + lowest - quantization.limits[0]
