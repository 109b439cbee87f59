"""A contraction's weight, decoded element by element. It is slow, and it works for every encoding."""

from collections.abc import Callable

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import static_shape
from qpipe_passes.graph import producer
from qpipe_passes.lower.contraction import Contraction, IntegerWeights
from qpipe_passes.lower.expr import Expr, unravel
from qpipe_passes.lower.functions import ROUNDER
from qpipe_passes.lower.portable.constants import reader
from qpipe_passes.lower.state import Lowering

Element = Callable[[Expr, Expr, Expr], Expr]  # of a group, a column and a step along the depth


def is_stored_plainly(contraction: Contraction) -> bool:
    """Whether the weight is stored just as it is multiplied, so that packing it makes it no larger."""
    op = producer(contraction.op.weight)
    if not contraction.op.is_integer:
        return not isinstance(op, ops.CONSTEXPR)
    codes = producer(op.codes) if isinstance(op, ops.AffineDequantize) else None
    return codes is not None and not isinstance(codes, ops.CONSTEXPR) and not read(codes, "bits")


def _float_element(lowering: Lowering, contraction: Contraction) -> Element:
    op, shape = contraction.op, static_shape(contraction.op.weight)
    weight = reader(lowering, op.weight)

    def element(group: Expr, column: Expr, step: Expr) -> Expr:
        if contraction.window is None:
            return weight((column, step) if read(op, "transposed") else (step, column))
        *tap, channel = unravel(step, (*shape[2:], shape[1]))
        return weight((group * contraction.columns + column, channel, *tap))

    return element


def element_of(lowering: Lowering, contraction: Contraction, integers: IntegerWeights | None) -> Element:
    """The weight's values, or the codes of `integers`."""
    value = _float_element(lowering, contraction)
    if integers is None:
        return value
    # A value is a small integer times its channel's scale, so dividing and rounding gives that integer exactly.
    reciprocals = lowering.parameter(1 / integers.scales.reshape(integers.shifts.shape))
    shifts = lowering.parameter(integers.shifts) if integers.shifts.any() else None

    def element(group: Expr, column: Expr, step: Expr) -> Expr:
        code = (value(group, column, step) * reciprocals[group, column] + ROUNDER).view(np.int32)
        return (code if shifts is None else code - shifts[group, column]).astype(np.int8)

    return element
