"""Checks at run time that dynamic sizes agree where an ONNX op needs them to.

IREE takes that on trust, and reads past the end of the shorter tensor: a text that is longer than a model's table of
positions would give an answer. It does not broadcast a dynamic size of 1 either, so that is refused too.
"""

from collections.abc import Iterator
from typing import Any

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import heads_first, shape_of
from qpipe_passes.graph import kind, node_name, onnx_attribute
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.contraction import check_sizes
from qpipe_passes.lower.expr import Expr, index
from qpipe_passes.lower.tensor import Tensor

_BROADCASTING = {
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod"),
    *("Mul", "Or", "Pow", "PRelu", "Sub", "Sum", "Where", "Xor"),
}

Place = tuple[ir.Value, int]  # a tensor and one of its axes


def _broadcast(values: list[ir.Value], skipped: int = 0) -> Iterator[list[Place]]:
    for axis in range(-max(len(shape_of(value)) for value in values), -skipped):
        yield [(value, axis) for value in values if len(shape_of(value)) >= -axis and shape_of(value)[axis] != 1]


def _tied_sizes(op: Any) -> Iterator[list[Place]]:
    values = list(op.operands)
    if kind(op) in _BROADCASTING:
        yield from _broadcast(values)
    elif kind(op) == "MatMul":
        yield from _broadcast(values, 2)
        yield [(values[0], -1), (values[1], -min(2, len(shape_of(values[1]))))]
    elif kind(op) == "Concat":
        rank = len(shape_of(op.result))
        for axis in set(range(rank)) - {onnx_attribute(op, "axis") % rank}:
            yield [(value, axis) for value in values]


def _check_mask(op: Any) -> None:
    """The kernels clamp their reads of it, so this can wait for the block's end, where it holds no launch up."""
    query, key = map(heads_first, (Tensor.of(op.query).shape, Tensor.of(op.key).shape), read(op, "tokens_first"))
    for size, wanted in zip(Tensor.of(op.mask).shape, (*query[:3], key[2]), strict=True):
        if isinstance(size, Expr) or (size != 1 and isinstance(wanted, Expr)):
            fits = index(size).equals(wanted) | index(size).equals(1)
            with ir.InsertionPoint.at_block_terminator(op.operation.block):
                iree_ops.check(fits, f"the mask of {node_name(op)} differs in size from its scores")


def check_operands(op: Any) -> None:
    if isinstance(op, ops.Attention) and op.mask is not None:
        _check_mask(op)
    for places in _tied_sizes(op):
        if len(places) > 1 and any(shape_of(value)[axis] is None for value, axis in places):
            first, *others = (Tensor.of(value).shape[axis] for value, axis in places)
            for size in others:
                check_sizes(op, (size,), (first,))
