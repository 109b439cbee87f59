"""For GPUs without 64-bit arithmetic. IREE computes such integers in 32 bits, but only some ops of them compile."""

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of, tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, onnx_op
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.tensor import Tensor, builtin_type, dynamic_sizes, generate
from qpipe_passes.program import Program

_ONNX_INT32 = 6


def _from_low_words(value: ir.Value) -> ir.Value:
    """The same int64 tensor, read as pairs of int32. The widening then cancels against its users."""
    source = Tensor.of(value)
    shape, sizes = (*source.shape, 2), [size.value for size in dynamic_sizes(source.shape)]
    segments = ir.DenseI32ArrayAttr.get([1, len(sizes), len(sizes)])
    operands, pairs = [source.value, *sizes, *sizes], builtin_type(shape, np.int32)
    cast = iree_ops.create("flow.tensor.bitcast", operands, [pairs], operandSegmentSizes=segments)
    words = Tensor(cast.result, shape, np.dtype(np.int32))
    return generate(source.shape, np.int64, lambda at: words[(*at, 0)].astype(np.int64)).to_graph(value)


@dataclass(frozen=True)
class NarrowIntegers(Pass):
    name = "narrow-integers"

    def __call__(self, program: Program) -> None:
        for op in program.all_ops():
            if isinstance(op, onnx_ops.Cast) and dtype_of(op.input) == np.int64 and dtype_of(op.result).kind == "f":
                with before(op):
                    narrow = tensor_type(shape_of(op.result), np.int32)
                    op.input = onnx_op("Cast", [op.input], narrow, to=_ONNX_INT32)
        for argument in program.body.arguments:
            if is_tensor(argument) and dtype_of(argument) == np.int64:
                uses = [(use.owner, use.operand_number) for use in argument.uses]
                with before(program.body.operations[0]):
                    narrowed = _from_low_words(argument)
                for user, position in uses:
                    user.operands[position] = narrowed
