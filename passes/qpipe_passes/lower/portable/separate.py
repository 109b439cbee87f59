"""Keeps IREE from computing a product's operands inside the product's kernel, which on Vulkan gives wrong sums."""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import linalg, tensor

from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, producer
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.expr import index
from qpipe_passes.lower.tensor import Tensor
from qpipe_passes.program import Program

_CASTS = ("tensor.cast", "torch_c.from_builtin_tensor", "torch_c.to_builtin_tensor")


def _is_computed_from_tensors(value: ir.Value) -> bool:
    op = producer(value)
    if op is not None and op.operation.name in _CASTS:
        return _is_computed_from_tensors(op.operands[0])
    return isinstance(op, onnx_ops.OnnxOp) or (isinstance(op, linalg.GenericOp) and len(op.operands) > 1)


def _cloned(value: ir.Value) -> ir.Value:
    """IREE fuses nothing across a clone, and then drops it."""
    sizes = [tensor.dim(value, index(axis).value) for axis, size in enumerate(value.type.shape) if size < 0]
    return iree_ops.create("flow.tensor.clone", [value, *sizes], [value.type]).result


def _is_product(op: ir.OpView) -> bool:
    if isinstance(op, linalg.GenericOp):
        return len(op.operands) == 3 and "reduction" in str(op.attributes["iterator_types"])
    return isinstance(op, onnx_ops.MatMul)


@dataclass(frozen=True)
class SeparateOperands(Pass):
    name = "separate-operands"

    def __call__(self, program: Program) -> None:
        for op in filter(_is_product, program.all_ops()):
            for slot, value in enumerate(list(op.operands)[:2]):
                if not _is_computed_from_tensors(value):
                    continue
                with before(op):
                    if isinstance(op, linalg.GenericOp):
                        op.operands[slot] = _cloned(value)
                    else:
                        op.operands[slot] = Tensor.like(_cloned(Tensor.of(value).value), value).to_graph(value)
