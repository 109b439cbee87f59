"""Spells each quantized operator as DequantizeLinear, the float op, and QuantizeLinear. No type is known yet."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import forms, graphs, opset
from pyqpipe.loading.onnx_input.graphs import attribute
from pyqpipe.loading.onnx_input.quantized.parameters import ROUNDINGS
from pyqpipe.loading.onnx_input.writer import MICROSOFT, FormError, Maybe, Writer
from qpipe_dialect.errors import Error
from qpipe_dialect.packing import unpack

_UNSIGNED = {2: ir.DataType.UINT2, 4: ir.DataType.UINT4, 8: ir.DataType.UINT8}


def is_known(node: ir.Node) -> bool:
    """Whether `node` is one of ONNX Runtime's own ops that can be read."""
    return node.domain == MICROSOFT and node.op_type in _SPELLINGS


def spell_out(graph: ir.Graph) -> list[str]:
    """Returns notices."""
    recurrent = [node.name for node in graphs.all_nodes(graph) if node.op_type == "DynamicQuantizeLSTM"]
    for node in graphs.all_nodes(graph):
        if node.op_type in _SPELLINGS and (node.domain or node.op_type not in ROUNDINGS):
            if attribute(node, "channels_last") or attribute(node, "weight_prepacked"):
                raise Error(
                    f"{graphs.describe(node)} has a layout of one runtime's own. "
                    "Give the file that the quantizer wrote, before any runtime has optimized it."
                )
            node.attributes.pop("channels_last", None)
            forms.apply(_SPELLINGS[node.op_type], node, "Quantize the model without that.")
    return [f"{name}: keeps its quantized weights, but computes in float" for name in recurrent]


def _exactly(inputs: tuple[Maybe, ...], count: int) -> tuple[Maybe, ...]:
    """With None for those that are left out."""
    if any(inputs[count:]):
        raise FormError("more inputs than its schema had")
    return (*inputs, *[None] * count)[:count]


def _close(w: Writer, result: ir.Value, scale: Maybe, zero_point: Maybe, like: Maybe, axis: int = 1) -> None:
    if zero_point is None:
        zero_point = w.op("CastLike", np.uint8(0), like)
    w.give_name(result)
    w.finish("QuantizeLinear", result, scale, zero_point, axis=axis)


def _float_op(w: Writer, *operands: Maybe) -> ir.Value:
    return w.op(w.node.op_type.removeprefix("QLinear"), *operands, **w.other_attributes())


def _unary(w: Writer, x: ir.Value, scale: ir.Value, zero_point: Maybe, y_scale: ir.Value, y_zero: Maybe = None) -> None:
    _close(w, _float_op(w, w.dequantize(x, scale, zero_point)), y_scale, y_zero, x)


def _softmax(
    w: Writer, x: ir.Value, scale: ir.Value, zero_point: Maybe, y_scale: ir.Value, y_zero: Maybe = None
) -> None:
    result = w.op("Softmax", w.dequantize(x, scale, zero_point), axis=w.attribute("axis", -1))
    if w.attribute("opset", 13) < 13 and (softmax := result.producer()):
        opset.mark_flattening(softmax)
    _close(w, result, y_scale, y_zero, x)


def _mean(w: Writer, x: ir.Value, scale: ir.Value, zero_point: Maybe, y_scale: ir.Value, y_zero: Maybe = None) -> None:
    axes, keep = np.array(w.attribute("axes", []), np.int64), w.attribute("keepdims", 1)
    _close(w, w.op("ReduceMean", w.dequantize(x, scale, zero_point), axes, keepdims=keep), y_scale, y_zero, x)


def _binary(w: Writer, *inputs: Maybe) -> None:
    scale, zero_point = _exactly(inputs, 8)[6:]
    _close(w, _float_op(w, w.dequantize(*inputs[:3]), w.dequantize(*inputs[3:6])), scale, zero_point, inputs[0])


def _where(w: Writer, condition: ir.Value, *inputs: Maybe) -> None:
    result = _float_op(w, condition, w.dequantize(*inputs[:3]), w.dequantize(*inputs[3:6]))
    scale, zero_point = _exactly(inputs, 8)[6:]
    _close(w, result, scale, zero_point, inputs[0])


def _concat(w: Writer, scale: ir.Value, zero_point: Maybe, *inputs: Maybe) -> None:
    parts = [w.dequantize(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    _close(w, _float_op(w, *parts), scale, zero_point, inputs[0])


def _product(w: Writer, a: Maybe, b: Maybe) -> ir.Value:
    """Worked out here if it can be: `simplify` takes a long list of scales for a weight, and would not copy it."""
    if (first := graphs.constant(a)) is not None and (second := graphs.constant(b)) is not None:
        return w.constant(first.astype(np.float32) * second.astype(np.float32))
    return w.op("Mul", w.to_float(a), w.to_float(b))


def _conv(w: Writer, *inputs: Maybe) -> None:
    x, x_scale, x_zero, weight, scale, zero_point, y_scale, y_zero, bias = _exactly(inputs, 9)
    operands = [w.dequantize(x, x_scale, x_zero), w.dequantize(weight, scale, zero_point, axis=0)]
    if bias is not None:
        operands.append(w.dequantize(bias, _product(w, x_scale, scale), axis=0))
    _close(w, _float_op(w, *operands), y_scale, y_zero, x)


def _matmul(w: Writer, *inputs: Maybe) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = inputs
    result = _float_op(w, w.dequantize(a, a_scale, a_zero, axis=-2), w.dequantize(b, b_scale, b_zero, axis=-1))
    _close(w, result, scale, zero_point, a, axis=-2)


def _gemm(w: Writer, *inputs: Maybe) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero_point = _exactly(inputs, 9)
    columns = 0 if attribute(w.node, "transB") else 1
    operands = [w.dequantize(a, a_scale, a_zero), w.dequantize(b, b_scale, b_zero, axis=columns)]
    if bias is not None:
        step = w.op("Mul", _product(w, a_scale, b_scale), np.float32(attribute(w.node, "alpha", 1)))
        operands.append(w.dequantize(bias, step, axis=-1))
    if scale is None:
        w.finish("Gemm", *operands, **w.other_attributes())
    else:
        _close(w, w.op("Gemm", *operands, **w.other_attributes()), scale, zero_point, a)


def _linear(w: Writer, x: ir.Value, weight: ir.Value, bias: Maybe) -> None:
    if bias is None:
        w.finish("MatMul", x, weight)
    else:
        w.give_name(product := w.op("MatMul", x, weight))
        w.finish("Add", product, bias)


def _integer_to_float(w: Writer, *inputs: Maybe) -> None:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _exactly(inputs, 7)
    x = w.op("DequantizeLinear", a, a_scale, a_zero, axis=-2)
    _linear(w, x, w.op("DequantizeLinear", b, b_scale, b_zero, axis=-1), bias)


def _dynamic_matmul(
    w: Writer, a: ir.Value, b: ir.Value, scale: ir.Value, zero_point: Maybe = None, bias: Maybe = None
) -> None:
    codes = graphs.add_before(w.node, "quantize", "DynamicQuantizeLinear", [a], count=3).outputs
    _linear(w, w.dequantize(codes[0], codes[1], codes[2]), w.dequantize(b, scale, zero_point, axis=-1), bias)


def _lstm(w: Writer, x: ir.Value, *inputs: Maybe) -> None:
    weights, inputs = [], _exactly(inputs, 11)
    for codes, start in zip(inputs[:2], (7, 9), strict=True):
        scale, zero_point = (w.op("Reshape", each, np.array([0, 1, -1])) for each in inputs[start : start + 2])
        weights.append(w.op("Transpose", w.dequantize(codes, scale, zero_point), perm=[0, 2, 1]))
    w.finish("LSTM", x, *weights, *inputs[2:7], **w.other_attributes())


def _stored(w: Writer, value: ir.Value) -> np.ndarray:
    if (array := graphs.constant(value)) is None:
        raise Error(f"{graphs.describe(w.node)} must have constant weights, and {value.name!r} is computed or fed.")
    return array


def _unpacked(w: Writer, value: ir.Value, bits: int, shape: tuple[int, ...]) -> ir.Value:
    """Codes whose rows were packed into bytes, each with padding of its own."""
    packed = _stored(w, value).reshape(math.prod(shape[:-1]), -1)
    rows = unpack(packed.reshape(-1), bits, (len(packed), packed.shape[1] * 8 // bits), np.uint8)
    result = graphs.add_constant(w.node, "codes", rows[:, : shape[-1]].reshape(shape).astype(_UNSIGNED[bits].numpy()))
    if len(value.uses()) == 1 and not value.is_graph_output():  # It keeps its name, for recipes.
        value.name, name = f"{value.name}/packed", value.name
        result.name = name
    return result


def _blocks(w: Writer, codes: ir.Value, scale: ir.Value, zero_point: Maybe, bits: int, axis: int) -> ir.Value:
    """Unsigned codes lie around the middle of their range, unless a zero point says otherwise."""
    if zero_point is None:
        zero_point = w.constant(np.full(_stored(w, scale).shape, 2 ** (bits - 1), _UNSIGNED[bits].numpy()))
    elif _stored(w, zero_point).dtype == np.uint8:
        zero_point = _unpacked(w, zero_point, bits, _stored(w, scale).shape)
    return w.op("DequantizeLinear", codes, scale, zero_point, axis=axis, block_size=w.attribute("block_size", 128))


def _n_bits(
    w: Writer,
    x: ir.Value,
    b: ir.Value,
    scale: ir.Value,
    zero_point: Maybe = None,
    order: Maybe = None,
    bias: Maybe = None,
) -> None:
    w.ignore("accuracy_level")  # It allows a less exact product, and does not ask for one.
    depth, columns, bits = w.attribute("K"), w.attribute("N"), w.attribute("bits", 4)
    if order is not None and (_stored(w, order)[:depth] != np.arange(depth) // w.attribute("block_size")).any():
        raise Error(f"{graphs.describe(w.node)} reorders its blocks (g_idx). Quantize the model without that.")
    scale = graphs.add_constant(w.node, "scale", _stored(w, scale).reshape(columns, -1))
    if zero_point is not None and _stored(w, zero_point).dtype != np.uint8:
        zero_point = graphs.add_constant(w.node, "zero_point", _stored(w, zero_point).reshape(columns, -1))
    weight = _blocks(w, _unpacked(w, b, bits, (columns, depth)), scale, zero_point, bits, axis=1)
    _linear(w, x, w.op("Transpose", weight, perm=[1, 0]), bias)


def _gather(w: Writer, table: ir.Value, indices: ir.Value, scale: ir.Value, zero_point: Maybe = None) -> None:
    bits, axis = w.attribute("bits", 4), w.attribute("quantize_axis", 1)
    if table.dtype == ir.DataType.UINT8:
        *rows, width = _stored(w, table).shape
        table = _blocks(w, _unpacked(w, table, bits, (*rows, width * 8 // bits)), scale, zero_point, bits, axis)
    else:
        size = w.attribute("block_size", 128)
        table = w.op("DequantizeLinear", table, scale, zero_point, axis=axis, block_size=size)
    w.finish("Gather", table, indices, axis=w.attribute("gather_axis", 0))


def _attention(w: Writer, *inputs: Maybe) -> None:
    x, weight, bias, x_scale, scale, mask, x_zero, zero_point, past = _exactly(inputs, 9)
    x, weight = w.dequantize(x, x_scale, x_zero), w.dequantize(weight, scale, zero_point)
    w.finish("Attention", x, weight, bias, mask, past, **w.other_attributes())
    w.node.domain = MICROSOFT


def _embeddings(w: Writer, ids: ir.Value, segments: Maybe, *inputs: Maybe) -> None:
    stored, mask, scales, zero_points = inputs[:5], inputs[5], inputs[6:11], _exactly(inputs, 16)[11:]
    tables = [each[0] and w.dequantize(*each) for each in zip(stored, scales, zero_points, strict=True)]
    w.finish("EmbedLayerNormalization", ids, segments, *tables, mask, **w.other_attributes())
    w.node.domain = MICROSOFT


def _standard(w: Writer, x: ir.Value, scale: ir.Value, zero_point: Maybe = None) -> None:
    w.finish(w.node.op_type, x, scale, zero_point, **w.other_attributes())


_SPELLINGS: dict[str, Callable[..., None]] = {
    **{f"QLinear{name}": _unary for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")},
    "DequantizeLinear": _standard,
    "DynamicQuantizeLSTM": _lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "GatherBlockQuantized": _gather,
    "MatMulIntegerToFloat": _integer_to_float,
    "MatMulNBits": _n_bits,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embeddings,
    "QGemm": _gemm,
    "QLinearAdd": _binary,
    "QLinearConcat": _concat,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QLinearMul": _binary,
    "QLinearReduceMean": _mean,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": _standard,
}
