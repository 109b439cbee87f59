"""Spells the fused float ops as ONNX ops again, for IREE to lower."""

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import shape_of, tensor_type
from qpipe_passes.graph import literal, onnx_op, quantize, transpose


def _rms_norm(op: ops.LayerNorm) -> ir.Value:
    x, column = op.input, tensor_type((*shape_of(op.input)[:-1], 1), np.float32)
    mean = onnx_op("ReduceMean", [onnx_op("Mul", [x, x], x.type), literal(np.array([-1]))], column)
    root = onnx_op("Sqrt", [onnx_op("Add", [mean, literal(np.array(op.epsilon, np.float32))], column)], column)
    return onnx_op("Add", [onnx_op("Mul", [onnx_op("Div", [x, root], x.type), op.scale], x.type), op.bias], x.type)


def expand_layer_norm(op: ops.LayerNorm) -> list[ir.Value]:
    if op.centered:
        values = onnx_op("LayerNormalization", op.operands[:3], op.input.type, axis=-1, epsilon=op.epsilon)
    else:
        values = _rms_norm(op)
    quantization = op.quantization
    scaled = values if op.factors is None else onnx_op("Mul", [values, op.factors], values.type)
    return [values, quantize(scaled, quantization)] if quantization else [values]


def expand_attention(op: ops.Attention) -> list[ir.Value]:
    *orders, result_order = ((0, 2, 1, 3) if first else (0, 1, 2, 3) for first in op.tokens_first)
    query, key, value = map(transpose, (op.query, op.key, op.value), orders)
    rows = shape_of(query)[:3]
    kind = tensor_type((*rows, shape_of(key)[2]), np.float32)
    scores = onnx_op("MatMul", [query, transpose(key, (0, 1, 3, 2))], kind)
    scores = onnx_op("Mul", [scores, literal(np.array(op.scale, np.float32))], kind)
    if op.mask is not None:
        scores = onnx_op("Add", [scores, op.mask], kind)
    weights = onnx_op("Softmax", [scores], kind, axis=-1)
    result = onnx_op("MatMul", [weights, value], tensor_type((*rows, shape_of(value)[3]), np.float32))
    result = transpose(result, result_order)
    if not op.epilogue:
        return [result]
    return [ops.Elementwise(result, [], None, op.output.type, epilogue=op.epilogue).output]
