"""Compressed weights in ONNX's own terms."""

from typing import Any

import numpy as np
import onnx_ir
from torch_mlir import ir

from pyqpipe.onnx_export.builder import Builder
from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.blocks import spread
from qpipe_dialect.tensors import static_shape
from qpipe_passes.graph import kind, node_name
from qpipe_passes.op_table import weight_axes
from qpipe_passes.program import Program


def affine_operands(
    builder: Builder, program: Program, op: Any, codes: onnx_ir.Value
) -> tuple[list[Any], dict[str, int]]:
    """For a DequantizeLinear, which has one scale, one for each channel, or blocks along one axis."""
    shape, block, name = static_shape(op.output), read(op, "block"), node_name(op)
    scale = program.array(op.scale)
    zero_point = np.zeros(scale.shape, np.int8) if op.zero_point is None else program.array(op.zero_point)
    varying = [axis for axis, count in enumerate(scale.shape) if count > 1]
    if not varying:
        attributes, arrange = {}, lambda part: part.reshape(())
    elif len(varying) == 1 and block[varying[0]] == 1:
        attributes, arrange = {"axis": varying[0]}, lambda part: part.reshape(-1)
    else:
        axis = max(varying, key=lambda each: block[each])
        sizes = [count if each == axis else shape[each] for each, count in enumerate(scale.shape)]
        others = [1 if each == axis else size for each, size in enumerate(block)]
        attributes = {"axis": axis, "block_size": block[axis]}
        arrange = lambda part: np.broadcast_to(spread(part, sizes, others), sizes)  # noqa: E731
    scales = builder.tensor(f"{name}.scale", arrange(scale))
    if scale.dtype != np.float32:  # the result takes the scale's type
        scales = builder.apply("Cast", scales, to=onnx_ir.DataType.FLOAT)
    operands = [codes, scales]
    if op.zero_point is not None or "block_size" not in attributes:  # ONNX Runtime's integer ops want one
        operands.append(
            builder.tensor(f"{name}.zero_point", arrange(zero_point), codes.dtype.numpy() if codes.dtype else None)
        )
    return operands, attributes


class WeightExporter:
    def __init__(self, builder: Builder, program: Program) -> None:
        self.builder, self.program = builder, program
        self._affine: dict[ir.Value, tuple[list[Any], dict[str, int]]] = {}

    def convert(self, op: Any, values: dict[ir.Value, onnx_ir.Value]) -> onnx_ir.Value | None:
        """The result of a weight, a constexpr op or a Gather from one; None for any other op."""
        if isinstance(op, ops.Weight):
            return self.builder.tensor(read(op, "key"), self.program.array(op.output))
        if isinstance(op, ops.AffineDequantize):
            self._affine[op.output] = affine_operands(self.builder, self.program, op, values[op.codes])
            return self.builder.node("DequantizeLinear", node_name(op), *self._affine[op.output])[0]
        if kind(op) == "Gather" and weight_axes(op, 0) and op.operands[0] in self._affine:
            operands, blocks = self._affine[op.operands[0]]
            if blocks.get("axis") == 1 and "block_size" in blocks:  # decode only the rows that are read
                rows = [self.builder.apply("Gather", operand, values[op.operands[1]]) for operand in operands]
                return self.builder.node("DequantizeLinear", node_name(op), rows, {**blocks, "axis": -1})[0]
        return None
