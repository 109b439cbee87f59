"""Exponentials and what is built on them, as short polynomials that are good to float32's last digits."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from qpipe_passes.lower.expr import Expr, fma, maximum, minimum

ROUNDER = 1.5 * 2**23  # adding it rounds half to even, and leaves the integer in the low bits
LOG2_E = math.log2(math.e)
_GELU_REACH = 6.0  # beyond it, GELU differs from ReLU by less than 1e-8


def _fit(
    function: Callable[[float], float], weight: Callable[[float], float], low: float, high: float, degree: int
) -> list[float]:
    points = [low + (high - low) * (1 - math.cos(math.pi * (i + 0.5) / 256)) / 2 for i in range(256)]
    fitted = np.polynomial.Polynomial.fit(points, [*map(function, points)], degree, w=[*map(weight, points)])
    return [float(np.float32(coefficient)) for coefficient in fitted.convert().coef]


@functools.cache
def _exp2_polynomial() -> list[float]:
    return [1.0, *_fit(lambda x: (2**x - 1) / x, lambda x: abs(x) / 2**x, -0.5, 0.5, 4)]


@functools.cache
def _log_tail_polynomial() -> list[float]:
    """The logarithm of the normal distribution's tail is nearly a parabola."""

    def tail(x: float) -> float:
        return math.erfc(x / math.sqrt(2)) / 2

    return _fit(lambda x: math.log2(tail(x)), lambda x: tail(x) * max(x, 1) + 1e-7, 0, _GELU_REACH, 6)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def unshifted(shifted: Expr, shift: float = ROUNDER) -> Expr:
    """`shifted - shift`. Vulkan drivers simplify `(x + c) - c` to `x`, so GPUs subtract the bits instead."""
    if shifted.lanes:
        return shifted - shift
    return (shifted.view(np.int32) - int(np.float32(shift).view(np.int32))).astype(np.float32)


def _exp2(x: Expr) -> Expr:
    """For x in -127..128. At those ends it is exactly 0 and infinity."""
    shifted = x + (ROUNDER + 127)
    power = (shifted.view(np.int32) << 23).view(np.float32)
    return _polynomial(x - unshifted(shifted, ROUNDER + 127), _exp2_polynomial()) * power


def exp_of_negative(x: Expr) -> Expr:
    return _exp2(maximum(-127.0, x * LOG2_E))


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (_exp2(minimum(128.0, maximum(-127.0, x * -LOG2_E))) + 1.0)


def tanh(x: Expr) -> Expr:
    return fma(sigmoid(x * 2.0), 2.0, -1.0)


def gelu(x: Expr) -> Expr:
    size = minimum(_GELU_REACH, abs(x))
    return fma(-size, _exp2(_polynomial(size, _log_tail_polynomial())), maximum(0.0, x))


def gelu_tanh(x: Expr) -> Expr:
    factor = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * fma(x * x, 0.044715 * factor, factor))
