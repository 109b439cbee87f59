"""Any weight that allows an integer accumulator, as plain int8 arrays."""

from typing import NamedTuple

import numpy as np
from torch_mlir import ir

from qpipe_dialect.weight_ops import integer_parts
from qpipe_passes.program import Program


class Int8Weight(NamedTuple):
    """Dense codes, with a scale and a zero point for each output channel."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray


def int8_weight(program: Program, weight: ir.Value, output_axis: int) -> Int8Weight:
    """The zero points are 0 wherever the codes fit without one."""
    steps, scale = integer_parts(weight, output_axis, program.array)
    others = tuple(axis for axis in range(steps.ndim) if axis != output_axis)
    low, high = (extreme(steps, others, keepdims=True).astype(np.int16) for extreme in (np.min, np.max))
    zero_point = np.clip(0, -128 - low, 127 - high)
    return Int8Weight((steps + zero_point).astype(np.int8), scale, zero_point.astype(np.int8).reshape(-1))
