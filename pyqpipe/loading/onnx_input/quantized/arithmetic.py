"""Spells as plain arithmetic what the dialect has no op for. IREE's own lowering of these ops has been wrong.

Codes still become floats, and floats codes, through the dialect's ops with a scale of 1: so IREE never converts an
unsigned type, and stored codes stay small.
"""

import math

import ml_dtypes
import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import dims, operand, optional_input
from pyqpipe.loading.onnx_input.quantized.parameters import block_of, is_single
from pyqpipe.loading.onnx_input.writer import Writer, dtype_of
from qpipe_dialect.errors import Error

_INT32 = int(ir.DataType.INT32)
_ZERO, _ONE, _TOP = np.float32(0), np.float32(1), np.float32(255)
_EXACT = 2**24  # float32 holds every integer up to here


def byte_type(dtype: ir.DataType) -> ir.DataType:
    """Codes of fewer than 8 bits take a byte each at run time."""
    return dtype if dtype.bitwidth >= 8 else ir.DataType.INT8 if dtype.is_signed() else ir.DataType.UINT8


def _floats(w: Writer, value: ir.Value) -> ir.Value:
    assert value.dtype is not None
    small = value.const_value is not None and value.const_value.size <= graphs.SMALL
    plain = small or value.dtype.is_floating_point() or value.dtype.bitwidth > 16
    return w.to_float(value) if plain else w.dequantize(value, _ONE)


def _spread(w: Writer, parameter: ir.Value, block: tuple[int, ...]) -> ir.Value:
    """A parameter in float32, which broadcasts against the node's first operand."""
    values = _floats(w, parameter)
    if is_single(parameter):
        return w.op("Reshape", values, np.zeros(0, np.int64))
    if len(dims(parameter)) != len(block):
        return w.op("Reshape", values, np.array([-1 if size else 1 for size in block]))
    for axis, size in enumerate(block):
        if size > 1:
            length = w.op("Gather", w.op("Shape", w.node.inputs[0]), np.int64(axis))
            blocks = w.op("Div", w.op("Range", np.int64(0), length, np.int64(1)), np.int64(size))
            values = w.op("Gather", values, blocks, axis=axis)
    return values


def scaled(w: Writer, rounds: bool = False) -> ir.Value:
    """The operand of a QuantizeLinear, in float32, over its scale and moved by its zero point."""
    node, block = w.node, block_of(w.node)
    codes = w.op("Div", w.to_float(node.inputs[0]), _spread(w, operand(node, 1), block))
    codes = w.op("Round", codes) if rounds else codes
    zero_point = optional_input(node, 2)
    return w.sum(codes, zero_point and _spread(w, zero_point, block))


def quantize(node: ir.Node) -> None:
    w, dtype = Writer(node), dtype_of(node.outputs[0])
    codes = scaled(w, rounds=True)
    if dtype.bitwidth < 8:
        limits = ml_dtypes.iinfo(dtype.numpy())
        codes = w.op("Clip", codes, np.float32(limits.min), np.float32(limits.max))
    w.finish("QuantizeLinear", codes, _ONE, np.zeros((), byte_type(dtype).numpy()))


def dequantize(node: ir.Node) -> None:
    w, block, dtype = Writer(node), block_of(node), node.outputs[0].dtype
    assert dtype is not None
    values = _floats(w, operand(node, 0))
    if (zero_point := optional_input(node, 2)) is not None:
        values = w.op("Sub", values, _spread(w, zero_point, block))
    w.finish("Cast", w.op("Mul", values, _spread(w, operand(node, 1), block)), to=int(dtype))


def narrow_cast(node: ir.Node) -> None:
    """A Cast to integers of 2 or 4 bits keeps an integer's low bits.

    ONNX leaves a float that is out of range undefined. It gives 0, as it does when a constant is folded.
    """
    w, dtype = Writer(node), dtype_of(node.outputs[0])
    limits = ml_dtypes.iinfo(dtype.numpy())
    if dtype_of(operand(node, 0)).is_floating_point():
        values = w.to_float(node.inputs[0])
        above, below = (
            w.op("Greater", values, np.float32(limits.min - 1)),
            w.op("Less", values, np.float32(limits.max + 1)),
        )
        w.finish("Cast", w.op("Where", w.op("And", above, below), values, _ZERO), to=int(byte_type(dtype)))
        return
    lowest = np.int64(limits.min)
    above = w.op("Mod", w.op("Sub", w.cast(node.inputs[0], ir.DataType.INT64), lowest), np.int64(2**dtype.bitwidth))
    w.finish("Cast", w.op("Add", above, lowest), to=int(byte_type(dtype)))


def dynamic_quantize(node: ir.Node) -> None:
    w, x = Writer(node), node.inputs[0]
    low = w.op("Min", w.op("ReduceMin", x, keepdims=0), _ZERO)
    span = w.op("Sub", w.op("Max", w.op("ReduceMax", x, keepdims=0), _ZERO), low)
    scale = w.op("Where", w.op("Equal", span, _ZERO), _ONE, w.op("Div", span, _TOP))
    zero_point = w.op("Round", w.op("Div", w.op("Neg", low), scale))
    codes = w.op("Add", w.op("Round", w.op("Div", x, scale)), zero_point)
    w.replace(w.op("QuantizeLinear", codes, _ONE), scale, w.op("QuantizeLinear", zero_point, _ONE))


def _centred(w: Writer, index: int, trailing: int) -> ir.Value:
    """An operand less its zero point. A vector of those lies along the axis that has `trailing` more after it."""
    values, zero_point = _floats(w, operand(w.node, index)), optional_input(w.node, index + 2)
    if zero_point is None:
        return values
    offsets = _floats(w, zero_point)
    if len(dims(zero_point)) == 1:
        shape = [] if is_single(zero_point) else [-1, *[1] * trailing]
        offsets = w.op("Reshape", offsets, np.array(shape, np.int64))
    return w.op("Sub", values, offsets)


def matmul_integer(node: ir.Node) -> None:
    w = Writer(node)
    w.finish("MatMul", w.op("Cast", _centred(w, 0, 1), to=_INT32), w.op("Cast", _centred(w, 1, 0), to=_INT32))


def conv_integer(node: ir.Node) -> None:
    """ONNX has no Conv in int32. So the weight is cut into digits so small that float32 holds each one's sums."""
    w, shape = Writer(node), dims(operand(node, 1))
    depth = math.prod(size if isinstance(size, int) else _EXACT for size in shape[1:])
    bits = (_EXACT // (255 * max(depth, 1))).bit_length() - 1
    if bits < 1:
        raise Error(
            f"{graphs.describe(node)} cannot be computed exactly: its weight, {list(shape)}, is too deep or has no "
            "fixed shape. Quantize the model in the QDQ format."
        )
    x, rest, total = _centred(w, 0, 0), _centred(w, 1, len(shape) - 1), None
    for shift in range(0, 8, bits):
        digit = rest
        if shift + bits < 8:
            rest = w.op("Floor", w.op("Mul", digit, np.float32(2.0**-bits)))
            digit = w.op("Sub", digit, w.op("Mul", rest, np.float32(2**bits)))
        sums = w.op("Cast", w.op("Conv", x, digit, **node.attributes), to=_INT32)
        total = sums if total is None else w.op("Add", total, w.op("Mul", sums, np.int32(2**shift)))
    w.finish("Identity", total)
