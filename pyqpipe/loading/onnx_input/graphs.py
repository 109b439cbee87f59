"""Small queries and edits on a graph, which the rewrites share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

SMALL = 1024
"""A constant of at most this many elements costs nothing to copy."""

_INDEX_TYPES = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [
        attr.as_graph()
        for attr in node.attributes.values()
        if attr.type == ir.AttributeType.GRAPH and attr.value is not None
    ]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`graph` and those nested in it, outer ones first."""
    yield graph
    for node in graph:
        for body in subgraphs(node):
            yield from all_graphs(body)


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for scope in all_graphs(graph) for node in scope]


def own_values(graph: ir.Graph) -> list[ir.Value]:
    """The values that `graph` itself defines, without omitted outputs."""
    results = [value for node in graph for value in node.outputs if value.name]
    return [*graph.inputs, *graph.initializers.values(), *results]


def describe(node: ir.Node) -> str:
    return f"node {node.name!r} ({node.op_type})" if node.name else f"a {node.op_type} node"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the op's schema requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def dims(value: ir.Value) -> tuple[int | ir.SymbolicDim, ...]:
    """The dimensions of a value whose rank is known."""
    assert value.shape is not None
    return value.shape.dims


def constant(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    return float(value.const_value.numpy().item())


def is_weight(value: ir.Value) -> bool:
    """Whether `value` is a large constant other than a mask or indices."""
    tensor = value.const_value
    return tensor is not None and tensor.size > SMALL and tensor.dtype not in _INDEX_TYPES


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op_type else None


def only_consumer(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if nothing else does and it is in the same graph."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    node = next(iter(uses)).node
    return node if node.graph is value.graph else None


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    return operand(node, 1 if node.inputs[0] is value else 0)


def graph_of(node: ir.Node) -> ir.Graph:
    assert node.graph is not None
    return node.graph


def register(graph: ir.Graph, value: ir.Value) -> None:
    """Make `value` an initializer of `graph`, under a name that no other one has."""
    stem, number = value.name, len(graph.initializers)
    while value.name in graph.initializers:
        value.name, number = f"{stem}_{number}", number + 1
    graph.register_initializer(value)


def add_constant(node: ir.Node, role: str, array: np.ndarray) -> ir.Value:
    """A new initializer, named for the `node` that will read it."""
    return _add_initializer(graph_of(node), f"{node.name}/{role}", ir.Tensor(array))


def add_ints(node: ir.Node, role: str, numbers: int | Sequence[int]) -> ir.Value:
    return add_constant(node, role, np.array(numbers, np.int64))


def _add_initializer(graph: ir.Graph, name: str | None, tensor: ir.TensorProtocol) -> ir.Value:
    tensor.name = name
    value = ir.Value(
        name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
    )
    register(graph, value)
    return value


def add_before(
    anchor: ir.Node, role: str, op_type: str, inputs: Sequence[ir.Value | None], count: int = 1, **attributes: Any
) -> ir.Node:
    """A new node with `count` outputs, placed before `anchor` and named for it."""
    node = ir.node(op_type, inputs, attributes, num_outputs=count, name=f"{anchor.name}/{role}")
    for index, value in enumerate(node.outputs):
        value.name = f"{node.name}_output_{index}"
    graph_of(anchor).insert_before(anchor, node)
    return node


def move_before(anchor: ir.Node, body: ir.Graph) -> tuple[list[ir.Node], list[ir.Value]]:
    """Empty `body` into the graph of `anchor`. Returns its nodes and its outputs."""
    graph, nodes, results = graph_of(anchor), list(body), list(body.outputs)
    body.outputs.clear()
    for key in list(body.initializers):
        register(graph, body.initializers.pop(key))
    body.remove(nodes)
    graph.insert_before(anchor, nodes)
    return nodes, results


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def set_attributes(node: ir.Node, attributes: Mapping[str, Any]) -> None:
    for attr in ir.convenience.convert_attributes(attributes):
        node.attributes[attr.name] = attr


def become(node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], /, **attributes: Any) -> None:
    """Turn `node` into another op, so that its name, place and outputs stay."""
    node.op_type = op_type
    set_inputs(node, inputs)
    node.attributes.clear()
    set_attributes(node, attributes)


def erase(node: ir.Node) -> None:
    """Remove a node that nothing reads, and the weights that only it read."""
    for inner in [node, *(inner for body in subgraphs(node) for inner in all_nodes(body))]:
        weights = [value for value in inner.inputs if value is not None and is_weight(value)]
        set_inputs(inner, [])
        for weight in weights:
            release(weight)
    graph_of(node).remove(node)


def release(value: ir.Value) -> None:
    """Free an initializer as soon as it is unused: old and new weights together would double the memory."""
    if value.is_initializer() and not is_used(value):
        assert value.graph is not None and value.name is not None
        del value.graph.initializers[value.name]
        value.const_value = None


def replace_with_constants(node: ir.Node, tensors: Sequence[ir.TensorProtocol]) -> None:
    """Replace `node` by initializers that take the names of its outputs."""
    for value, tensor in zip(node.outputs, tensors, strict=True):
        if value.name:
            value.replace_all_uses_with(
                _add_initializer(graph_of(node), value.name, tensor), replace_graph_outputs=True
            )
    erase(node)
