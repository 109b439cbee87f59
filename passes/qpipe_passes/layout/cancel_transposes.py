"""Sinks transposes towards the outputs, until they meet their inverse and vanish.

An op that does not care about the order of its axes is rebuilt on the untransposed values, and the transpose moves to
its result. So a network of convolutions stays channels-last from its first layer to its last.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute
from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of, tensor_type
from qpipe_passes.base import Pass
from qpipe_passes.graph import (
    ONNX_ATTRIBUTE,
    before,
    inverse,
    is_constant,
    kind,
    literal,
    node_name,
    onnx_attribute,
    onnx_op,
    operand,
    order_of,
    producer,
    rebuild,
    replace,
    transpose,
)
from qpipe_passes.op_table import ELEMENTWISE
from qpipe_passes.program import Program

Order = tuple[int, ...]


def _pending(value: ir.Value) -> Order | None:
    """The order of the transpose that makes `value`, if it is one of a computed tensor."""
    return order_of(producer(value)) if kind(producer(value)) == "Transpose" and not is_constant(value) else None


def _type_before(value: ir.Value, order: Order) -> ir.Type:
    return tensor_type([shape_of(value)[axis] for axis in inverse(order)], dtype_of(value))


class _Sinker:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.made: dict[tuple[ir.Value, Order], ir.Value] = {}
        self.constants: dict[tuple[ir.Value, Order], ir.Value] = {}

    def transposed(self, value: ir.Value, order: Order) -> ir.Value:
        if earlier := _pending(value):
            value, order = producer(value).operands[0], tuple(earlier[axis] for axis in order)
        if (value, order) not in self.made:
            self.made[value, order] = transpose(value, order)
        return self.made[value, order]

    def operand_before(self, op: Any, value: ir.Value, order: Order) -> ir.Value | None:
        """`value` in the order from before the transpose, if that takes no new copy of a large tensor."""
        if not is_tensor(value) or not shape_of(value):
            return value
        if _pending(value) == order:
            return producer(value).operands[0]
        if kind(producer(value)) in ("Constant", "qpipe.weight"):
            if (value, order) not in self.constants:
                array = self.program.array(value)
                array = array.reshape((1,) * (len(order) - array.ndim) + array.shape).transpose(inverse(order))
                self.constants[value, order] = self.program.weight(f"{node_name(op)}.operand", array)
            return self.constants[value, order]
        if len(shape_of(value)) == len(order) and sum(size != 1 for size in shape_of(value)[1:]) <= 1:
            return self.transposed(value, inverse(order))
        return None

    def elementwise(self, op: Any, order: Order) -> ir.Value | None:
        if len(shape_of(op.result)) != len(order):
            return None
        operands = [moved for value in op.operands if (moved := self.operand_before(op, value, order)) is not None]
        if len(operands) < len(op.operands):
            return None
        copy = rebuild(op, operands, [_type_before(op.result, order)])
        if kind(op) == "Concat":
            copy.attributes[f"{ONNX_ATTRIBUTE}axis"] = to_attribute(order[onnx_attribute(op, "axis")], signed=True)
        return transpose(copy.result, order)

    def mean(self, op: Any, order: Order) -> ir.Value | None:
        axes = np.arange(2, len(order)) if kind(op) == "GlobalAveragePool" else self.program.constant(operand(op, 1))
        if axes is None or not axes.size:
            return None
        operands = [producer(op.operands[0]).operands[0], literal(np.sort(np.array(order)[axes]))]
        if onnx_attribute(op, "keepdims", 1):
            return transpose(onnx_op("ReduceMean", operands, _type_before(op.result, order), keepdims=1), order)
        kept = list(np.delete(order, axes))
        return onnx_op("ReduceMean", operands, op.result.type, keepdims=0) if kept == sorted(kept) else None

    def run_time_scales(self, op: Any) -> None:
        """The parameters belong to the first axes, so a transpose that leaves those alone can pass."""
        order, leading = _pending(op.operands[0]), len(shape_of(op.scale))
        if order and order[:leading] == tuple(range(leading)):
            operands = [producer(op.operands[0]).operands[0], *list(op.operands)[1:]]
            types = [_type_before(op.results[0], order), *(result.type for result in list(op.results)[1:])]
            first, *others = rebuild(op, operands, types).results
            for old, new in zip(op.results, [transpose(first, order), *others], strict=True):
                replace(old, new)

    def split(self, op: Any) -> None:
        if order := _pending(op.operands[0]):
            operands = [producer(op.operands[0]).operands[0], *list(op.operands)[1:]]
            moved = rebuild(op, operands, [_type_before(result, order) for result in op.results])
            moved.attributes[f"{ONNX_ATTRIBUTE}axis"] = to_attribute(order[onnx_attribute(op, "axis", 0)], signed=True)
            for old, new in zip(op.results, moved.results, strict=True):
                replace(old, transpose(new, order))

    def sink(self, op: Any) -> ir.Value | None:
        if kind(op) == "Transpose" and not is_constant(op.result):
            if _pending(op.operands[0]) or order_of(op) == tuple(sorted(order_of(op))):
                return self.transposed(op.operands[0], order_of(op))
            return self.made.setdefault((op.operands[0], order_of(op)), op.result)
        order = next(filter(None, map(_pending, op.operands)), None)
        if order and (
            kind(op) in ELEMENTWISE or kind(op) == "Concat" or (isinstance(op, ops.Elementwise) and not op.vectors)
        ):
            return self.elementwise(op, order)
        if order and kind(op) in ("ReduceMean", "GlobalAveragePool"):
            return self.mean(op, order)
        return None


@dataclass(frozen=True)
class CancelTransposes(Pass):
    name = "cancel-transposes"

    def __call__(self, program: Program) -> None:
        sinker = _Sinker(program)
        for op in program.ops():
            with before(op):
                if isinstance(op, ops.DynamicQuantize | ops.DynamicDequantize):
                    sinker.run_time_scales(op)
                elif kind(op) == "Split":
                    sinker.split(op)
                elif (value := sinker.sink(op)) is not None and value != op.result:
                    replace(op.result, value)
