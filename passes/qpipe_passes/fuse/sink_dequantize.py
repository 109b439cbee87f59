"""Moves each dequantize below the ops that only move data, which then move a quarter of the bytes.

Below them it meets the op that takes it in, or a quantize that cancels it. It passes a Concat only if all the operands
share their parameters. Of run-time scales, only one for the whole tensor can pass.
"""

from dataclasses import dataclass

from qpipe_dialect import ops
from qpipe_dialect.tensors import shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.fuse.movers import on_codes
from qpipe_passes.graph import before, codes_of, dequantize, producer, replace
from qpipe_passes.op_table import moved_operands
from qpipe_passes.program import Program


@dataclass(frozen=True)
class SinkDequantize(Pass):
    name = "sink-dequantize"

    def __call__(self, program: Program) -> None:
        for op in program.all_ops():
            if not (moved := moved_operands(op)):
                continue
            (codes, quantizations), first = zip(*map(codes_of, moved), strict=True), producer(moved[0])
            with before(op):
                if (quantization := quantizations[0]) and len(set(quantizations)) == 1:
                    for old, new in zip(op.results, on_codes(op, codes, quantization.zero_point), strict=True):
                        replace(old, dequantize(new, quantization))
                elif (
                    isinstance(first, ops.DynamicDequantize)
                    and not shape_of(first.scale)
                    and not isinstance(op, onnx_ops.Concat | onnx_ops.Pad)
                ):
                    for old, new in zip(op.results, on_codes(op, [first.codes], 0), strict=True):
                        replace(old, ops.DynamicDequantize(new, first.scale, first.zero_point, old.type).output)
