"""The nodes that a recipe can speak of."""

from typing import Any

from qpipe_dialect.tensors import static_shape
from qpipe_passes.graph import is_constant, kind, name_of, node_name, producer
from qpipe_passes.op_table import CONTRACTIONS, weight_axes
from qpipe_passes.plan.options import Node
from qpipe_passes.program import Program


def node_of(op: Any) -> Node:
    weights = [value for index, value in enumerate(op.operands) if weight_axes(op, index) and is_constant(value)]
    weight = weights[-1] if weights else None
    while weight is not None and kind(producer(weight)) == "Transpose":
        weight = producer(weight).operands[0]
    if weight is None:
        return Node(node_name(op), kind(op))
    return Node(node_name(op), kind(op), name_of(weight), static_shape(weight))


def plannable_nodes(program: Program) -> list[Node]:
    nodes = (node_of(op) for op in program.all_ops() if kind(op) in (*CONTRACTIONS, "Gather"))
    return [node for node in nodes if node.weight or node.op_type in CONTRACTIONS]


def computing_ops(program: Program) -> list[Any]:
    """All of the model's own nodes, for which a recipe can choose the type to compute in."""
    return [op for op in program.all_ops() if op.operation.name == "torch.operator" and kind(op) != "Constant"]
