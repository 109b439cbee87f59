"""Computes only the row that is read.

A classifier reads one token of its last layer, and most of that layer treats each token by itself. An attention mask
whose rows are all alike is read at its first row too, so it does not grow with the square of the length.
"""

import math
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import write
from qpipe_dialect.tensors import Shape, dtype_of, is_tensor, shape_of, tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import NAMES, before, literal, node_name, onnx_op, producer
from qpipe_passes.program import Program

Row = tuple[int, int]  # an axis, and a place along it
_MASK = 3


def _with_one(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _broadcast_axes(op: ir.OpView, axis: int) -> dict[int, int]:
    operands = op.operands[:1] if isinstance(op, onnx_ops.Expand) else op.operands
    shapes = {at: shape_of(value) for at, value in enumerate(operands) if is_tensor(value)}
    axes = {at: axis + len(shape) - len(shape_of(op.result)) for at, shape in shapes.items()}
    return {at: own for at, own in axes.items() if own >= 0 and shapes[at][own] != 1}


def _keeps_rows(op: onnx_ops.Reshape, axis: int) -> bool:
    old, new = shape_of(op.input), shape_of(op.result)
    if old[: axis + 1] != new[: axis + 1] or new.count(None) > 1 or 0 in new:
        return False
    tails = [math.prod(size or 0 for size in shape[axis + 1 :]) for shape in (old, new)]
    return tails[0] == tails[1] > 0


def _row_operands(op: ir.OpView, axis: int) -> dict[int, int] | None:
    """If a row of the results needs only that row of some operands: their positions, and their own axes."""
    shape = shape_of(op.results[0])
    if isinstance(op, onnx_ops.Elementwise) or (isinstance(op, onnx_ops.Expand) and None not in shape):
        return _broadcast_axes(op, axis)
    if axis >= len(shape) - 1:
        return None
    match op:
        case ops.Quantize() | ops.Dequantize() | ops.RoundBlocks() | ops.LayerNorm():
            return {0: axis}
        case ops.DynamicQuantize() if axis < len(shape_of(op.scale)):
            return {0: axis}
        case onnx_ops.Reshape() if _keeps_rows(op, axis):
            return {0: axis}
        case ops.MatMul() | ops.Elementwise():
            scales = (op.input_scale, op.input_zero_point) if isinstance(op, ops.MatMul) else ()
            own = [each for each in (op.input, op.residual, *scales) if each is not None and axis < len(shape_of(each))]
            return {at: axis for at, value in enumerate(op.operands) if value in own}
        case ops.Attention() if axis == 2 - op.tokens_first[3]:
            has_rows = op.mask is not None and shape_of(op.mask)[2] != 1
            return {0: 2 - op.tokens_first[0]} | ({_MASK: 2} if has_rows else {})
    return None


def _stored(program: Program, value: ir.Value) -> np.ndarray | None:
    return program.array(value) if isinstance(producer(value), onnx_ops.Constant | ops.Weight) else None


def _rows_are_alike(program: Program, value: ir.Value, axis: int) -> bool:
    if (array := _stored(program, value)) is not None:
        return bool(array.size and (array == array.take([0], axis)).all())
    op = producer(value)
    return isinstance(op, onnx_ops.Elementwise | onnx_ops.Expand) and all(
        _rows_are_alike(program, op.operands[at], own) for at, own in _broadcast_axes(op, axis).items()
    )


def _row_read(program: Program, op: ir.OpView) -> Row | None:
    """Of the first operand."""
    if isinstance(op, onnx_ops.Gather) and (place := program.scalar(op.indices)) is not None:
        shape = shape_of(op.input)
        return None if shape[op.axis] == 1 else (op.axis % len(shape), int(place))
    return None


def _has_row(value: ir.Value, row: Row) -> bool:
    """A free size may be 1 and broadcast, so only its ends are sure to be there."""
    size = shape_of(value)[row[0]]
    is_there = row[1] in (0, -1) if size is None else -size <= row[1] < size
    return is_there and not isinstance(producer(value), ops.CONSTEXPR)


def _take(program: Program, op: ir.OpView, value: ir.Value, row: Row) -> ir.Value:
    if (array := _stored(program, value)) is not None:
        return program.weight(f"{node_name(op)}.row", array.take([row[1]], row[0]))
    kind = tensor_type(_with_one(shape_of(value), row[0]), dtype_of(value))
    return onnx_op("Gather", [value, literal(np.array([row[1]]))], kind, axis=row[0])


@dataclass(frozen=True)
class NarrowRows(Pass):
    name = "narrow-rows"

    def __call__(self, program: Program) -> None:
        wanted: dict[tuple[ir.Operation, int], Row] = {}  # of each operand that is read at one row
        narrowed: dict[ir.Value, int] = {}
        for op in reversed(program.ops()):
            rows = {wanted.get((use.owner.operation, use.operand_number)) for each in op.results for use in each.uses}
            reads: dict[int, Row] = {}
            if len(rows) == 1 and (row := rows.pop()) and (axes := _row_operands(op, row[0])) is not None:
                reads = {at: (axis, row[1]) for at, axis in axes.items()}
                if all(_has_row(op.operands[at], each) for at, each in reads.items()):
                    narrowed |= dict.fromkeys(op.results, row[0])
                else:
                    reads = {}
            elif (row := _row_read(program, op)) and _has_row(op.operands[0], row):
                reads = {0: row}
            has_rows = isinstance(op, ops.Attention) and op.mask is not None and (shape_of(op.mask)[2] or 0) > 1
            if has_rows and _rows_are_alike(program, op.operands[_MASK], 2):
                reads[_MASK] = 2, 0
            wanted |= {(op.operation, at): each for at, each in reads.items()}
        taken: dict[tuple[ir.Value, Row], ir.Value] = {}
        for (operation, at), row in reversed(wanted.items()):
            op, value = onnx_ops.view(operation), operation.operands[at]
            with before(op):
                if isinstance(op, onnx_ops.Gather):
                    if value in narrowed:
                        op.operands[1] = literal(np.zeros_like(program.array(op.indices)))
                elif value not in narrowed:
                    if (value, row) not in taken:
                        taken[value, row] = _take(program, op, value, row)
                    op.operands[at] = taken[value, row]
        for value, axis in narrowed.items():
            value.set_type(tensor_type(shape := _with_one(shape_of(value), axis), dtype_of(value)))
            write(op := onnx_ops.view(value.owner), NAMES, None)
            if isinstance(op, onnx_ops.Reshape | onnx_ops.Expand):
                with before(op):
                    op.operands[1] = literal(np.array([-1 if size is None else size for size in shape]))
