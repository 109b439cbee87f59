"""Float averages for GPUs. IREE's own pooling accumulates in the result, and is wrong on NVIDIA's Vulkan driver."""

import math
import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect.records import Window
from qpipe_dialect.tensors import shape_of
from qpipe_passes.base import Pass
from qpipe_passes.fuse.epilogues import channels_last
from qpipe_passes.graph import before, kind, literal, onnx_attribute, onnx_op, replace, transpose
from qpipe_passes.lower.contraction import windowed_shape
from qpipe_passes.lower.expr import Expr, constant, select, unravel
from qpipe_passes.lower.portable.windows import read_tap
from qpipe_passes.lower.tensor import Tensor, generate, summed
from qpipe_passes.patterns import pool_window
from qpipe_passes.program import Program

_REDUCTIONS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


def _average(op: Any, source: Tensor, window: Window) -> Tensor:
    """From channels-last to the op's own layout."""
    shape, rank = windowed_shape(op, source, window, source.shape[-1]), len(window.sizes)
    # What `ceil_mode` adds to the window's padding never counts.
    pads = (onnx_attribute(op, "count_include_pad") and onnx_attribute(op, "pads")) or (0,) * 2 * rank

    def tap(at: list[Expr]) -> Expr:
        return read_tap(source, window, at[:-2], unravel(at[-1], window.sizes), at[-2], 0).astype(np.float32)

    taps = generate((*shape, math.prod(window.sizes)), np.float32, tap)
    sums = summed([(taps, range(len(taps.shape)))], shape, np.float32)

    def mean(at: list[Expr]) -> Expr:
        value = sums[(at[0], *at[2:], at[1])]
        for axis, length in enumerate(source.shape[1:-1]):
            first = at[axis + 2] * window.strides[axis] - window.before[axis]
            places = (first + step * window.dilations[axis] for step in range(window.sizes[axis]))
            inside = ((place >= -pads[axis]) & (place < length + pads[rank + axis]) for place in places)
            value = value / reduce(operator.add, (select(each, constant(1, np.float32), 0) for each in inside))
        return value.astype(source.dtype)

    return generate((shape[0], shape[-1], *shape[1:-1]), source.dtype, mean)


def _lowered(op: Any) -> ir.Value | None:
    if kind(op) in _REDUCTIONS:
        axes = literal(np.arange(2, len(shape_of(op.result))))
        return onnx_op(_REDUCTIONS[kind(op)], [op.operands[0], axes], op.result.type, keepdims=1)
    if kind(op) != "AveragePool" or not (window := pool_window(op)):
        return None
    order = channels_last(len(shape_of(op.result)))
    return _average(op, Tensor.of(transpose(op.operands[0], order)), window).to_graph(op.result)


@dataclass(frozen=True)
class LowerAverages(Pass):
    name = "lower-averages"

    def __call__(self, program: Program) -> None:
        for op in program.all_ops():
            with before(op):
                if (result := _lowered(op)) is not None:
                    replace(op.result, result)
