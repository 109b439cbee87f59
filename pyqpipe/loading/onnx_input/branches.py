"""Rewrites an If whose condition is constant, or whose branches give results of different ranks.

Every value needs one rank. So the nodes that read such a result move into both branches, until the ranks agree again.
Where they do not fit one branch, the other one is all that is left, and to need the first is an error at run time.
"""

import numpy as np
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs
from pyqpipe.loading.onnx_input.graphs import attribute, describe, operand
from pyqpipe.loading.onnx_input.writer import INT64, Writer
from qpipe_dialect.errors import Error

NAMES = ("then_branch", "else_branch")
_SUNK = "pyqpipe.sunk"  # how many nodes have moved into an If


def inline(node: ir.Node, name: str) -> list[ir.Node]:
    """Replace an If by one branch. Returns the nodes that stand in its place, of which the last give its results."""
    branch = attribute(node, name)
    if not isinstance(branch, ir.Graph) or len(branch.outputs) != len(node.outputs):
        raise Error(f"{describe(node)} has no {name} that fits it. Export the model again.")
    nodes, results = graphs.move_before(node, branch)
    for index, (old, result) in enumerate(zip(node.outputs, results, strict=True)):
        nodes.append(graphs.add_before(node, f"result_{index}", "Identity", [result]))
        nodes[-1].outputs[0].name = old.name
        old.replace_all_uses_with(nodes[-1].outputs[0], replace_graph_outputs=True)
    graphs.erase(node)
    return nodes


def require(node: ir.Node, name: str) -> list[ir.Node]:
    """The same, but the results are gathered by an index that is out of range if the other branch is called for."""
    branch, w = attribute(node, name), Writer(node)
    condition = w.op("Reshape", operand(node, 0), np.zeros(0, np.int64))
    index = w.cast(w.op("Not", condition) if name == "then_branch" else condition, INT64)
    # Sizes and flags stay in sight of the folding, unless there is nothing else to hold the check.
    floats = [value for value in branch.outputs if value.dtype is not None and value.dtype.is_floating_point()]
    for place, value in enumerate(list(branch.outputs)):
        if value in floats or not floats:
            stack = ir.node("Unsqueeze", [value, w.constant(np.array([0]))], name=f"{node.name}/checked")
            check = ir.node("Gather", [stack.outputs[0], index], name=f"{node.name}/the_model_fits_only_its_{name}")
            stack.outputs[0].name, check.outputs[0].name = f"{value.name}/stacked", f"{value.name}/checked"
            branch.extend([stack, check])
            branch.outputs[place] = check.outputs[0]
    return [*w.added, *inline(node, name)]


def has_sunk(node: ir.Node) -> bool:
    return _SUNK in node.meta


def _sides(value: ir.Value) -> list[ir.Value]:
    node, index = graphs.producer(value, "If"), value.index()
    return [] if node is None else [attribute(node, name).outputs[index] for name in NAMES]


def ranks_differ(value: ir.Value) -> bool:
    if value.shape is not None:
        return False
    if (copy := graphs.producer(value, "Identity")) is not None:
        return ranks_differ(operand(copy, 0))
    sides = _sides(value)
    return bool(sides) and (all(side.shape is not None for side in sides) or any(map(ranks_differ, sides)))


def _tells_rank(value: ir.Value) -> bool:
    """Whether a result is a shape whose length differs between the branches, or a number that is fixed in each."""
    if value.dtype is None or value.shape is None or len(value.shape) > 1:
        return False
    a, b = (operand(copy, 0) if (copy := graphs.producer(side, "Identity")) else side for side in _sides(value))
    fixed = a.const_value is not None and b.const_value is not None
    return fixed or (value.dtype.is_integer() and a.shape != b.shape)


def _reads(node: ir.Node) -> set[ir.Value | None]:
    inner = [each for body in graphs.subgraphs(node) for each in graphs.all_nodes(body)]
    results = [value for body in graphs.subgraphs(node) for graph in graphs.all_graphs(body) for value in graph.outputs]
    return {*results, *(value for each in (node, *inner) for value in each.inputs)}


def continuation(node: ir.Node) -> list[ir.Node]:
    """The nodes to move into an If next, in order: those that depend on it, up to the last that needs a rank."""
    unsettled = {value for value in node.outputs if ranks_differ(value) or (has_sunk(node) and _tells_rank(value))}
    if not unsettled:
        return []
    nodes = list(graphs.graph_of(node))
    tainted, dependents, needed = set(node.outputs), list[ir.Node](), 0
    for later in nodes[nodes.index(node) + 1 :]:
        if (reads := _reads(later)) & tainted:
            tainted.update(later.outputs)
            dependents.append(later)
            needed = len(dependents) if reads & unsettled else needed
    # Each round simplifies the branches again, so a long run moves in steps that double.
    return dependents[: max(needed, node.meta.get(_SUNK, 0) // 2)] if needed else []


def _copy(node: ir.Node, values: dict[ir.Value, ir.Value]) -> ir.Node:
    attributes = [
        ir.AttrGraph(attr.name, _copy_graph(attr.value, values)) if attr.type == ir.AttributeType.GRAPH else attr
        for attr in node.attributes.values()
    ]
    inputs = [value and values.get(value, value) for value in node.inputs]
    outputs = [_copy_value(value, values) for value in node.outputs]
    copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)
    copy.meta.update(node.meta)
    return copy


def _copy_value(value: ir.Value, values: dict[ir.Value, ir.Value]) -> ir.Value:
    values[value] = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=value.const_value)
    return values[value]


def _copy_graph(graph: ir.Graph, values: dict[ir.Value, ir.Value]) -> ir.Graph:
    inputs, stored = (
        [_copy_value(value, values) for value in each] for each in (graph.inputs, graph.initializers.values())
    )
    nodes = [_copy(node, values) for node in graph]
    outputs = [values.get(value, value) for value in graph.outputs]
    return ir.Graph(inputs, outputs, nodes=nodes, initializers=stored, name=graph.name)


def sink(node: ir.Node, moved: list[ir.Node]) -> list[ir.Node]:
    """Moves nodes into both branches. Returns those that the If had to pass, and then the new If."""
    graph, nodes = graphs.graph_of(node), list(graphs.graph_of(node))
    inside = {*moved, *(each for one in moved for body in graphs.subgraphs(one) for each in graphs.all_nodes(body))}
    passed = [each for each in nodes[nodes.index(node) + 1 : nodes.index(moved[-1])] if each not in inside]
    results = [value for each in (node, *moved) for value in each.outputs]
    results = [value for value in results if value.is_graph_output() or not inside.issuperset(value.consumers())]
    for name in NAMES:
        branch = attribute(node, name)
        values = dict(zip(node.outputs, branch.outputs, strict=True))
        branch.outputs.clear()
        branch.extend([_copy(each, values) for each in moved])
        for value in results:
            branch.append(end := ir.node("Identity", [values[value]], name=f"{node.name}/result"))
            end.outputs[0].name = f"{value.name}/{name}"
            branch.outputs.append(end.outputs[0])
    joined = ir.Node("", "If", node.inputs, list(node.attributes.values()), num_outputs=len(results), name=node.name)
    joined.meta[_SUNK] = node.meta.get(_SUNK, 0) + len(moved)
    graph.insert_after(moved[-1], joined)
    node.attributes.clear()
    for old, new in zip(results, joined.outputs, strict=True):
        new.name = old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    for each in reversed([node, *moved]):
        graphs.erase(each)
    return [*passed, joined]
