"""Ops that work element by element. Types of under 32 bits are widened, and the result is rounded once."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Literal

import numpy as np
from torch_mlir.dialects import arith

from qpipe_passes.lower.expr import Expr, constant, maximum, minimum, select
from qpipe_passes.lower.onnx import maths
from qpipe_passes.lower.onnx.general import broadcasting, cast, check_elements, widened
from qpipe_passes.lower.onnx.known import Constant
from qpipe_passes.lower.onnx.node import Node, lowers
from qpipe_passes.lower.tensor import Tensor

Formula = Callable[..., Expr]


def _apply(node: Node, formula: Formula, *operands: Tensor) -> Tensor:
    def body(*elements: Expr) -> Expr:
        return cast(formula(*(x if x.dtype == bool else widened(x) for x in elements)), node.dtype)

    return broadcasting(node, operands, body)


def _chained(combine: Formula) -> Formula:
    return lambda *operands: functools.reduce(combine, operands)


def _sign(x: Expr) -> Expr:
    return select(x > 0, 1, select(x < 0, -1, x))


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    bounded: Expr = minimum(1.0, maximum(0.0, x * alpha + beta))
    return bounded


_ON_HOST: dict[str, Formula] = {
    "Abs": abs,
    "Add": operator.add,
    "And": operator.and_,
    "Ceil": Expr.ceil,
    "Equal": Expr.equals,
    "Floor": Expr.floor,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": operator.or_,
    "Sub": operator.sub,
    "Sum": _chained(operator.add),
    "Where": select,
    "Xor": operator.xor,
}
_ON_DEVICE: dict[str, Formula] = {
    "Acos": maths.acos,
    "Acosh": maths.acosh,
    "Asin": maths.asin,
    "Asinh": maths.asinh,
    "Atan": maths.atan,
    "Atanh": maths.atanh,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Cos": maths.cos,
    "Cosh": maths.cosh,
    "Erf": lambda x: maths.erf(x if x.dtype.kind == "f" else x.astype(np.float32)),
    "Exp": maths.exp,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "IsNaN": maths.is_nan,
    "Log": maths.log,
    "Mean": lambda *operands: functools.reduce(operator.add, operands) / len(operands),
    "Mish": lambda x: x * maths.tanh(maths.softplus(x)),
    "PRelu": lambda x, slope: select(x < 0, x * slope, x),
    "Reciprocal": lambda x: 1.0 / x,
    "Relu": lambda x: maximum(0, x),
    "Round": maths.rounded,
    "Sigmoid": maths.sigmoid,
    "Sign": _sign,
    "Sin": maths.sin,
    "Sinh": maths.sinh,
    "Softplus": maths.softplus,
    "Softsign": lambda x: x / (abs(x) + 1.0),
    "Sqrt": Expr.sqrt,
    "Tan": lambda x: maths.sin(x) / maths.cos(x),
    "Tanh": maths.tanh,
}


@lowers(*_ON_HOST, host=True)
@lowers(*_ON_DEVICE)
def plain(node: Node, *operands: Tensor) -> Tensor:
    return _apply(node, (_ON_HOST | _ON_DEVICE)[node.op_type], *operands)


@lowers("Max", "Min", host=True)
def extreme(node: Node, *operands: Tensor) -> Tensor:
    return _apply(node, _chained(maths.larger if node.op_type == "Max" else maths.smaller), *operands)


@lowers("Clip", host=True)
def clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    given = [(bound, limit) for bound, limit in ((low, maximum), (high, minimum)) if bound is not None]

    def formula(value: Expr, *bounds: Expr) -> Expr:
        for bound, (_, limit) in zip(bounds, given, strict=True):
            value = limit(bound, value)
        return value

    return _apply(node, formula, x, *(bound.reshape([]) if bound.rank else bound for bound, _ in given))


@lowers("Cast", host=True)
def cast_to(node: Node, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The result's type says what `to` does. The other two are for 8-bit floats, which do not get here."""
    return broadcasting(node, [x], lambda value: cast(value, node.dtype))


@lowers("BitCast")
def reinterpret(node: Node, x: Tensor, *, to: int) -> Tensor:
    def formula(value: Expr) -> Expr:
        byte = value.astype(np.uint8) if value.dtype == bool else value
        return cast(byte, bool) if node.dtype == bool else byte.view(node.dtype)

    return broadcasting(node, [x], formula)


def _divided(node: Node, x: Tensor, y: Tensor, formula: Callable[[Expr, Expr, Expr], Expr]) -> Tensor:
    """Gives `formula` the integer quotient, the remainder and the divisor. A processor traps at 0, and may at -1."""
    check_elements(node, y, lambda divisor, _: ~divisor.equals(0), "divides an integer by zero")

    def body(a: Expr, b: Expr) -> Expr:
        if a.dtype.kind == "u":
            quotient = a // maximum(b, 1)
        else:
            safe = select(b.equals(0) | b.equals(-1), 1, b)
            quotient = select(b.equals(-1), -a, Expr(arith.divsi(a.value, safe.value), a.dtype))
        return formula(quotient, a - quotient * b, b)

    return _apply(node, body, x, y)


@lowers("Div", host=True)
def divide(node: Node, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind == "f":
        return _apply(node, operator.truediv, x, y)
    return _divided(node, x, y, lambda quotient, *_: quotient)


@lowers("Mod", host=True)
def remainder(node: Node, x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    def signed(rest: Expr, divisor: Expr) -> Expr:
        return rest if fmod else select(~rest.equals(0) & ((rest < 0) ^ (divisor < 0)), rest + divisor, rest)

    if x.dtype.kind == "f":
        return _apply(node, lambda a, b: signed(maths.remainder(a, b), b), x, y)
    return _divided(node, x, y, lambda _, rest, divisor: signed(rest, divisor))


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """From 64 on, only 0, 1 and -1 do not overflow, and for those only the parity matters."""
    small = select((exponent < 0) | (exponent > 63), exponent & 1 | 62, exponent)
    return select((exponent < 0) & (abs(base) > 1), 0, maths.whole_power(base, small, 6))


@lowers("Pow")
def power(node: Node, x: Tensor, y: Tensor) -> Tensor:
    fixed = y.array.item() if isinstance(y, Constant) and y.array.size == 1 else None

    def formula(base: Expr, exponent: Expr) -> Expr:
        if fixed in (1, 2, 3, 4):
            return functools.reduce(operator.mul, [base] * int(fixed))
        if base.dtype.kind != "f" and exponent.dtype.kind != "f":
            return _integer_power(base, exponent)
        dtype = base.dtype if base.dtype.kind == "f" else np.dtype(np.float64)
        return maths.power(cast(base, dtype), cast(exponent, dtype))

    return _apply(node, formula, x, y)


@lowers("BitShift")
def shift(node: Node, x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    def formula(value: Expr, count: Expr) -> Expr:
        fits = (count >= 0) & (count < 8 * x.dtype.itemsize)
        count = select(fits, count, 0)
        if direction == "LEFT":
            return select(fits, value << count, 0)
        return select(fits, value >> count, select(value < 0, constant(-1, value.dtype), 0))

    return _apply(node, formula, x, y)


@lowers("IsInf")
def is_infinite(node: Node, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def formula(value: Expr) -> Expr:
        wanted = select(value < 0, constant(detect_negative, bool), detect_positive)
        return maths.is_infinite(value) & wanted

    return _apply(node, formula, x)


@lowers("LeakyRelu")
def leaky_relu(node: Node, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return _apply(node, lambda value: select(value < 0, value * alpha, value), x)


@lowers("ThresholdedRelu")
def thresholded_relu(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _apply(node, lambda value: select(value > alpha, value, 0), x)


@lowers("Elu")
def elu(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _apply(node, lambda value: select(value < 0, maths.expm1(value) * alpha, value), x)


@lowers("Celu")
def celu(node: Node, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _apply(node, lambda value: maximum(0.0, value) + minimum(0.0, maths.expm1(value / alpha) * alpha), x)


@lowers("Selu")
def selu(node: Node, x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return _apply(node, lambda value: select(value > 0, value, maths.expm1(value) * alpha) * gamma, x)


@lowers("HardSigmoid")
def hard_sigmoid(node: Node, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return _apply(node, lambda value: _hard_sigmoid(value, alpha, beta), x)


@lowers("Shrink")
def shrink(node: Node, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    def formula(value: Expr) -> Expr:
        value = value if value.dtype.kind == "f" else value.astype(np.float32)
        return select(value < -lambd, value + bias, select(value > lambd, value - bias, 0))

    return _apply(node, formula, x)


@lowers("Gelu")
def gelu(node: Node, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    def formula(value: Expr) -> Expr:
        if approximate == "tanh":
            return value * maths.sigmoid(value * (value * value * 0.044715 + 1.0) * math.sqrt(8 / math.pi))
        return value * 0.5 * (maths.erf(value * math.sqrt(0.5)) + 1.0)

    return _apply(node, formula, x)
