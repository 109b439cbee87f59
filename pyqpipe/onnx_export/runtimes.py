"""The export for deployment, which adds what ONNX runtimes need before they run an op in integers."""

from typing import Any

import numpy as np
import onnx_ir

from pyqpipe.onnx_export.dynamic import as_float, lined_up
from pyqpipe.onnx_export.graph import Exporter
from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import shape_of, static_shape
from qpipe_dialect.weight_ops import integer_form
from qpipe_passes.graph import codes_of, kind, node_name, onnx_attribute, operand, producer
from qpipe_passes.int8_weights import int8_weight
from qpipe_passes.op_table import weight_axes
from qpipe_passes.plan.records import SPARE, Groups
from qpipe_passes.program import Program


class RuntimeExporter(Exporter):
    """Their integer ops take an int32 bias, and their integer convolution has no residual add and no float result."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.groups, self.roundings, self.biases = Groups(program), 0, 0

    def _dequantized(self, name: str, codes: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, axis: int) -> Any:
        parts = {"codes": codes, "scale": scale, "zero_point": zero_point.astype(codes.dtype)}
        tensors = (self.builder.tensor(f"{name}.{suffix}", part) for suffix, part in parts.items())
        return self.builder.apply("DequantizeLinear", *tensors, axis=axis)

    def operands(self, op: Any) -> list[Any]:
        operands = super().operands(op)
        if kind(op) not in ("Conv", "Gemm") or not (quantization := codes_of(op.operands[0])[1]):
            return operands
        axes, bias = weight_axes(op, 1), self.program.constant(operand(op, 2))
        if not axes or bias is None or not integer_form(op.operands[1], axes.output):
            return operands
        plain = onnx_attribute(op, "alpha", 1) == onnx_attribute(op, "beta", 1) == 1
        if not plain or bias.shape != (static_shape(op.operands[1])[axes.output],):
            return operands
        if isinstance(producer(op.operands[2]), ops.AffineDequantize):  # it came with the model, as int32
            return operands

        weight, name = int8_weight(self.program, op.operands[1], axes.output), node_name(op)
        # A channel that training has switched off has weights so small that its bias would not fit int32.
        scale = np.maximum(weight.scale, np.abs(bias) / np.float32(quantization.scale * 2**30))
        if (scale != weight.scale).any():
            steps = np.moveaxis(weight.codes, axes.output, -1).astype(np.float32) - weight.zero_point
            coarser = np.rint(steps * (weight.scale / scale)) + weight.zero_point
            codes = np.moveaxis(coarser.astype(np.int8), -1, axes.output)
            operands[1] = self._dequantized(f"{name}.weight", codes, scale, weight.zero_point, axes.output)
        scale = scale * np.float32(quantization.scale)
        codes = np.rint(bias / scale.astype(np.float64)).astype(np.int32)
        operands[2] = self._dequantized(f"{name}.bias", codes, scale, np.zeros(bias.shape), 0)
        self.biases += 1
        return operands

    def _integer_matmul(self, op: Any) -> onnx_ir.Value | None:
        """A MatMul of codes with an integer weight, spelled out as integer sums times scales."""
        rounding, weight, builder, name = producer(op.operands[0]), op.operands[1], self.builder, node_name(op)
        if not isinstance(rounding, ops.DynamicDequantize) or len(shape_of(weight)) != 2 or not integer_form(weight, 1):
            return None
        codes, scale, zero_point = int8_weight(self.program, weight, 1)
        right = builder.tensor(f"{name}.codes", codes)
        offset = builder.tensor(f"{name}.zero_point", zero_point)
        left, row_scale, row_zero_point = self.operands(rounding)
        leading, rank = len(shape_of(rounding.scale)), len(shape_of(rounding.codes))
        sums = builder.node("MatMulInteger", name, [left, right, None if leading else row_zero_point, offset])[0]
        if leading:  # ONNX Runtime takes no zero point for each row
            totals = codes.sum(0, np.int32) - zero_point.astype(np.int32) * len(codes)
            widened = builder.apply("Cast", lined_up(builder, row_zero_point, leading, rank), to=onnx_ir.DataType.INT32)
            sums = builder.apply("Sub", sums, builder.apply("Mul", widened, builder.tensor(f"{name}.totals", totals)))
        values = builder.apply("Mul", as_float(builder, sums), lined_up(builder, row_scale, leading, rank))
        return builder.apply("Mul", values, builder.tensor(f"{name}.scale", scale))

    def convert(self, op: Any) -> list[onnx_ir.Value]:
        if kind(op) == "MatMul" and (product := self._integer_matmul(op)) is not None:
            return [product]
        results = super().convert(op)
        if group := read(op, SPARE):
            self.roundings += 1
            parameters = self.parameters(group, self.groups[group])
            codes = self.builder.apply("QuantizeLinear", results[0], *parameters)
            return [self.builder.apply("DequantizeLinear", codes, *parameters)]
        return results

    def export(self) -> onnx_ir.Model:
        model = super().export()
        if self.roundings or self.biases:
            self.notices.append(
                f"the ONNX file rounds {self.biases} biases and {self.roundings} more results than the model does, "
                "so that ONNX runtimes run it in integers; --exact leaves them out"
            )
        return model
