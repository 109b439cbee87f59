"""The nodes that a recipe can speak of."""

from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import static_shape
from qpipe_passes import onnx_ops
from qpipe_passes.graph import FORMER, is_constant, name_of, node_name, producer
from qpipe_passes.op_table import weight_axes
from qpipe_passes.plan.options import Node
from qpipe_passes.program import Program


def node_of(op: onnx_ops.OnnxOp) -> Node:
    weights = [value for index, value in enumerate(op.operands) if weight_axes(op, index) and is_constant(value)]
    weight = weights[-1] if weights else None
    while weight is not None and isinstance(turn := producer(weight), onnx_ops.Transpose):
        weight = turn.input
    former = tuple(read(op, FORMER, ()))
    if weight is None:
        return Node(node_name(op), op.op_type, former=former)
    return Node(node_name(op), op.op_type, name_of(weight), static_shape(weight), former)


def plannable_nodes(program: Program) -> list[Node]:
    nodes = ((op, node_of(op)) for op in program.all_ops() if isinstance(op, onnx_ops.Contraction | onnx_ops.Gather))
    return [node for op, node in nodes if node.weight or isinstance(op, onnx_ops.Contraction)]


def computing_ops(program: Program) -> list[onnx_ops.OnnxOp]:
    """All of the model's own nodes, for which a recipe can choose the type to compute in."""
    return [op for op in program.all_ops() if isinstance(op, onnx_ops.OnnxOp) and not isinstance(op, onnx_ops.Constant)]
