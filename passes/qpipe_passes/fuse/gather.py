"""Makes a Gather from a compressed table decode only the rows that it reads."""

from dataclasses import dataclass

from qpipe_dialect import ops
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, producer, replace
from qpipe_passes.op_table import weight_axes
from qpipe_passes.program import Program


@dataclass(frozen=True)
class FuseGather(Pass):
    name = "fuse-gather"

    def __call__(self, program: Program) -> None:
        for op in program.all_ops():
            if isinstance(op, onnx_ops.Gather) and weight_axes(op, 0) and isinstance(producer(op.input), ops.CONSTEXPR):
                with before(op):
                    replace(op.result, ops.Gather(op.input, op.indices, op.result.type).output)
