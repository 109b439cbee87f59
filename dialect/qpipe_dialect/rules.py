"""The terms in which verifiers state their rules. Each raises `Error` with the rule that is broken."""

from collections.abc import Sequence

import numpy as np
from torch_mlir import ir

from qpipe_dialect.errors import Error
from qpipe_dialect.records import Quantization
from qpipe_dialect.tensors import Shape, dtype_of, shape_of


def need(holds: object, rule: str) -> None:
    if not holds:
        raise Error(rule)


def need_shape(value: ir.Value, shape: Shape, what: str) -> None:
    actual = shape_of(value)
    fits = len(actual) == len(shape) and all(a == b or None in (a, b) for a, b in zip(actual, shape, strict=True))
    need(fits, f"{what} must have shape {list(shape)}, not {list(actual)}")


def need_quantization(quantization: Quantization) -> None:
    need(isinstance(quantization, Quantization), "a quantization must be a #qpipe.quant")
    need(quantization.dtype in ("int8", "uint8", "int16", "uint16"), "codes must be 8-bit or 16-bit integers")
    need(np.finfo(np.float32).tiny <= quantization.scale < np.inf, "the scale must be positive and finite")
    low, high = quantization.limits
    need(low <= quantization.zero_point <= high, f"the zero point must lie in {low}..{high}")


def need_type(value: ir.Value, quantization: Quantization | None, what: str) -> None:
    """`value` holds the codes of a valid `quantization`, or float32 where there is none."""
    if quantization is not None:
        need_quantization(quantization)
    dtype = quantization.dtype if quantization else "float32"
    need(dtype_of(value) == dtype, f"{what} must be {dtype}, not {dtype_of(value)}")


def whole_numbers(values: Sequence[object], count: int, least: int) -> bool:
    return len(values) == count and all(isinstance(value, int) and value >= least for value in values)
