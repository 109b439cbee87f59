"""Lets the ops that only move data move codes, which are a quarter of the size.

A quantize moves above such an op when it is the only user. There it meets a dequantize and cancels it, or reaches an
op that can take it in.
"""

from dataclasses import dataclass

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import shape_of, tensor_type
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, codes_of, kind, only_user, producer, quantize, rebuild, replace
from qpipe_passes.op_table import passes_through
from qpipe_passes.program import Program

_COSTLIER_ABOVE = {"MaxPool", "Slice"}  # their input is larger than their result


@dataclass(frozen=True)
class MoveCodes(Pass):
    name = "move-codes"

    def __call__(self, program: Program) -> None:
        for op in program.ops():
            if not isinstance(op, ops.Quantize):
                continue
            quantization, source, movers = read(op, "quantization"), op.input, []
            while passes_through(mover := producer(source)) and only_user(source) is not None:
                if kind(mover) in _COSTLIER_ABOVE and codes_of(mover.operands[0])[1] != quantization:
                    break
                movers.append(mover)
                source = mover.operands[0]
            codes, earlier = codes_of(source)
            if not movers:
                continue
            with before(op):
                if earlier != quantization:
                    codes = quantize(source, quantization)
                for mover in reversed(movers):
                    moved = tensor_type(shape_of(mover.result), quantization.dtype)
                    codes = rebuild(mover, [codes, *list(mover.operands)[1:]], [moved]).result
            replace(op.output, codes)
