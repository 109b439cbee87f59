"""Leaves only those quantized ops that the dialect has:

- QuantizeLinear from float32 and DequantizeLinear to it, with one fixed scale and codes of 8 or 16 bits;
- DequantizeLinear of a constant to float32;
- DynamicQuantizeLinear whose results only its DequantizeLinear reads.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs, structure
from pyqpipe.loading.onnx_input.graphs import operand
from pyqpipe.loading.onnx_input.quantized import arithmetic, patterns
from pyqpipe.loading.onnx_input.quantized.arithmetic import byte_type
from pyqpipe.loading.onnx_input.quantized.parameters import (
    BITS,
    ROUNDINGS,
    block_of,
    fixed_parameters,
    is_dynamic,
    quantization_of,
)
from pyqpipe.loading.onnx_input.simplify import simplify
from pyqpipe.loading.onnx_input.writer import FLOAT, Writer
from qpipe_dialect.errors import Error

_ARITHMETIC: dict[str, Callable[[ir.Node], None]] = {
    "ConvInteger": arithmetic.conv_integer,
    "DequantizeLinear": arithmetic.dequantize,
    "DynamicQuantizeLinear": arithmetic.dynamic_quantize,
    "MatMulInteger": arithmetic.matmul_integer,
    "QuantizeLinear": arithmetic.quantize,
}


def make_canonical(model: ir.Model) -> list[str]:
    """Takes a model whose types are known. Returns notices."""
    graph = model.graph
    narrow = any(_is_narrow(value) for each in graphs.all_graphs(graph) for value in graphs.own_values(each))
    if not narrow and not any(node.op_type in _ARITHMETIC for node in graphs.all_nodes(graph)):
        return []
    patterns.rewrite(graph)
    structure.remove_unused(graph)
    simplify(model)
    notices = _widen(graph)
    expanded: dict[str, list[str | None]] = defaultdict(list)
    for node in graphs.all_nodes(graph):
        if node.op_type not in _ARITHMETIC:
            continue
        if reason := _why_arithmetic(node):
            expanded[reason].append(node.name)
        if reason or _is_number(node):
            _ARITHMETIC[node.op_type](node)
        elif node.op_type in ROUNDINGS:
            _work_in_float32(node)
    simplify(model)
    for reason, (name, *others) in expanded.items():
        more = f" and {len(others)} more" if others else ""
        notices.append(f"{name}{more}: computed by plain arithmetic and not by the int8 kernels, because {reason}")
    return notices


def _is_number(node: ir.Node) -> bool:
    """A single constant is of more use as a float, which patterns can read."""
    codes = operand(node, 0).const_value
    return node.op_type == "DequantizeLinear" and codes is not None and codes.size <= 1


def _why_arithmetic(node: ir.Node) -> str | None:
    if node.op_type in patterns.INTEGER_OPS:
        return "the int32 sums are used as they are, and not just scaled"
    if node.op_type == "DynamicQuantizeLinear":
        paired = all(is_dynamic(user) for value in node.outputs for user in value.consumers())
        hidden = len(node.outputs) == 3 and not any(value.is_graph_output() for value in node.outputs)
        return None if paired and hidden else "the codes or their parameters have other uses than to be dequantized"
    rounds = node.op_type == "QuantizeLinear"
    codes = node.outputs[0] if rounds else operand(node, 0)
    assert codes.dtype is not None
    if not codes.dtype.is_integer():
        raise Error(f"{graphs.describe(node)} has codes of type {codes.dtype.name.lower()}. Quantize the model again.")
    block_of(node)  # It refuses parameters that do not fit.
    if is_dynamic(node):
        return None
    if (parameters := fixed_parameters(node)) is None:
        return "the scale or the zero point is not known until run time"
    if parameters[1].dtype.kind == "f":
        return "the zero points are not whole numbers"
    if codes.const_value is not None or quantization_of(node, codes.dtype if rounds else byte_type(codes.dtype)):
        return None
    if codes.dtype.bitwidth > 16 or (rounds and codes.dtype.bitwidth < 8):
        return f"an activation has {codes.dtype.bitwidth} bits"
    return "an activation has several scales, or one that is not positive"


def _work_in_float32(node: ir.Node) -> None:
    w, (x, *parameters), result = Writer(node), node.inputs, node.outputs[0]
    assert x is not None and result.dtype is not None
    if node.op_type == "QuantizeLinear":
        node.replace_input_with(0, w.to_float(x))
    elif result.dtype != FLOAT:
        exact = w.op("DequantizeLinear", x, *parameters, **{**node.attributes, "output_dtype": FLOAT})
        w.finish("Cast", exact, to=int(result.dtype))


def _is_narrow(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer() and value.dtype.bitwidth < 8


def _as_bytes(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(tensor.numpy().astype(byte_type(tensor.dtype).numpy()))


def _widen(root: ir.Graph) -> list[str]:
    """Gives constants and inputs of 2 or 4 bits a byte type. Constants remember their bits, and are stored packed."""
    names = [repr(value.name) for value in dict.fromkeys((*root.inputs, *root.outputs)) if _is_narrow(value)]
    for node in graphs.all_nodes(root):
        if node.op_type == "Cast" and _is_narrow(node.outputs[0]):
            arithmetic.narrow_cast(node)
    for graph in graphs.all_graphs(root):
        for value in filter(_is_narrow, (*graph.inputs, *graph.initializers.values())):
            assert value.dtype is not None
            wide = byte_type(value.dtype)
            if (tensor := value.const_value) is not None:
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.LazyTensor(partial(_as_bytes, tensor), wide, shape, cache=False)
                value.const_value.meta[BITS] = tensor.dtype.bitwidth
            value.type = ir.TensorType(wide)
    return [f"Inputs and outputs of 2 or 4 bits take a byte for each value: {', '.join(names)}."] if names else []
