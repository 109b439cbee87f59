"""The export for deployment, which adds what ONNX runtimes need before they run an op in integers."""

from typing import Any

import numpy as np
import onnx_ir

from pyqpipe.onnx_export.graph import Exporter
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import static_shape
from qpipe_dialect.verifiers import has_integer_codes
from qpipe_passes.graph import codes_of, kind, node_name, onnx_attribute, operand, producer
from qpipe_passes.op_table import weight_axes
from qpipe_passes.plan.records import COVERED, Groups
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
        if not axes or bias is None or not has_integer_codes(op.operands[1], axes.output):
            return operands
        plain = onnx_attribute(op, "alpha", 1) == onnx_attribute(op, "beta", 1) == 1
        if not plain or bias.shape != (static_shape(op.operands[1])[axes.output],):
            return operands

        affine, name = producer(op.operands[1]), node_name(op)
        stored = np.broadcast_to(self.program.array(affine.scale).reshape(-1), bias.shape).astype(np.float32)
        # A channel that training has switched off has weights so small that its bias would not fit int32.
        scale = np.maximum(stored, np.abs(bias) / np.float32(quantization.scale * 2**30))
        if (scale != stored).any():
            old = self.program.constant(affine.zero_point)
            zero_point = np.broadcast_to(0 if old is None else old.reshape(-1), bias.shape)
            codes = np.moveaxis(self.program.array(affine.codes), axes.output, -1)
            coarser = np.rint((codes.astype(np.float32) - zero_point) * (stored / scale)) + zero_point
            codes = np.moveaxis(coarser.astype(codes.dtype), -1, axes.output)
            operands[1] = self._dequantized(f"{name}.weight", codes, scale, zero_point, axes.output)
        scale = scale * np.float32(quantization.scale)
        codes = np.rint(bias / scale.astype(np.float64)).astype(np.int32)
        operands[2] = self._dequantized(f"{name}.bias", codes, scale, np.zeros(bias.shape), 0)
        self.biases += 1
        return operands

    def convert(self, op: Any) -> list[onnx_ir.Value]:
        results = super().convert(op)
        if group := read(op, COVERED):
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
