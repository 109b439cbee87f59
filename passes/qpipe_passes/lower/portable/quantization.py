"""Quantize and dequantize. IREE's own ONNX versions have had wrong zero points, so these are ours."""

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.records import Step
from qpipe_dialect.tensors import dtype_of, shape_of
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.contraction import check_sizes
from qpipe_passes.lower.expr import Expr, minimum
from qpipe_passes.lower.onnx.reductions import LARGER
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, elementwise, reduced


def lower_conversion(_: Lowering, op: ops.Quantize | ops.Dequantize) -> Tensor:
    convert = epilogue.quantize if isinstance(op, ops.Quantize) else epilogue.dequantize
    return elementwise([Tensor.of(op.input)], dtype_of(op.output), lambda x: convert(x, op.quantization))


def lower_dynamic_quantize(_: Lowering, op: ops.DynamicQuantize) -> list[Tensor]:
    source = Tensor.of(op.input)
    extremes = [reduced(source, len(shape_of(op.scale)), combine) for combine in (minimum, LARGER)]
    scale = elementwise(extremes, np.float32, lambda *ends: epilogue.run_time_parameters(*ends)[0])
    zero_point = elementwise(extremes, np.uint8, lambda *ends: epilogue.run_time_parameters(*ends)[1])
    return [elementwise([source], np.uint8, epilogue.quantize_at_run_time, [scale, zero_point]), scale, zero_point]


def lower_dynamic_dequantize(_: Lowering, op: ops.DynamicDequantize) -> Tensor:
    def value(code: Expr, scale: Expr, zero_point: Expr) -> Expr:
        return (code.astype(np.float32) - zero_point.astype(np.float32)) * scale

    codes, *parameters = (Tensor.of(each) for each in op.operands)
    return elementwise([codes], np.float32, value, parameters)


def elementwise_operands(op: ops.Elementwise) -> list[Tensor]:
    operands = [Tensor.of(each) for each in (op.input, *op.extras)]
    for extra in operands[1:]:
        check_sizes(op, extra.shape, operands[0].shape)
    return operands


def elementwise_steps(op: ops.Elementwise) -> tuple[Step, ...]:
    quantization = op.quantization
    return (*([Step("dequantize", quantization=quantization)] if quantization else []), *op.epilogue)


def lower_elementwise(_: Lowering, op: ops.Elementwise) -> Tensor:
    steps = elementwise_steps(op)
    return elementwise(elementwise_operands(op), dtype_of(op.output), lambda x, *rest: epilogue.apply(x, steps, rest))
