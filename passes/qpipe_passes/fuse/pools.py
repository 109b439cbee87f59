"""Makes max pools channels-last, like the convolutions around them."""

from dataclasses import dataclass
from dataclasses import replace as changed

from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute
from qpipe_dialect.tensors import dtype_of, shape_of, tensor_type
from qpipe_passes.base import Pass
from qpipe_passes.fuse.contractions import channels_last
from qpipe_passes.graph import before, inverse, kind, onnx_attribute, replace, transpose
from qpipe_passes.patterns import window_of
from qpipe_passes.program import Program


@dataclass(frozen=True)
class FusePools(Pass):
    name = "fuse-pools"

    def __call__(self, program: Program) -> None:
        for op in program.ops():
            if kind(op) != "MaxPool":
                continue
            source, result = shape_of(op.operands[0]), shape_of(op.results[0])
            window, rounds_up = window_of(op, onnx_attribute(op, "kernel_shape")), onnx_attribute(op, "ceil_mode")
            if window is None or len(op.results) > 1 or source[1] is None or (rounds_up and None in result[2:]):
                program.notice(op, "is left to IREE: it returns indices, or its padding needs fixed sizes")
                continue
            if rounds_up:  # the same as more padding at the end
                after = (
                    max(0, (outputs - 1) * window.strides[axis] + window.reach(axis) - window.before[axis] - inputs)
                    for axis, (inputs, outputs) in enumerate(zip(source[2:], result[2:], strict=True))
                    if inputs and outputs
                )
                window = changed(window, after=tuple(after))
            order = channels_last(len(source))
            with before(op):
                kind_of_result = tensor_type([result[axis] for axis in order], dtype_of(op.result))
                pooled = ops.MaxPool(transpose(op.operands[0], order), to_attribute(window), kind_of_result)
                replace(op.result, transpose(pooled.output, inverse(order)))
