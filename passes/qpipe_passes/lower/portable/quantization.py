"""Quantize and dequantize. IREE's own ONNX versions have had wrong zero points, so these are ours."""

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.records import Step
from qpipe_dialect.tensors import dtype_of, shape_of
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.contraction import check_sizes
from qpipe_passes.lower.expr import Expr, ceil_div, minimum, product
from qpipe_passes.lower.onnx.reductions import LARGER
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, elementwise, generate, reduced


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


def round_blocks(source: Tensor, block: int) -> Tensor:
    count, length = product(source.shape[:-1]), source.shape[-1]
    rows, shape = source.reshape((count, length)), (count, ceil_div(length, block), block)
    magnitudes = generate(shape, np.float32, lambda at: abs(rows[at[0], minimum(at[1] * block + at[2], length - 1)]))
    scales = elementwise([reduced(magnitudes, 2, LARGER)], np.float32, epilogue.block_scale)

    def rounded(at: list[Expr]) -> Expr:
        scale = scales[at[0], at[1] // block]
        return epilogue.block_codes(rows[at], scale).astype(np.float32) * scale

    return generate(rows.shape, np.float32, rounded).reshape(source.shape)


def lower_round_blocks(_: Lowering, op: ops.RoundBlocks) -> Tensor:
    return round_blocks(Tensor.of(op.input), op.block)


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
