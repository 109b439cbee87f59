"""Run-time scales in ONNX, whose own op for them has only one scale for a whole tensor."""

from collections.abc import Sequence

import numpy as np
import onnx_ir

from pyqpipe.model.onnx_export.builder import Builder
from qpipe_dialect import ops
from qpipe_dialect.records import BLOCK_STEP, MIN_SCALE
from qpipe_dialect.tensors import shape_of
from qpipe_passes.graph import node_name


def as_float(builder: Builder, value: onnx_ir.Value) -> onnx_ir.Value:
    return builder.apply("Cast", value, to=onnx_ir.DataType.FLOAT)


def lined_up(builder: Builder, parameters: onnx_ir.Value, rank: int, wanted: int) -> onnx_ir.Value:
    """Parameters of `rank` axes, shaped to broadcast along the first axes of a tensor of `wanted` axes."""
    if rank in (0, wanted):
        return parameters
    return builder.apply("Unsqueeze", parameters, builder.tensor("axes", np.arange(rank, wanted)))


def dynamic_quantize(builder: Builder, op: ops.DynamicQuantize, values: onnx_ir.Value) -> list[onnx_ir.Value]:
    rank, leading, apply = len(shape_of(op.input)), len(shape_of(op.scale)), builder.apply
    if not leading:
        return list(builder.node("DynamicQuantizeLinear", node_name(op), [values], outputs=3))
    zero, top, floor = (builder.tensor("number", number, np.float32) for number in (0, 255, MIN_SCALE))
    axes = builder.tensor("axes", np.arange(leading, rank))
    low, high = (
        apply(bound, apply(f"Reduce{bound}", values, axes, keepdims=0, noop_with_empty_axes=1), zero)
        for bound in ("Min", "Max")
    )
    scale = apply("Max", apply("Div", apply("Sub", high, low), top), floor)
    reciprocal = apply("Reciprocal", scale)
    zero_point = apply("Clip", apply("Round", apply("Mul", apply("Neg", low), reciprocal)), zero, top)
    steps = apply("Round", apply("Mul", values, lined_up(builder, reciprocal, leading, rank)))
    codes = apply("Clip", apply("Add", steps, lined_up(builder, zero_point, leading, rank)), zero, top)
    codes, zero_point = (apply("Cast", each, to=onnx_ir.DataType.UINT8) for each in (codes, zero_point))
    return [codes, scale, zero_point]


def dynamic_dequantize(builder: Builder, op: ops.DynamicDequantize, operands: Sequence[onnx_ir.Value]) -> onnx_ir.Value:
    rank, leading = len(shape_of(op.codes)), len(shape_of(op.scale))
    if not leading:
        return builder.node("DequantizeLinear", f"{node_name(op)}/DequantizeLinear", operands)[0]
    scale, zero_point = (lined_up(builder, each, leading, rank) for each in operands[1:])
    steps = builder.apply("Sub", as_float(builder, operands[0]), as_float(builder, zero_point))
    return builder.apply("Mul", steps, scale)


def round_blocks(builder: Builder, op: ops.RoundBlocks, values: onnx_ir.Value) -> onnx_ir.Value:
    apply, length = builder.apply, shape_of(op.input)[-1] or 0
    last, spare = builder.tensor("axes", [-1]), -length % op.block
    padded = apply("Pad", values, builder.tensor("pads", [0, spare]), None, last) if spare else values
    blocks = apply("Reshape", padded, builder.tensor("shape", [-1, op.block]))
    step, floor, zero = (builder.tensor("number", number, np.float32) for number in (BLOCK_STEP, MIN_SCALE, 0))
    nan = apply("ReduceSum", apply("Mul", blocks, zero), last)  # ReduceMax may pass over one
    scale = apply("Add", apply("Max", apply("Mul", apply("ReduceMax", apply("Abs", blocks), last), step), floor), nan)
    rounded = apply("Mul", apply("Round", apply("Mul", blocks, apply("Reciprocal", scale))), scale)
    rounded = apply("Reshape", rounded, apply("Shape", padded), allowzero=1)
    return apply("Slice", rounded, *(builder.tensor("end", [end]) for end in (0, length)), last) if spare else rounded
