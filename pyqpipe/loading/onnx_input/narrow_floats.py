"""Holds bfloat16, float8 and the smaller float types in float32. A cast to one of them stays, as arithmetic."""

from functools import partial

import ml_dtypes
import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import forms, graphs, structure
from pyqpipe.loading.onnx_input.graphs import attribute
from pyqpipe.loading.onnx_input.quantized import arithmetic, parameters
from pyqpipe.loading.onnx_input.simplify import simplify
from pyqpipe.loading.onnx_input.tensors import MAPPED
from pyqpipe.loading.onnx_input.writer import FLOAT, INT64, FormError, Maybe, Writer, dtype_of, wide, wide_type
from qpipe_passes.numerics.narrow_floats import NARROW_FLOATS, NarrowFloat

DECLARED = "pyqpipe.declared"
"""The key, in the `meta` of the graph, of the NumPy names of the types that inputs and outputs had in the file."""
_NATIVE = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "stash_type")


def _is_narrow(dtype: ir.DataType | None) -> bool:
    return dtype is not None and dtype.is_floating_point() and dtype not in _NATIVE


def _binade(w: Writer, source: ir.Value, size: ir.Value, first: int, last: int) -> ir.Value:
    """The largest power of two that `size` reaches, from 2**first to 2**last. The logarithm is only a first guess."""
    powers = w.constant(np.ldexp(wide(source, 1), np.arange(first, last + 1)))
    low, high = wide(source, 2.0**first), wide(source, 2.0**last)
    size = w.op("Where", w.op("Greater", size, low), w.op("Min", size, high), low)  # A NaN becomes `low`.
    guess = w.cast(w.op("Round", w.op("Mul", w.op("Log", size), wide(source, 1 / np.log(2)))), INT64)
    guess = w.op("Sub", guess, np.int64(first))
    return w.op("Gather", powers, w.op("Sub", guess, w.cast(w.op("Less", size, w.op("Gather", powers, guess)), INT64)))


def _rounded(w: Writer, source: ir.Value, x: ir.Value, dtype: ir.DataType, saturate: bool) -> ir.Value:
    """`x`, which has the wide type of `source`, at the nearest value of `dtype`."""
    kind, number = ml_dtypes.finfo(dtype.numpy()), partial(wide, source)
    top, steps = float(kind.max), 2.0**kind.nmant
    with np.errstate(all="ignore"):
        beyond, nan = (float(np.float32(each).astype(dtype.numpy())) for each in (np.inf, np.nan))
    if (saturate and dtype.bitwidth == 8) or beyond == top:
        x = w.op("Where", w.op("Greater", w.op("Abs", x), number(top)), w.op("Mul", w.op("Sign", x), number(top)), x)
    power = _binade(w, source, w.op("Abs", x), kind.minexp, kind.maxexp - 1)
    mantissa = w.op("Round", w.op("Mul", w.op("Div", x, power), number(steps)))
    x = w.op("Mul", w.op("Mul", mantissa, number(1 / steps)), power)
    if dtype.bitwidth == 8 and not saturate:
        x = w.op("Where", w.op("Greater", w.op("Abs", x), number(top)), w.op("Mul", x, number(beyond)), x)
    return w.to_float(x if np.isnan(nan) else w.op("Where", w.op("IsNaN", x), number(nan), x))


def _power_of_two(w: Writer, source: ir.Value, x: ir.Value, saturate: bool) -> ir.Value:
    """float8e8m0 has neither a mantissa, a sign nor a zero."""
    number, size = partial(wide, source), w.op("Abs", x)
    low, high = number(2.0**-127), number(2.0**127)
    below = w.op("Where", w.op("Less", size, number(2.0**-126)), low, _binade(w, source, size, -126, 127))
    mode = w.attribute("round_mode", "up")
    test, factor = {"up": ("Greater", 1), "nearest": ("GreaterOrEqual", 1.5), "down": ("Greater", np.inf)}[mode]
    x = w.op("Where", w.op(test, size, w.op("Mul", below, number(factor))), w.op("Add", below, below), below)
    lost = w.op("IsNaN", size)
    if not saturate:
        lost = w.op("Or", lost, w.op("Or", w.op("Less", size, low), w.op("Greater", size, high)))
    return w.to_float(w.op("Where", lost, number(np.nan), w.op("Min", x, high)))


def _cast(w: Writer, source: ir.Value) -> None:
    dtype, x, saturate = ir.DataType(w.attribute("to")), w.cast(source, wide_type(source)), w.attribute("saturate", 1)
    if dtype == ir.DataType.FLOAT8E8M0:
        w.finish("Identity", _power_of_two(w, source, x, saturate))
    else:
        w.ignore("round_mode")  # It is for float8e8m0 alone.
        w.finish("Identity", _rounded(w, source, x, dtype, saturate))


def _quantize(w: Writer, x: ir.Value, scale: ir.Value, zero_point: Maybe = None) -> None:
    w.ignore("axis", "block_size", "output_dtype", "precision")  # `quantized.parameters` reads them.
    dtype, saturate = dtype_of(w.node.outputs[0]), w.attribute("saturate", 1)
    w.finish("Identity", _rounded(w, x, arithmetic.scaled(w), dtype, saturate))


def _bit_cast(w: Writer, x: ir.Value) -> None:
    raise FormError(f"the types {x.dtype} and {w.node.outputs[0].dtype}", "Use float16, float32 or an integer type.")


def _rewrite(node: ir.Node) -> None:
    result, source = node.outputs[0], graphs.optional_input(node, 0)
    makes, takes = _is_narrow(result.dtype), source is not None and _is_narrow(source.dtype)
    if node.op_type == "BitCast" and (makes or takes):
        forms.apply(_bit_cast, node, "")
    elif node.op_type in ("Cast", "QuantizeLinear") and makes:
        forms.apply(_cast if node.op_type == "Cast" else _quantize, node, "Export the model in float32.")
    elif node.op_type == "DequantizeLinear" and takes:
        arithmetic.dequantize(node)
        if makes:
            graphs.set_attributes(node, {"to": FLOAT})
    elif node.op_type == "ConstantOfShape" and makes:
        graphs.set_attributes(node, {"value": _as_floats(attribute(node, "value"))})
    else:
        narrow = [name for name in _TYPE_ATTRIBUTES if _is_narrow(ir.DataType(attribute(node, name, FLOAT)))]
        graphs.set_attributes(node, dict.fromkeys(narrow, FLOAT))


def _as_floats(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(tensor.numpy().astype(np.float32))


def _in_steps(tensor: ir.TensorProtocol, kind: NarrowFloat) -> ir.Tensor:
    return ir.Tensor((tensor.numpy().astype(np.float32) / np.float32(kind.step)).astype(np.int32))


def _keep_compressed(node: ir.Node) -> bool:
    """Makes a weight of float8 or float4 count its type's smallest steps, which is exact for any later rewrite.

    The importer stores it in its own bits again.
    """
    codes = graphs.operand(node, 0)
    kind = next((each for each in NARROW_FLOATS if codes.dtype and codes.dtype.numpy() == each.dtype), None)
    if kind is None or (tensor := codes.const_value) is None or node.outputs[0].dtype != FLOAT:
        return False
    parameters.block_of(node)  # It refuses parameters that do not fit.
    if (fixed := parameters.fixed_parameters(node)) is None:
        return False
    scale = fixed[0].astype(np.float32) * np.float32(kind.step)
    is_exact = np.array_equal(scale / np.float32(kind.step), fixed[0].astype(np.float32))
    if not is_exact or fixed[1].astype(np.float32).any() or np.isnan(tensor.numpy()).any() or len(tensor.shape) < 2:
        return False
    if len(codes.uses()) > 1 or codes.is_graph_output():
        return False
    shape = ir.Shape(tensor.shape.numpy())
    codes.const_value = ir.LazyTensor(partial(_in_steps, tensor, kind), ir.DataType.INT32, shape, cache=False)
    codes.const_value.meta[parameters.NARROW], codes.type = kind, ir.TensorType(ir.DataType.INT32)
    node.replace_input_with(1, graphs.add_constant(node, "scale", scale))
    if len(node.inputs) > 2:
        node.replace_input_with(2, None)
    return True


def _round_output(graph: ir.Graph, place: int) -> None:
    value = graph.outputs[place]
    if (node := value.producer()) is not None and node.op_type != "Cast":
        graph.append(cast := ir.node("Cast", [value], {"to": int(dtype_of(value))}, name=f"{value.name}/rounding"))
        result = graph.outputs[place] = cast.outputs[0]
        name, value.name = value.name, f"{value.name}/float32"
        result.name, result.type, result.shape = name, value.type, value.shape


def widen(model: ir.Model) -> list[str]:
    """Takes a model whose types are known. Returns notices."""
    root = model.graph
    if [node for node in graphs.all_nodes(root) if node.op_type == "DequantizeLinear" and _keep_compressed(node)]:
        structure.remove_unused(root)
    values = [
        value for graph in graphs.all_graphs(root) for value in graphs.own_values(graph) if _is_narrow(value.dtype)
    ]
    if not values:
        return []
    names = sorted({dtype_of(value).numpy().name for value in values})
    ends = [value for value in (*root.inputs, *root.outputs) if _is_narrow(value.dtype)]
    root.meta[DECLARED] = {value.name: dtype_of(value).numpy().name for value in ends}
    for place, value in enumerate(list(root.outputs)):
        if value.dtype == ir.DataType.BFLOAT16:  # The smaller types have no arithmetic, so theirs are exact.
            _round_output(root, place)
    for node in graphs.all_nodes(root):
        _rewrite(node)
    for value in values:
        if (tensor := value.const_value) is not None:
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.LazyTensor(partial(_as_floats, tensor), ir.DataType.FLOAT, shape, cache=False)
            if MAPPED in tensor.meta:
                value.const_value.meta[MAPPED] = True
        value.type = ir.TensorType(ir.DataType.FLOAT)
    simplify(model)
    return [f"Values of type {' and '.join(names)} are stored and computed in float32. Only casts and outputs round."]
