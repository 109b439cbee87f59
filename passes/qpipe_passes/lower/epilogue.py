"""The elementwise steps that follow an accumulator: one formula, in one order, for every target."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np

from qpipe_dialect.records import BINARY_STEPS, BLOCK_STEP, MIN_SCALE, Quantization, Step
from qpipe_passes.lower import functions
from qpipe_passes.lower.expr import Expr, Index, Operand, intrinsic, maximum, minimum, product, select

# Lowering puts these before an integer op's own steps.
ADD_ROW_SUMS = Step("add_row_sums")  # adds an extra operand times the sum of the row's codes
ADD_ROW_ZERO_POINTS = Step("add_row_zero_points")  # adds an extra operand times the row's run-time zero point
TO_FLOAT = Step("to_float")
MUL_ROW_SCALES = Step("mul_row_scales")

Item = TypeVar("Item")


class Memory(Protocol):
    """A kernel's buffer."""

    @property
    def shape(self) -> tuple[Index, ...]: ...

    def __getitem__(self, offset: Index) -> Expr: ...


def row_parameters(run_time: Sequence[Memory], result: Memory, row: Expr) -> dict[Step, Expr]:
    """One row's run-time zero point and scale, if there are any, from a kernel's buffers."""
    steps = zip((ADD_ROW_ZERO_POINTS, MUL_ROW_SCALES), run_time, strict=False)
    return {step: each[row // product(result.shape[len(each.shape) : -1])] for step, each in steps}


def split_operands(steps: Sequence[Step], operands: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    """A kernel's run-time zero points and scales, if it has any, and its extras."""
    return (operands[:2], operands[2:]) if MUL_ROW_SCALES in steps else ((), operands)


def _product(x: Expr, factor: Operand) -> Expr:
    """A product that no compiler merges with the next sum. That would round once, and not on every target alike."""
    if x.lanes:
        return intrinsic("llvm.arithmetic.fence", [x * factor], np.float32, x.lanes)
    return minimum(float(np.finfo(np.float32).max), x * factor)  # GPUs have no fence


def _rounded(x: Expr, reciprocal: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x * reciprocal, low), high) + functions.ROUNDER


def _steps_from_zero(x: Expr, quantization: Quantization) -> Expr:
    ends: list[Index] = [end - quantization.zero_point for end in quantization.limits]  # a kernel's may be computed
    low, high = (end.astype(np.float32) if isinstance(end, Expr) else float(end) for end in ends)
    return _rounded(x, quantization.reciprocal, low, high)


def quantize(x: Expr, quantization: Quantization) -> Expr:
    return (_steps_from_zero(x, quantization).view(np.int32) + quantization.zero_point).astype(quantization.dtype)


def run_time_parameters(low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """The scale and the zero point for a range that holds 0. A NaN makes the scale NaN, and so all the values."""
    scale = maximum(MIN_SCALE, (high - low) / 255.0)
    return scale, _rounded(0.0 - low, 1.0 / scale, 0.0, 255.0).view(np.int32).astype(np.uint8)


def quantize_at_run_time(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
    zero = zero_point.astype(np.float32)
    return (_rounded(x, 1.0 / scale, 0.0 - zero, 255.0 - zero).view(np.int32) + zero_point.astype(np.int32)).astype(
        np.uint8
    )


def block_scale(peak: Expr) -> Expr:
    """From a block's largest magnitude. A NaN stays one."""
    return maximum(MIN_SCALE, peak * BLOCK_STEP)


def block_codes(x: Expr, scale: Expr) -> Expr:
    """As int32."""
    return _rounded(x, 1.0 / scale, -127.0, 127.0).view(np.int32) << 24 >> 24


def dequantize(codes: Expr, quantization: Quantization) -> Expr:
    return _product((codes.astype(np.int32) - quantization.zero_point).astype(np.float32), quantization.scale)


def _clip(x: Expr, low: float, high: float) -> Expr:
    return minimum(high, maximum(low, x))


_UNARY: dict[str, Callable[..., Expr]] = {
    "to_float": lambda x: x.astype(np.float32),
    "scale": _product,
    "relu": lambda x: maximum(0.0, x),
    "clip": _clip,
    "leaky_relu": lambda x, slope: select(x < 0.0, x * slope, x),
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
    "silu": lambda x: _product(x, functions.sigmoid(x)),
    "hard_sigmoid": lambda x, slope, offset: _clip(_product(x, slope) + offset, 0.0, 1.0),
    "hard_swish": lambda x: _product(x, _clip(_product(x, 1 / 6) + 0.5, 0.0, 1.0)),
    "gelu": functions.gelu,
    "gelu_tanh": functions.gelu_tanh,
}


def apply(x: Expr, steps: Sequence[Step], extras: Iterable[Expr] = (), row: Mapping[Step, Expr] | None = None) -> Expr:
    """`row` has the number that each of the steps above takes from this row."""
    operands = iter(extras)
    for step in steps:
        if row and step in row:
            x = x * row[step] if step == MUL_ROW_SCALES else x + next(operands) * row[step].astype(np.int32)
        elif step.kind in BINARY_STEPS:
            other = dequantize(next(operands), step.quantization) if step.quantization else next(operands)
            x = x + other if step.kind.startswith("add") else _product(x, other)
        elif step.quantization and step.kind == "round":
            x = _product(functions.unshifted(_steps_from_zero(x, step.quantization)), step.quantization.scale)
        elif step.quantization:
            x = (quantize if step.kind == "quantize" else dequantize)(x, step.quantization)
        else:
            x = _UNARY[step.kind](x, *step.numbers)
    return x
