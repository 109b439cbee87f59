"""The elementwise steps that follow a sum: one formula, in one order, for every target."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from qpipe_dialect.records import BINARY_STEPS, Quantization, Step
from qpipe_passes.lower import functions
from qpipe_passes.lower.expr import Expr, maximum, minimum, select

# Lowering puts these before an integer op's own steps.
ADD_ROW_SUMS = Step("add_row_sums")  # adds the sum of the row's codes, times an extra operand
TO_FLOAT = Step("to_float")


def quantize(x: Expr, quantization: Quantization) -> Expr:
    low, high = (float(limit - quantization.zero_point) for limit in quantization.limits)
    rounded = minimum(maximum(x * quantization.reciprocal, low), high) + functions.ROUNDER
    return (rounded.view(np.int32) + quantization.zero_point).astype(quantization.dtype)


def dequantize(codes: Expr, quantization: Quantization) -> Expr:
    return (codes.astype(np.int32) - quantization.zero_point).astype(np.float32) * quantization.scale


def _clip(x: Expr, low: float, high: float) -> Expr:
    return minimum(high, maximum(low, x))


_UNARY: dict[str, Callable[..., Expr]] = {
    "to_float": lambda x: x.astype(np.float32),
    "relu": lambda x: maximum(0.0, x),
    "clip": _clip,
    "leaky_relu": lambda x, slope: select(x < 0.0, x * slope, x),
    "sigmoid": functions.sigmoid,
    "tanh": functions.tanh,
    "silu": lambda x: x * functions.sigmoid(x),
    "hard_sigmoid": lambda x, slope, offset: _clip(x * slope + offset, 0.0, 1.0),
    "hard_swish": lambda x: x * _clip(x * (1 / 6) + 0.5, 0.0, 1.0),
    "gelu": functions.gelu,
    "gelu_tanh": functions.gelu_tanh,
}


def apply(x: Expr, steps: Sequence[Step], extras: Iterable[Expr] = (), row_sum: Expr | None = None) -> Expr:
    operands = iter(extras)
    for step in steps:
        if step == ADD_ROW_SUMS and row_sum is not None:
            x = x + next(operands) * row_sum
        elif step.kind in BINARY_STEPS:
            other = dequantize(next(operands), step.quantization) if step.quantization else next(operands)
            x = x + other if step.kind.startswith("add") else x * other
        elif step.quantization:
            x = quantize(x, step.quantization)
        else:
            x = _UNARY[step.kind](x, *step.numbers)
    return x
