"""A fused matmul or convolution in the one form that every lowering starts from.

Each row of the result is a patch of the input times a matrix of weights, for each group.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.records import Quantization, Step, Window
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_dialect.weight_ops import integer_parts
from qpipe_passes.graph import node_name
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.epilogue import ADD_ROW_SUMS, ADD_ROW_ZERO_POINTS, MUL_ROW_SCALES, TO_FLOAT
from qpipe_passes.lower.expr import Expr, Index, index
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor


def windowed_shape(op: Any, source: Tensor, window: Window, channels: Index) -> tuple[Index, ...]:
    lengths = []
    for axis, length in enumerate(source.shape[1:-1]):
        if isinstance(length, Expr):
            iree_ops.check(length >= window.shrink(axis), f"the input of {node_name(op)} is smaller than its window")
        lengths.append((length - window.shrink(axis)) // window.strides[axis] + 1)
    return (source.shape[0], *lengths, channels)


def check_sizes(op: Any, actual: tuple[Index, ...], wanted: tuple[Index, ...]) -> None:
    """The verifier cannot compare dynamic sizes, and a kernel would read past the shorter tensor."""
    for first, second in zip(actual[::-1], wanted[::-1], strict=False):
        if isinstance(first, Expr) or isinstance(second, Expr):
            iree_ops.check(index(first).equals(second), f"the operands of {node_name(op)} differ in size")


@dataclass(frozen=True)
class Matrix:
    """An op's weight."""

    op: Any

    @cached_property
    def groups(self) -> int:
        return int(read(self.op, "groups", 1))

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
        elif not read(self.op, "transposed"):
            weight = weight.T
        return weight.reshape(self.groups, self.columns, self.depth)


def varying(parameters: np.ndarray, rank: int) -> set[int]:
    return {axis for axis, count in enumerate(parameters.shape[:rank]) if count > 1}


def by_channel(matrix: Matrix, op: Any, parameters: np.ndarray) -> np.ndarray:
    """An op's parameters as [group, column, the rest]."""
    axis, channels = matrix.op.output_axis, matrix.groups * matrix.columns
    each = parameters.take(np.arange(channels) // (read(op, "block")[axis] or channels), axis)
    return np.moveaxis(each, axis, 0).reshape(matrix.groups, matrix.columns, -1)


@dataclass(frozen=True)
class Contraction(Matrix):
    source: Tensor
    quantization: Quantization | None
    window: Window | None
    shape: tuple[Index, ...]
    dtype: np.dtype[Any]
    steps: tuple[Step, ...]
    extras: tuple[Tensor, ...]
    run_time: tuple[Tensor, ...]  # the input's zero points and scales, if they are computed

    @staticmethod
    def of(op: Any) -> "Contraction":
        source, window, channels = Tensor.of(op.input), read(op, "window"), static_shape(op.weight)[op.output_axis]
        shape = windowed_shape(op, source, window, channels) if window else (*source.shape[:-1], channels)
        extras = tuple(Tensor.of(extra) for extra in op.extras)
        for extra in extras:
            check_sizes(op, extra.shape, shape)
        quantization, steps = read(op, "quantization"), read(op, "epilogue")
        run_time = tuple(Tensor.of(each) for each in (op.input_zero_point, op.input_scale) if each is not None)
        return Contraction(op, source, quantization, window, shape, dtype_of(op.output), steps, extras, run_time)

    def zero_point(self, dtype: DTypeLike) -> int:
        """The fixed part of the input's zero point, once its codes are moved to `dtype`."""
        if self.source.dtype.kind == "f":
            return 0
        return zero_point_as(self.quantization or Quantization("uint8", 1, 0), dtype)


Epilogue = tuple[tuple[Step, ...], tuple[Tensor, ...]]  # steps, and the extra operands that they take


@dataclass(frozen=True)
class IntegerWeights:
    """Less their zero point, the weights are `codes + shifts`: a shift makes a channel fit int8."""

    codes: np.ndarray
    shifts: np.ndarray
    scales: np.ndarray

    @staticmethod
    def of(lowering: Lowering, contraction: Contraction) -> "IntegerWeights":
        weight, scales = integer_parts(contraction.op.weight, contraction.op.output_axis, lowering.program.array)
        weight = contraction.arrange(weight)
        low, high = weight.min(-1).astype(np.int32), weight.max(-1).astype(np.int32)
        shifts = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
        codes = weight - shifts[..., None] if shifts.any() else weight
        return IntegerWeights(codes.astype(np.int8, copy=False), shifts, scales)

    @property
    def whole(self) -> np.ndarray:
        """The codes with their shifts, in 16 bits if they need them."""
        return (self.codes + self.shifts[..., None]).astype(np.int16 if self.shifts.any() else np.int8)

    def scaling(self, lowering: Lowering, contraction: Contraction) -> Epilogue:
        """From exact sums to the op's result."""
        steps = (TO_FLOAT, *[MUL_ROW_SCALES] * bool(contraction.run_time), Step("mul"), *contraction.steps)
        scales = self.scales * np.float32(contraction.quantization.scale if contraction.quantization else 1)
        return steps, (lowering.parameter(scales), *contraction.extras)

    def epilogue(self, lowering: Lowering, contraction: Contraction, zero_point: int) -> Epilogue:
        """The same from sums of products of bare codes, where the input's have this fixed `zero_point`."""
        totals = self.codes.sum(-1, np.int32) + self.shifts * contraction.depth
        corrections = {Step("add"): -zero_point * totals, ADD_ROW_SUMS: self.shifts}
        corrections = {step: vector for step, vector in corrections.items() if vector.any()}
        if contraction.run_time:
            corrections[ADD_ROW_ZERO_POINTS] = -totals
        steps, extras = self.scaling(lowering, contraction)
        return (*corrections, *steps), (
            *(lowering.parameter(each.reshape(-1)) for each in corrections.values()),
            *extras,
        )


def as_type(codes: Expr, dtype: DTypeLike) -> Expr:
    """8-bit codes as `dtype`. Between int8 and uint8, each code and the zero point move by 128."""
    if np.dtype(dtype).itemsize > 1 or codes.dtype == dtype:
        return codes.astype(dtype)
    return (codes ^ 0x80).view(dtype)


def zero_point_as(quantization: Quantization, dtype: DTypeLike) -> int:
    lowest = {"int8": -128, "uint8": 0}.get(np.dtype(dtype).name, quantization.limits[0])
    return quantization.zero_point + lowest - quantization.limits[0]
