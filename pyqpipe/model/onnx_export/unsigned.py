"""Codes as uint8, for the x86 processors that lack VNNI.

There, ONNX Runtime adds each pair of uint8 x int8 products in 16 bits, which saturate. It widens uint8 x uint8 first.
With 128 added to the codes and to the zero point, the values stay the very same.
"""

import numpy as np
import onnx_ir
from onnx_ir import DataType

from pyqpipe.model.onnx_export.builder import Builder

_SAFE = 64  # two products of 255 and this fit in 16 bits
_PLACES = {"DequantizeLinear": (0, 2), "MatMulInteger": (1, 3)}  # of the codes and their zero point


def _is_stored_int8(value: onnx_ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and value.dtype == DataType.INT8


def _is_unpacked(codes: onnx_ir.Value) -> bool:
    """Whether they are a pruned weight's, which a runtime gathers once, and then treats as stored."""
    gather = codes.producer()
    kept = gather.inputs[0] if gather is not None and gather.op_type == "Gather" else None
    concat = kept.producer() if kept else None
    return concat is not None and concat.op_type == "Concat" and _is_stored_int8(concat.inputs[0])


def _can_saturate(codes: onnx_ir.Value | None) -> bool:
    if codes is None or codes.dtype != DataType.INT8:
        return False
    if codes.const_value is None:
        return _is_unpacked(codes)
    array = codes.const_value.numpy()
    return bool(array.max(initial=0) > _SAFE or array.min(initial=0) < -_SAFE)


def saturating(graph: onnx_ir.Graph) -> list[onnx_ir.Node]:
    """The nodes that read int8 weights which a runtime may multiply with activations' codes."""
    nodes = list(graph.all_nodes())
    if not any(node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear", "MatMulInteger") for node in nodes):
        return []
    found = []
    for node in nodes:
        if node.op_type in _PLACES and len(node.inputs) > _PLACES[node.op_type][1]:
            codes, zero_point = (node.inputs[place] for place in _PLACES[node.op_type])
            if _is_stored_int8(zero_point) and _can_saturate(codes):
                found.append(node)
    return found


def signed_activations(graph: onnx_ir.Graph) -> list[onnx_ir.Node]:
    """Each QuantizeLinear to int8 whose codes are only dequantized, with its readers."""
    found = []
    for node in graph.all_nodes():
        if node.op_type != "QuantizeLinear" or node.outputs[0].is_graph_output() or "output_dtype" in node.attributes:
            continue
        group = [node, *node.outputs[0].consumers()]
        if all(each.op_type == "DequantizeLinear" for each in group[1:]) and all(
            len(each.inputs) > 2 and _is_stored_int8(each.inputs[2]) for each in group
        ):
            found += group
    return found


def _shifted(builder: Builder, value: onnx_ir.Value) -> onnx_ir.Value:
    if value.const_value is not None:
        return builder.tensor(f"{value.name}.unsigned", value.const_value.numpy().view(np.uint8) ^ np.uint8(128))
    wide = builder.apply("Cast", value, to=DataType.INT32)
    return builder.apply("Cast", builder.apply("Add", wide, builder.tensor("half", 128, np.int32)), to=DataType.UINT8)


def make_unsigned(builder: Builder, nodes: list[onnx_ir.Node]) -> None:
    """A QuantizeLinear must come before its readers."""
    moved: dict[onnx_ir.Value, onnx_ir.Value] = {}
    for node in nodes:
        if node.op_type == "QuantizeLinear":
            codes = node.outputs[0]
            moved[codes] = codes
            codes.type = onnx_ir.TensorType(DataType.UINT8)
        for place in _PLACES.get(node.op_type, (2,)):
            value = node.inputs[place]
            assert value is not None
            if value not in moved:
                moved[value] = _shifted(builder, value)
            node.replace_input_with(place, moved[value])
    if nodes:
        builder.main.sort()
