"""Makes max pools channels-last, like the convolutions around them."""

from dataclasses import dataclass

from qpipe_dialect import ops
from qpipe_dialect.tensors import dtype_of, shape_of, tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.fuse.epilogues import channels_last
from qpipe_passes.graph import before, inverse, replace, transpose
from qpipe_passes.patterns import pool_window
from qpipe_passes.program import Program


@dataclass(frozen=True)
class FusePools(Pass):
    name = "fuse-pools"

    def __call__(self, program: Program) -> None:
        for op in program.all_ops():
            if not isinstance(op, onnx_ops.MaxPool):
                continue
            source, result, window = shape_of(op.input), shape_of(op.results[0]), pool_window(op)
            if window is None or len(op.results) > 1 or source[1] is None:
                program.notice(op, "has no tuned kernel: it returns indices, or its padding needs fixed sizes")
                continue
            order = channels_last(len(source))
            with before(op):
                kind_of_result = tensor_type([result[axis] for axis in order], dtype_of(op.result))
                pooled = ops.MaxPool(transpose(op.input, order), window, kind_of_result)
                replace(op.result, transpose(pooled.output, inverse(order)))
