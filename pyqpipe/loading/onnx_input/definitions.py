"""Replaces the ops that are newer than IREE, such as Attention, by the older ones with which ONNX defines them."""

import functools
from typing import Any

import onnx
import onnx_ir as ir

from pyqpipe.loading.onnx_input import structure
from pyqpipe.loading.onnx_input.inference import standalone
from pyqpipe.loading.onnx_input.writer import Writer

_NEWEST_IN_IREE = 22


@functools.cache
def _is_new(op_type: str) -> bool:
    return onnx.defs.has(op_type) and not onnx.defs.has(op_type, _NEWEST_IN_IREE)


def _definition(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    if not schema.has_context_dependent_function:
        return schema.function_body if schema.has_function else None
    types = [onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type for value in node.inputs]
    proto, serialized = standalone(node).SerializeToString(), [each.SerializeToString() for each in types]
    body = onnx.FunctionProto.FromString(schema.get_context_dependent_function(proto, serialized))
    return body if body.node else None


def spell_out(node: ir.Node, opset: int) -> list[ir.Node]:
    """Takes a node whose outputs are inferred. Returns the nodes that now stand for it, if there are any."""
    body = _definition(node, opset) if _is_new(node.op_type) else None
    if body is None or any(attr.HasField("g") for inner in body.node for attr in inner.attribute):
        return []
    declared = onnx.defs.get_schema(node.op_type, opset).attributes
    given = {name: each.default_value for name, each in declared.items() if each.default_value.type}
    given |= {attr.name: attr for attr in standalone(node).attribute}
    w, values = Writer(node), dict(zip(body.input, node.inputs, strict=False))
    for inner in body.node:
        found = {attr.name: given.get(attr.ref_attr_name) if attr.ref_attr_name else attr for attr in inner.attribute}
        attributes = {name: ir.serde.deserialize_attribute(attr) for name, attr in found.items() if attr is not None}
        attributes = {name: ir.Attr(name, attr.type, attr.value) for name, attr in attributes.items()}
        if inner.op_type == "Constant":
            values[inner.output[0]] = w.constant(structure.tensor_of(*attributes.values()).numpy())
        else:
            results = w.several(len(inner.output), inner.op_type, *map(values.get, inner.input), **attributes)
            values.update((name, value) for name, value in zip(inner.output, results, strict=True) if name)
    w.replace(*map(values.get, body.output))
    return w.added
