"""Sinks transposes towards the outputs, until they meet their inverse and vanish.

An op that does not care about the order of its axes is rebuilt on the untransposed values, and the transpose moves to
its result. So a network of convolutions stays channels-last from its first layer to its last.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of, tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import (
    before,
    inverse,
    is_constant,
    literal,
    node_name,
    onnx_op,
    operand,
    producer,
    rebuild,
    replace,
    transpose,
)
from qpipe_passes.program import Program

Order = tuple[int, ...]
_ANY_ORDER = onnx_ops.Elementwise | onnx_ops.Concat | ops.Quantize | ops.Dequantize
_ALONG_AXES = onnx_ops.Resize | onnx_ops.Pad | onnx_ops.Slice


def _pending(value: ir.Value) -> onnx_ops.Transpose | None:
    """The transpose that makes `value`, if it is one of a computed tensor."""
    op = producer(value)
    return op if isinstance(op, onnx_ops.Transpose) and op.order and not is_constant(value) else None


def _type_before(value: ir.Value, order: Order) -> ir.Type:
    return tensor_type([shape_of(value)[axis] for axis in inverse(order)], dtype_of(value))


def _wanted_orders(program: Program) -> set[tuple[ir.Value, Order]]:
    """The values that lead to the inverse of a transpose by that order, through ops that it can sink past."""
    wanted: dict[ir.Value, set[Order]] = defaultdict(set)
    for op in reversed(program.all_ops()):
        if isinstance(op, onnx_ops.Transpose):
            wanted[op.input].add(inverse(op.order))
        elif isinstance(op, _ANY_ORDER | _ALONG_AXES | onnx_ops.Split):
            for value in op.operands:
                wanted[value].update(*(wanted[result] for result in op.results))
    return {(value, order) for value, orders in wanted.items() for order in orders}


class _Sinker:
    def __init__(self, program: Program, wanted: set[tuple[ir.Value, Order]]) -> None:
        self.program, self.wanted = program, wanted
        self.made: dict[tuple[ir.Value, Order], ir.Value] = {}
        self.constants: dict[tuple[ir.Value, Order], ir.Value] = {}

    def transposed(self, value: ir.Value, order: Order) -> ir.Value:
        if earlier := _pending(value):
            value, order = earlier.input, tuple(earlier.order[axis] for axis in order)
        if (value, order) not in self.made:
            self.made[value, order] = transpose(value, order)
        return self.made[value, order]

    def saves_a_copy(self, op: ir.OpView, order: Order) -> bool:
        """Whether to transpose one operand, and so neither the others nor the result."""
        tensors = [value for value in op.operands if is_tensor(value) and not is_constant(value)]
        others = [value for value in tensors if not (earlier := _pending(value)) or earlier.order != order]
        return (op.result, order) in self.wanted and len(others) == 1 and len(tensors) == len(op.operands)

    def operand_before(self, op: ir.OpView, value: ir.Value, order: Order) -> ir.Value | None:
        """`value` in the order from before the transpose, unless that takes a copy that saves none."""
        if not is_tensor(value) or not shape_of(value):
            return value
        if (earlier := _pending(value)) and earlier.order == order:
            return earlier.input
        if isinstance(producer(value), onnx_ops.Constant | ops.Weight):
            if (value, order) not in self.constants:
                array = self.program.array(value)
                array = array.reshape((1,) * (len(order) - array.ndim) + array.shape).transpose(inverse(order))
                self.constants[value, order] = self.program.weight(f"{node_name(op)}.operand", array)
            return self.constants[value, order]
        is_small = sum(size != 1 for size in shape_of(value)[1:]) <= 1
        if len(shape_of(value)) == len(order) and (is_small or self.saves_a_copy(op, order)):
            return self.transposed(value, inverse(order))
        return None

    def elementwise(self, op: ir.OpView, order: Order) -> ir.Value | None:
        if len(shape_of(op.result)) != len(order):
            return None
        operands = [moved for value in op.operands if (moved := self.operand_before(op, value, order)) is not None]
        if len(operands) < len(op.operands):
            return None
        copy = rebuild(op, operands, [_type_before(op.result, order)])
        if isinstance(copy, onnx_ops.Concat):
            copy.axis = order[copy.axis]
        return transpose(copy.result, order)

    def mean(
        self, op: onnx_ops.ReduceMean | onnx_ops.GlobalAveragePool, earlier: onnx_ops.Transpose
    ) -> ir.Value | None:
        order = earlier.order
        axes = self.program.constant(op.axes) if isinstance(op, onnx_ops.ReduceMean) else np.arange(2, len(order))
        if axes is None or not axes.size:
            return None
        operands = [earlier.input, literal(np.sort(np.array(order)[axes]))]
        if isinstance(op, onnx_ops.GlobalAveragePool) or op.keepdims:
            return transpose(onnx_op("ReduceMean", operands, _type_before(op.result, order), keepdims=1), order)
        kept = list(np.delete(order, axes))
        return onnx_op("ReduceMean", operands, op.result.type, keepdims=0) if kept == sorted(kept) else None

    def merged(self, op: onnx_ops.Reshape, earlier: onnx_ops.Transpose) -> ir.Value | None:
        """A channels-last image that is flattened into tokens needs no copy."""
        old, new = shape_of(op.input), shape_of(op.result)
        is_image = earlier.order == (0, len(old) - 1, *range(1, len(old) - 1))
        if not is_image or len(new) != 3 or new[:2] != old[:2] or not new[1] or 0 in new:
            return None
        if new[0] is None and new[2] != math.prod(size or 0 for size in old[2:]):  # the batch may be another
            return None
        shape = new[0], new[2], new[1]
        sizes = literal(np.array([-1 if size is None else size for size in shape]))
        return transpose(onnx_op("Reshape", [earlier.input, sizes], tensor_type(shape, dtype_of(op.result))), (0, 2, 1))

    def along_axes(self, op: ir.OpView, earlier: onnx_ops.Transpose) -> ir.Value | None:
        """For an op that is told which axes its lists are for."""
        order, operands = earlier.order, [earlier.input, *list(op.operands)[1:]]
        if isinstance(op, onnx_ops.Resize):
            moved = rebuild(op, operands, [_type_before(op.result, order)])
            moved.axes = tuple(order[axis] for axis in op.axes or range(len(order)))
            return transpose(moved.result, order)
        count = len(order) if isinstance(op, onnx_ops.Pad) else shape_of(op.operands[1])[0]
        axes = np.arange(count or 0) if (given := operand(op, 3)) is None else self.program.constant(given)
        if axes is None or not axes.size or not -len(order) <= axes.min() <= axes.max() < len(order):
            return None
        if len(operands) == 2:  # a Pad's value
            operands.append(literal(np.zeros((), dtype_of(op.result))))
        operands[3:4] = [literal(np.array(order)[axes])]
        return transpose(rebuild(op, operands, [_type_before(op.result, order)]).result, order)

    def run_time_scales(self, op: ops.DynamicQuantize | ops.DynamicDequantize) -> None:
        """The parameters belong to the first axes, so a transpose that leaves those alone can pass."""
        earlier, leading = _pending(op.operands[0]), len(shape_of(op.scale))
        if earlier and (order := earlier.order)[:leading] == tuple(range(leading)):
            operands = [earlier.input, *list(op.operands)[1:]]
            types = [_type_before(op.results[0], order), *(result.type for result in list(op.results)[1:])]
            first, *others = rebuild(op, operands, types).results
            for old, new in zip(op.results, [transpose(first, order), *others], strict=True):
                replace(old, new)

    def split(self, op: onnx_ops.Split) -> None:
        if earlier := _pending(op.input):
            order, operands = earlier.order, [earlier.input, *list(op.operands)[1:]]
            moved = rebuild(op, operands, [_type_before(result, order) for result in op.results])
            moved.axis = order[op.axis]
            for old, new in zip(op.results, moved.results, strict=True):
                replace(old, transpose(new, order))

    def sink(self, op: ir.OpView) -> ir.Value | None:
        if isinstance(op, onnx_ops.Transpose) and not is_constant(op.result):
            if _pending(op.input) or op.order == tuple(sorted(op.order)):
                return self.transposed(op.input, op.order)
            return self.made.setdefault((op.input, op.order), op.result)
        if (earlier := next(filter(None, map(_pending, op.operands)), None)) is None:
            return None
        if isinstance(op, _ANY_ORDER) or (isinstance(op, ops.Elementwise) and not op.vectors):
            return self.elementwise(op, earlier.order)
        if isinstance(op, onnx_ops.ReduceMean | onnx_ops.GlobalAveragePool):
            return self.mean(op, earlier)
        if isinstance(op, _ALONG_AXES) and earlier.result == op.input:
            return self.along_axes(op, earlier)
        if isinstance(op, onnx_ops.Reshape) and earlier.result == op.input:
            return self.merged(op, earlier)
        return None


@dataclass(frozen=True)
class CancelTransposes(Pass):
    name = "cancel-transposes"

    def __call__(self, program: Program) -> None:
        wanted = _wanted_orders(program)
        sinkers: dict[ir.Block, _Sinker] = defaultdict(lambda: _Sinker(program, wanted))  # no branch sees another's ops
        for op in program.all_ops():
            sinker = sinkers[op.operation.block]
            with before(op):
                if isinstance(op, ops.DynamicQuantize | ops.DynamicDequantize):
                    sinker.run_time_scales(op)
                elif isinstance(op, onnx_ops.Split):
                    sinker.split(op)
                elif (value := sinker.sink(op)) is not None and value != op.result:
                    replace(op.result, value)
