"""The weights of a program, and the nodes that read them."""

from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import dtype_of
from qpipe_passes.graph import kind, name_of, node_name, order_of, users
from qpipe_passes.op_table import Axes, weight_axes
from qpipe_passes.plan.options import Node
from qpipe_passes.program import Program


@dataclass(frozen=True)
class Use:
    """A node that reads a tensor as its weight."""

    node: Node
    axes: Axes


def weight_uses(value: ir.Value, name: str | None = None) -> list[Use]:
    name, found = name or name_of(value), []
    for use in value.uses:
        op = use.owner
        if kind(op) == "Transpose":
            order = order_of(op)
            inner = weight_uses(op.result, name)
            found += [Use(each.node, Axes(order[each.axes.output], order[each.axes.input])) for each in inner]
        elif axes := weight_axes(op, use.operand_number):
            found.append(Use(Node(node_name(op), kind(op), name), axes))
    return sorted(found, key=lambda use: use.node.name)


def readers(value: ir.Value) -> list[Any]:
    """The ops that compute with a weight, also through a Transpose."""
    found = (readers(op.result) if kind(op) == "Transpose" else [op] for op in users(value))
    return [op for group in found for op in group if not isinstance(op, ops.CONSTEXPR)]


def float_weights(program: Program) -> list[Any]:
    """The op that gives each float weight: a stored tensor, or the last of the ops that decode one."""
    constants = (op for op in program.all_ops() if isinstance(op, (ops.Weight, *ops.CONSTEXPR)))
    return [op for op in constants if dtype_of(op.output).kind == "f" and readers(op.output)]


def stored_parts(op: Any) -> list[Any]:
    """The stored tensors that a weight is decoded from."""
    if not isinstance(op, ops.CONSTEXPR):
        return [op] if isinstance(op, ops.Weight) else []
    return list(dict.fromkeys(part for operand in op.operands for part in stored_parts(operand.owner)))
