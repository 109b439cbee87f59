"""Gives a GPU's kernels the contractions of a model that computes in float16.

The fused ops are float32, so each contraction and the ops of its epilogue are widened, between casts. The kernel takes
those casts in: it reads and writes float16, and only its accumulators and its epilogue are float32.
"""

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import weight_ops
from qpipe_dialect.tensors import dtype_of, is_float16, shape_of, tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.fuse.contractions import FuseContractions
from qpipe_passes.graph import (
    before,
    is_constant,
    literal,
    only_user,
    onnx_op,
    producer,
    rebuild,
    replace,
    transpose,
)
from qpipe_passes.layout.cancel_transposes import CancelTransposes
from qpipe_passes.program import Program

_ONNX_TYPES: dict[type, int] = {np.float32: 1, np.float16: 10}


def _cast(value: ir.Value, dtype: type) -> ir.Value:
    return onnx_op("Cast", [value], tensor_type(shape_of(value), dtype), to=_ONNX_TYPES[dtype])


def before_widening(value: ir.Value) -> ir.Value:
    """The float16 tensor that `value` is a cast of, or else `value`."""
    op = producer(value)
    return (
        op.input if isinstance(op, onnx_ops.Cast) and dtype_of(value) == np.float32 and is_float16(op.input) else value
    )


def after_narrowing(value: ir.Value) -> ir.Value:
    """The cast of `value` to float16 if nothing else reads it, or else `value`."""
    op = only_user(value)
    return (
        op.result
        if isinstance(op, onnx_ops.Cast) and dtype_of(value) == np.float32 and is_float16(op.result)
        else value
    )


def _wide_constant(program: Program, value: ir.Value) -> ir.Value:
    op = producer(value)
    if isinstance(op, onnx_ops.Transpose):
        return transpose(_wide_constant(program, op.input), op.order)
    if isinstance(op, onnx_ops.Constant) and len(shape_of(value)) < 2:
        return literal(program.array(value).astype(np.float32))
    stored = program.weight("float16", program.array(value)) if isinstance(op, onnx_ops.Constant) else value
    return weight_ops.Cast(stored, tensor_type(shape_of(value), np.float32)).output


def _transpose_halves(program: Program) -> None:
    """Brings each cast that a transpose follows next to the kernel."""
    for op in program.ops():
        if isinstance(op, onnx_ops.Transpose) and (half := before_widening(op.input)) != op.input:
            with before(op):
                replace(op.result, _cast(transpose(half, op.order), np.float32))


@dataclass(frozen=True)
class FuseFloat16(Pass):
    name = "fuse-float16"

    def __call__(self, program: Program) -> None:
        open_ends: dict[ir.Value, ir.Value] = {}  # the float32 form of each result that an epilogue could go on from

        def widened(op: ir.OpView, value: ir.Value) -> ir.Value:
            if not is_float16(value):
                return value
            if is_constant(value):
                return _wide_constant(program, value)
            goes_on = value in open_ends and not isinstance(op, onnx_ops.Contraction)
            return open_ends[value] if goes_on else _cast(value, np.float32)

        changed = False
        for op in program.ops():
            starts = isinstance(op, onnx_ops.Contraction) and is_float16(op.result) and is_constant(op.weight)
            is_step = isinstance(op, onnx_ops.Add | onnx_ops.Mul | onnx_ops.Activation)
            if starts or (is_step and any(each in open_ends for each in op.operands)):
                with before(op):
                    operands = [widened(op, value) for value in op.operands]
                    wide = rebuild(op, operands, [tensor_type(shape_of(op.result), np.float32)]).result
                    replace(op.result, half := _cast(wide, np.float16))
                if only_user(half) is not None:
                    open_ends[half] = wide
                changed = True
        if changed:
            program.sweep()
            FuseContractions()(program)
            program.sweep()
            CancelTransposes()(program)
            _transpose_halves(program)
