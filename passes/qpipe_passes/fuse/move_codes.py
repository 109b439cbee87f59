"""Moves each quantize above the ops that only move data, which then move a quarter of the bytes.

It moves only while it is the only user. Above, it meets a dequantize that cancels it, or an op that takes it in.
The quantize of a constant is computed here.
"""

from dataclasses import dataclass

from qpipe_dialect import ops, reference
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.fuse.movers import on_codes
from qpipe_passes.graph import before, is_constant, node_name, only_user, producer, quantize, replace
from qpipe_passes.op_table import moved_operands
from qpipe_passes.program import Program

_COSTLIER_ABOVE = onnx_ops.MaxPool | onnx_ops.Slice | onnx_ops.Split  # their input is larger than their result


@dataclass(frozen=True)
class MoveCodes(Pass):
    name = "move-codes"

    def __call__(self, program: Program) -> None:
        # Found first, since an op that has been moved past keeps its uses until the sweep.
        movers = (op for op in program.all_ops() if moved_operands(op) and not isinstance(op, _COSTLIER_ABOVE))
        passable = {op for op in movers if only_user(op.result) is not None}
        pending = [op for op in program.all_ops() if isinstance(op, ops.Quantize)]
        while pending:
            op = pending.pop()
            quantization, mover = op.quantization, producer(op.input)
            with before(op):
                if is_constant(op.input):
                    codes = reference.quantize(program.array(op.input), quantization)
                    replace(op.output, program.weight(f"{node_name(op)}.codes", codes))
                elif mover is not None and mover in passable:
                    moved = moved_operands(mover)
                    above = {value: quantize(value, quantization) for value in dict.fromkeys(moved)}
                    pending += (codes.owner for codes in above.values())
                    replace(op.output, *on_codes(mover, [above[value] for value in moved], quantization.zero_point))
