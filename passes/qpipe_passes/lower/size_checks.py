"""Checks at run time that dynamic sizes agree where an ONNX op needs them to.

IREE takes that on trust, and reads past the end of the shorter tensor: a text that is longer than a model's table of
positions would give an answer. It does not broadcast a dynamic size of 1 either, so that is refused too.
"""

from collections.abc import Iterator
from typing import Any

from torch_mlir import ir

from qpipe_dialect.tensors import shape_of
from qpipe_passes.graph import kind, onnx_attribute
from qpipe_passes.lower.contraction import check_sizes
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


def check_operands(op: Any) -> None:
    for places in _tied_sizes(op):
        if len(places) > 1 and any(shape_of(value)[axis] is None for value, axis in places):
            first, *others = (Tensor.of(value).shape[axis] for value, axis in places)
            for size in others:
                check_sizes(op, (size,), (first,))
