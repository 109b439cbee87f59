"""The weights of a program, and the nodes that read them."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_dialect.weight_ops import AffineDequantize, Cast, LutToDense, SparseToDense, Weight
from qpipe_passes import onnx_ops
from qpipe_passes.graph import FORMER, name_of, node_name, users
from qpipe_passes.onnx_ops import view
from qpipe_passes.op_table import Axes, weight_axes
from qpipe_passes.plan.options import Node
from qpipe_passes.program import Program

FloatWeight = Weight | AffineDequantize | LutToDense | SparseToDense | Cast


@dataclass(frozen=True)
class Use:
    """A node that reads a tensor as its weight."""

    node: Node
    axes: Axes  # as the tensor is stored
    op: onnx_ops.Contraction | onnx_ops.Gather
    index: int  # of the operand
    order: tuple[int, ...]  # the stored axis behind each axis that the node sees

    @property
    def is_lookup(self) -> bool:
        return isinstance(self.op, onnx_ops.Gather)


def _uses(value: ir.Value, stored: ir.Value, order: tuple[int, ...]) -> Iterator[Use]:
    for use in value.uses:
        op, index = view(use.owner), use.operand_number
        if isinstance(op, onnx_ops.Transpose):
            yield from _uses(op.result, stored, tuple(order[axis] for axis in op.order))
        elif isinstance(op, onnx_ops.Contraction | onnx_ops.Gather) and (axes := weight_axes(op, index)):
            node = Node(node_name(op), op.op_type, name_of(stored), static_shape(stored), tuple(read(op, FORMER, ())))
            yield Use(node, Axes(order[axes.output], order[axes.input]), op, index, order)


def weight_uses(value: ir.Value) -> list[Use]:
    return sorted(_uses(value, value, tuple(range(len(static_shape(value))))), key=lambda use: use.node.name)


def readers(value: ir.Value) -> list[ir.OpView]:
    """The ops that compute with a weight, also through a Transpose."""
    found = (readers(op.result) if isinstance(op, onnx_ops.Transpose) else [op] for op in users(value))
    return [op for group in found for op in group if not isinstance(op, ops.CONSTEXPR)]


def float_weights(program: Program) -> list[FloatWeight]:
    """The op that gives each float weight: a stored tensor, or the last of the ops that decode one."""
    constants = (op for op in program.all_ops() if isinstance(op, FloatWeight))
    return [op for op in constants if dtype_of(op.output).kind == "f" and readers(op.output)]


def stored_parts(op: ir.OpView | None) -> list[Weight]:
    """The stored tensors that a weight is decoded from."""
    if not isinstance(op, ops.CONSTEXPR):
        return [op] if isinstance(op, Weight) else []
    return list(dict.fromkeys(part for operand in op.operands for part in stored_parts(operand.owner)))
