"""Replaces an op by the function body with which ONNX defines it."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs, opset, structure
from pyqpipe.loading.onnx_input.inference import standalone
from pyqpipe.loading.onnx_input.writer import Writer
from qpipe_dialect.errors import Error

PREVIEW = "ai.onnx.preview"


def has_preview_definition(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (PREVIEW, "FlexAttention")


def _definition(node: ir.Node, schema: Any) -> onnx.FunctionProto | None:
    if not schema.has_context_dependent_function:
        return schema.function_body if schema.has_function else None
    types = [onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type for value in node.inputs]
    proto, serialized = standalone(node).SerializeToString(), [each.SerializeToString() for each in types]
    try:
        body = onnx.FunctionProto.FromString(schema.get_context_dependent_function(proto, serialized))
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).strip().partition("\n")[0].rpartition("Error] ")[2].rstrip(". ")[:200]
        raise Error(f"{graphs.describe(node)} is not valid: {reason}. Export the model again.") from error
    return body if body.node else None


def _bind(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto], absent: set[str]) -> None:
    """Put the call's attributes in place of the references to them, and leave out the inputs that it omits."""
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attr in list(node.attribute):
            if attr.ref_attr_name in given:
                name = attr.name
                attr.CopyFrom(given[attr.ref_attr_name])
                attr.name = name
            elif attr.ref_attr_name:
                node.attribute.remove(attr)
            elif attr.HasField("g"):
                _bind(attr.g.node, given, absent)


def _as_graph(node: ir.Node, body: onnx.FunctionProto, schema: Any) -> ir.Graph:
    given = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    given |= {attr.name: attr for attr in standalone(node).attribute}
    absent = {name for index, name in enumerate(body.input) if graphs.optional_input(node, index) is None}
    inputs = [onnx.ValueInfoProto(name=name) for name in body.input]
    proto = onnx.GraphProto(node=body.node, input=inputs)
    _bind(proto.node, given, absent)
    return ir.serde.deserialize_graph(proto)


def spell_out(node: ir.Node, version: int) -> list[ir.Node]:
    """Returns the nodes that now stand for `node`, or none if ONNX does not define it in other ops."""
    schema = onnx.defs.get_schema(node.op_type, version, node.domain)
    if (body := _definition(node, schema)) is None:
        return []
    graph = _as_graph(node, body, schema)
    results = {value.name: value for value in graphs.own_values(graph)}
    for inner in graphs.all_nodes(graph):
        inner.name = f"{node.name}/{inner.outputs[0].name}"
        for value in inner.outputs:
            value.name = value.name and f"{node.name}/{value.name}"
    for argument, given in zip(graph.inputs, node.inputs, strict=False):
        if given is not None:
            argument.replace_all_uses_with(given)
    graph.outputs.extend(results[name] for name in body.output if name in results)
    present = [name for name in body.output if name in results]
    structure.lift_constants(graph)
    opset.upgrade_nodes(graph, next((each.version for each in body.opset_import if not each.domain), version))
    w = Writer(node)
    w.added, values = graphs.move_before(node, graph)
    w.replace(*map(dict(zip(present, values, strict=True)).get, body.output))
    return w.added
