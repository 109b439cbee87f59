"""Recognises `(x - mean(x)) / sqrt(mean((x - mean(x))²) + epsilon)`, with the scale and bias that follow it."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import operand, producer

# The op keeps its statistics in float32, which is too little for float64.
_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def fuse(graph: ir.Graph) -> None:
    for node in graphs.all_nodes(graph):
        if node.op_type == "Sqrt" and node.outputs[0].dtype in _TYPES:
            _fuse_around(node)


def _fuse_around(root: ir.Node) -> None:
    add, division = producer(root.inputs[0], "Add"), _division_by(root.outputs[0])
    if add is None or division is None:
        return
    last, numerator = division
    variance = operand(add, 0 if operand(add, 0).const_value is None else 1)
    epsilon, mean = graphs.scalar(graphs.other_operand(add, variance)), _trailing_mean(variance)
    if epsilon is None or mean is None:
        return
    square, axis = mean
    x = _uncentred(numerator, axis)
    if x is None or _uncentred(_base_of_square(square), axis) is not x or x.dtype is None:
        return
    shape = [dim for dim in graphs.dims(x)[axis:] if isinstance(dim, int)]
    if len(shape) != -axis or len(graphs.dims(last.outputs[0])) != len(graphs.dims(x)):
        return
    scale = bias = None
    if found := _parameter(last, "Mul", shape):
        last, scale = found
    if found := _parameter(last, "Add", shape):
        last, bias = found
    scale = scale or graphs.add_constant(last, "scale", np.ones(shape, x.dtype.numpy()))
    graphs.become(last, "LayerNormalization", [x, scale, bias] if bias else [x, scale], axis=axis, epsilon=epsilon)


def _division_by(divisor: ir.Value) -> tuple[ir.Node, ir.Value] | None:
    """The node that divides by `divisor` or multiplies by its reciprocal, and the numerator."""
    node = graphs.only_consumer(divisor)
    if node is None:
        return None
    divides = node.op_type == "Div" and node.inputs[1] is divisor
    if node.op_type == "Reciprocal" or (divides and graphs.scalar(node.inputs[0]) == 1):
        product = graphs.only_consumer(node.outputs[0])
        if product is None or product.op_type != "Mul":
            return None
        return product, graphs.other_operand(product, node.outputs[0])
    return (node, operand(node, 0)) if divides else None


def _trailing_mean(value: ir.Value) -> tuple[ir.Value, int] | None:
    """If `value` is a mean over the last axes: its operand, and the first of those axes, counted from the end."""
    node = producer(value, "ReduceMean")
    if node is None or not graphs.attribute(node, "keepdims", 1):
        return None
    x, axes = operand(node, 0), graphs.constant(graphs.optional_input(node, 1))
    rank = len(graphs.dims(x))
    if axes is None or not axes.size or not rank or sorted(axes % rank) != list(range(rank - axes.size, rank)):
        return None
    return x, -axes.size


def _uncentred(value: ir.Value | None, axis: int) -> ir.Value | None:
    """The `x` of `x - mean(x)`."""
    node = producer(value, "Sub")
    return node.inputs[0] if node is not None and _trailing_mean(operand(node, 1)) == (node.inputs[0], axis) else None


def _base_of_square(value: ir.Value) -> ir.Value | None:
    if (node := producer(value, "Pow")) is not None and graphs.scalar(node.inputs[1]) == 2:
        return node.inputs[0]
    if (node := producer(value, "Mul")) is not None and node.inputs[0] is node.inputs[1]:
        return node.inputs[0]
    return None


def _parameter(last: ir.Node, op_type: str, shape: list[int]) -> tuple[ir.Node, ir.Value] | None:
    """The `op_type` node after `last` and its constant, brought to `shape`, if that varies along no other axis."""
    result = last.outputs[0]
    node = graphs.only_consumer(result)
    if node is None or node.op_type != op_type:
        return None
    value = graphs.other_operand(node, result)
    array = graphs.constant(value)
    if array is None or array.ndim > len(graphs.dims(result)):
        return None
    if list(array.shape) == shape:
        return node, value
    padded = (1,) * len(shape) + array.shape
    leading, trailing = padded[: -len(shape)], padded[-len(shape) :]
    if any(size != 1 for size in leading) or any(
        size not in (1, full) for size, full in zip(trailing, shape, strict=True)
    ):
        return None
    return node, graphs.add_constant(node, "parameter", np.broadcast_to(array.reshape(trailing), shape).copy())
