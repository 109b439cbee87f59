"""The export for deployment, which adds what ONNX runtimes need before they run an op in integers."""

import numpy as np
import onnx_ir
from torch_mlir import ir

from pyqpipe.model.onnx_export.dynamic import as_float, lined_up
from pyqpipe.model.onnx_export.graph import Exporter
from pyqpipe.model.onnx_export.weights import narrow_float
from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import shape_of, static_shape
from qpipe_dialect.weight_ops import integer_form
from qpipe_passes import onnx_ops
from qpipe_passes.graph import codes_of, node_name, only_user, producer
from qpipe_passes.int8_weights import int8_weight
from qpipe_passes.numerics.narrow_floats import E2M1, E4M3
from qpipe_passes.patterns import Contraction, find_contractions
from qpipe_passes.plan.records import SPARE, Groups
from qpipe_passes.program import Program


def _can_take_int32_bias(contraction: Contraction) -> bool:
    op = contraction.op
    plain = op.alpha == op.beta == 1 and not isinstance(op, onnx_ops.ConvTranspose)
    direct = contraction.weight == op.weight and integer_form(contraction.weight, contraction.output_axis)
    coding = codes_of(contraction.input)[1]
    return plain and direct and coding is not None and np.dtype(coding.dtype).itemsize == 1


def _bias_place(contraction: Contraction) -> tuple[ir.OpView, int] | None:
    """The op that adds the bias, and which operand that is."""
    op = contraction.op
    if not isinstance(op, onnx_ops.MatMul):
        return None if op.bias is None else (op, 2)
    first = contraction.links[0] if contraction.links else None
    return (first.op, int(first.op.operands[0] == op.result)) if first and first.step.kind == "add" else None


def _factors(contraction: Contraction) -> np.ndarray | None:
    """Those of equalization on the way to the codes, if they can as well come before the activation."""
    steps, closer = [link.step.kind for link in contraction.links], only_user(contraction.last.result)
    if (
        not isinstance(contraction.op, onnx_ops.Conv)
        or steps not in (["mul"], ["relu", "mul"])
        or not isinstance(closer, ops.Quantize)
    ):
        return None
    factors = np.asarray(contraction.links[-1].extra)
    return factors if (factors > 0).all() else None


class RuntimeExporter(Exporter):
    """Their integer ops take an int32 bias, and their integer convolution has no epilogue and no float result."""

    floats = (E4M3, E2M1)

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.groups, self.pairs, self.biases = Groups(program), 0, 0
        self.integer: dict[ir.OpView, Contraction] = {
            each.op: each for each in find_contractions(program) if _can_take_int32_bias(each)
        }
        self.new_operands: dict[tuple[ir.OpView, int], onnx_ir.Value] = {}
        self.folded: dict[ir.OpView, ir.Value] = {}  # each Mul that went into a convolution, and what it multiplied

    def _dequantized(
        self, name: str, codes: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, axis: int
    ) -> onnx_ir.Value:
        parts = {"codes": codes, "scale": scale, "zero_point": zero_point.astype(codes.dtype)}
        tensors = (self.builder.tensor(f"{name}.{suffix}", part) for suffix, part in parts.items())
        return self.builder.apply("DequantizeLinear", *tensors, axis=axis)

    def _prepare(self, contraction: Contraction) -> None:
        """Makes the int32 bias, and a new weight where the old one does not go with it."""
        op, axis, place = contraction.op, contraction.output_axis, _bias_place(contraction)
        channels, source = static_shape(contraction.weight)[axis], place[0].operands[place[1]] if place else None
        bias, factors = self.program.constant(source), _factors(contraction)
        if source is not None and isinstance(producer(source), ops.AffineDequantize):  # it came with the model
            return
        if (place or factors is None) and (bias is None or bias.shape != (channels,)):
            return
        weight, name = int8_weight(self.program, contraction.weight, axis), node_name(op)
        bias, old = np.zeros(channels, np.float32) if bias is None else bias, weight.scale
        if factors is not None:
            bias, old = bias * factors, old * factors
            self.folded[contraction.last] = [op, *(link.op for link in contraction.links)][-2].result
        _, quantization = codes_of(contraction.input)
        assert quantization is not None
        input_scale = np.float32(quantization.scale)
        # A channel that training has switched off has weights so small that its bias would not fit int32.
        scale, codes = np.maximum(old, np.abs(bias) / (input_scale * 2**30)), weight.codes
        if (scale != old).any():
            steps = np.moveaxis(codes, axis, -1).astype(np.float32) - weight.zero_point
            codes = np.moveaxis((np.rint(steps * (old / scale)) + weight.zero_point).astype(np.int8), -1, axis)
        if (scale != weight.scale).any():
            self.new_operands[op, 1] = self._dequantized(f"{name}.weight", codes, scale, weight.zero_point, axis)
        if place:
            codes = np.rint(bias / (scale * input_scale).astype(np.float64)).astype(np.int32)
            self.new_operands[place] = self._dequantized(f"{name}.bias", codes, scale * input_scale, 0 * codes, 0)
            self.biases += 1

    def operands(self, op: ir.OpView) -> list[onnx_ir.Value | None]:
        return [self.new_operands.get((op, index), value) for index, value in enumerate(super().operands(op))]

    def _integer_matmul(self, op: onnx_ops.MatMul) -> onnx_ir.Value | None:
        """A MatMul of codes that have run-time scales, spelled out as an int32 accumulator times scales."""
        decoder, weight, builder, name = producer(op.input), op.weight, self.builder, node_name(op)
        if not isinstance(decoder, ops.DynamicDequantize) or len(shape_of(weight)) != 2 or not integer_form(weight, 1):
            return None
        codes, scale, zero_point = int8_weight(self.program, weight, 1)
        right = builder.tensor(f"{name}.codes", codes)
        offset = builder.tensor(f"{name}.zero_point", zero_point)
        left, row_scale, row_zero_point = (self.values[each] for each in decoder.operands)
        leading, rank = len(shape_of(decoder.scale)), len(shape_of(decoder.codes))
        accumulator = builder.node("MatMulInteger", name, [left, right, None if leading else row_zero_point, offset])[0]
        if leading:  # ONNX Runtime takes no zero point for each row
            totals = codes.sum(0, np.int32) - zero_point.astype(np.int32) * len(codes)
            widened = builder.apply("Cast", lined_up(builder, row_zero_point, leading, rank), to=onnx_ir.DataType.INT32)
            accumulator = builder.apply(
                "Sub", accumulator, builder.apply("Mul", widened, builder.tensor(f"{name}.totals", totals))
            )
        values = builder.apply("Mul", as_float(builder, accumulator), lined_up(builder, row_scale, leading, rank))
        return builder.apply("Mul", values, builder.tensor(f"{name}.scale", scale))

    def convert(self, op: ir.OpView) -> list[onnx_ir.Value]:
        if isinstance(op, onnx_ops.MatMul) and (product := self._integer_matmul(op)) is not None:
            return [product]
        if op in self.folded:
            return [self.values[self.folded[op]]]
        if op in self.integer:
            self._prepare(self.integer[op])
        results = super().convert(op)
        if (group := read(op, SPARE)) and only_user(op.result) not in self.folded:
            self.pairs += 1
            parameters = self.parameters(group, self.groups[group])
            codes = self.builder.apply("QuantizeLinear", results[0], *parameters)
            return [self.builder.apply("DequantizeLinear", codes, *parameters)]
        return results

    def export(self) -> onnx_ir.Model:
        model = super().export()
        if self.pairs or self.biases:
            self.notices.append(
                f"the ONNX file rounds {self.biases} biases and {self.pairs} more results than the model does, "
                "so that ONNX runtimes run it in integers; --exact leaves them out"
            )
        if any(narrow_float(self.program, op) is E2M1 for op in self.program.all_ops()):
            self.notices.append("ONNX Runtime cannot run float4 on a CPU. With --exact, the file has a table instead")
        return model
