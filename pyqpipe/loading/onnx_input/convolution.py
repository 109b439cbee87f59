"""Folds padding, batch normalization and biases into the convolution or Gemm beside them."""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, constant, operand, optional_input


def fuse(graph: ir.Graph) -> None:
    for node in graphs.all_nodes(graph):
        if node.op_type in ("Conv", "MaxPool", "AveragePool"):
            _make_pads_explicit(node)
        if node.op_type == "Conv":
            _absorb_pad(node)
        elif node.op_type == "BatchNormalization":
            _fold_batch_norm(node)
        elif node.op_type == "Add":
            _fold_bias(node)


def _make_pads_explicit(node: ir.Node) -> None:
    mode, sizes = attribute(node, "auto_pad", "NOTSET"), graphs.dims(operand(node, 0))[2:]
    if mode == "NOTSET":
        node.attributes.pop("auto_pad", None)
        return
    if attribute(node, "ceil_mode") and mode == "VALID":
        return  # Runtimes disagree on whether ceil_mode counts here, so neither reading is written into the model.
    kernel = attribute(node, "kernel_shape") or graphs.dims(operand(node, 1))[2:]
    strides, dilations = (attribute(node, name, [1] * len(sizes)) for name in ("strides", "dilations"))
    totals = []
    for size, width, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True):
        if mode == "VALID":
            totals.append(0)
        elif isinstance(width, int) and (isinstance(size, int) or stride == 1):
            last_step = (size - 1) % stride + 1 if isinstance(size, int) else 1
            totals.append(max(0, (width - 1) * dilation + 1 - last_step))
        else:
            return
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    del node.attributes["auto_pad"]
    node.attributes.pop("ceil_mode", None)
    graphs.set_attributes(node, {"pads": more + less if mode == "SAME_LOWER" else less + more})


def _absorb_pad(conv: ir.Node) -> None:
    pad = graphs.producer(conv.inputs[0], "Pad")
    if pad is None or "auto_pad" in conv.attributes or attribute(pad, "mode", "constant") != "constant":
        return
    rank = len(graphs.dims(operand(conv, 0)))
    amounts, fill = constant(pad.inputs[1]), optional_input(pad, 2)
    axes = np.arange(rank) if optional_input(pad, 3) is None else constant(pad.inputs[3])
    if amounts is None or axes is None or (fill is not None and graphs.scalar(fill) != 0):
        return
    pads = np.zeros((2, rank), np.int64)
    pads[:, axes] = amounts.reshape(2, -1)
    if pads[:, :2].any() or (pads < 0).any():
        return
    graphs.set_attributes(conv, {"pads": (pads[:, 2:].ravel() + attribute(conv, "pads", 0)).tolist()})
    conv.replace_input_with(0, pad.inputs[0])


def _layer_before(node: ir.Node, value: ir.Value, op_types: tuple[str, ...]) -> tuple[ir.Node, np.ndarray] | None:
    """The layer that makes `value` for `node` alone, and its bias in float64, if that is constant."""
    layer = value.producer()
    if layer is None or layer.op_type not in op_types or graphs.only_consumer(value) is not node:
        return None
    bias = np.zeros(()) if optional_input(layer, 2) is None else constant(layer.inputs[2])
    return None if bias is None else (layer, bias.astype(np.float64) * attribute(layer, "beta", 1.0))


def _fold_batch_norm(node: ir.Node) -> None:
    found = _layer_before(node, operand(node, 0), ("Conv", "ConvTranspose", "Gemm"))
    parameters = [array.astype(np.float64) for value in node.inputs[1:] if (array := constant(value)) is not None]
    if found is None or len(parameters) != 4 or attribute(node, "training_mode"):
        return
    layer, bias = found
    source = operand(layer, 1)
    shared = graphs.is_weight(source) and (len(source.uses()) > 1 or source.is_graph_output())
    if shared or (weight := constant(source)) is None:
        return
    gain, offset, mean, variance = parameters
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        scaled = _scale_outputs(layer, weight, scale).astype(weight.dtype)
        bias = ((bias - mean) * scale + offset).astype(weight.dtype)
    if np.isfinite(scaled).all() and np.isfinite(bias).all():  # float16 may not hold the product.
        _merge(layer, node, _rewritten(layer, 1, "weight", scaled), bias)


def _scale_outputs(layer: ir.Node, weight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    if layer.op_type == "ConvTranspose":  # Its weight is [inputs, outputs of one group, ...].
        groups = attribute(layer, "group", 1)
        grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
        return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    if layer.op_type == "Gemm" and not attribute(layer, "transB"):
        return weight * scale
    return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))


def _fold_bias(add: ir.Node) -> None:
    value = operand(add, 0 if operand(add, 0).const_value is None else 1)
    found = _layer_before(add, value, ("Conv", "ConvTranspose"))
    if found is None or (addend := constant(graphs.other_operand(add, value))) is None:
        return
    layer, bias = found
    rank, channels = len(graphs.dims(value)), graphs.dims(value)[1]
    shape = (1,) * (rank - addend.ndim) + addend.shape
    if not isinstance(channels, int) or len(shape) != rank or addend.size != shape[1] or shape[1] not in (1, channels):
        return
    total = np.broadcast_to(bias + addend.ravel().astype(np.float64), channels).astype(addend.dtype)
    _merge(layer, add, operand(layer, 1), total)


def _rewritten(layer: ir.Node, index: int, role: str, array: np.ndarray) -> ir.Value:
    """A constant to take the place of a layer's input. It keeps the name, for recipes, unless that is shared."""
    value = optional_input(layer, index)
    if value is None or len(value.uses()) > 1 or value.is_graph_output():
        return graphs.add_constant(layer, role, array)
    value.const_value, value.shape = ir.Tensor(array, name=value.name), ir.Shape(array.shape)
    return value


def _merge(layer: ir.Node, last: ir.Node, weight: ir.Value, bias: np.ndarray) -> None:
    """Make `last` the layer, with new parameters."""
    attributes = {name: attr for name, attr in layer.attributes.items() if name != "beta"}
    graphs.become(last, layer.op_type, [layer.inputs[0], weight, _rewritten(layer, 2, "bias", bias)], **attributes)
    graphs.erase(layer)
