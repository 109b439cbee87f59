"""Spells Expm1 and Log1p. Near 0 they take a series, since adding or subtracting 1 would lose the digits."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from pyqpipe.loading.onnx_input.writer import Spelling, Writer, dtype_of, wide, wide_type

_NEAR = 0.5


def _polynomial(w: Writer, source: ir.Value, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    total = w.constant(wide(source, coefficients[-1]))
    for coefficient in coefficients[-2::-1]:
        total = w.op("Add", w.op("Mul", total, x), wide(source, coefficient))
    return total


def _terms(source: ir.Value) -> range:
    return range(17 if source.dtype == ir.DataType.DOUBLE else 8)


def _choose(w: Writer, source: ir.Value, x: ir.Value, near: ir.Value, far: ir.Value) -> None:
    result = w.op("Where", w.op("Less", w.op("Abs", x), wide(source, _NEAR)), near, far)
    w.finish("Cast", result, to=int(dtype_of(source)))


def _expm1(w: Writer, source: ir.Value) -> None:
    x = w.cast(source, wide_type(source))
    series = _polynomial(w, source, x, [1 / math.factorial(n + 1) for n in _terms(source)])
    _choose(w, source, x, w.op("Mul", x, series), w.op("Sub", w.op("Exp", x), wide(source, 1)))


def _log1p(w: Writer, source: ir.Value) -> None:
    """log(1 + x) is 2 atanh(x / (2 + x))."""
    x = w.cast(source, wide_type(source))
    total = w.op("Add", x, wide(source, 2))
    z = w.op("Div", x, total)
    series = _polynomial(w, source, w.op("Mul", z, z), [2 / (2 * n + 1) for n in _terms(source)])
    near = w.op("Mul", x, w.op("Div", series, total))
    _choose(w, source, x, near, w.op("Log", w.op("Add", x, wide(source, 1))))


SPELLINGS: dict[str, Spelling] = {"Expm1": _expm1, "Log1p": _log1p}
