"""For GPUs without 64-bit arithmetic. IREE computes such integers in 32 bits, but cannot convert them to floats."""

from dataclasses import dataclass

import numpy as np

from qpipe_dialect.tensors import dtype_of, shape_of, tensor_type
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, kind, onnx_op
from qpipe_passes.program import Program

_ONNX_INT32 = 6


@dataclass(frozen=True)
class NarrowCasts(Pass):
    name = "narrow-casts"

    def __call__(self, program: Program) -> None:
        for op in program.all_ops():
            if kind(op) == "Cast" and dtype_of(op.operands[0]) == np.int64 and dtype_of(op.result).kind == "f":
                with before(op):
                    narrow = tensor_type(shape_of(op.result), np.int32)
                    op.operands[0] = onnx_op("Cast", [op.operands[0]], narrow, to=_ONNX_INT32)
