"""Keeps IREE from the fusions that give wrong answers on Vulkan.

It must not compute a product's operands inside the product's kernel. Nor may it broadcast a reduction's result inside
the reduction's kernel, where threads would read each other's sums with no barrier.
"""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import linalg, tensor

from qpipe_dialect.tensors import shape_of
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
    if not isinstance(value.type, ir.RankedTensorType):
        return Tensor.like(_cloned(Tensor.of(value).value), value).to_graph(value)
    sizes = [tensor.dim(value, index(axis).value) for axis, size in enumerate(value.type.shape) if size < 0]
    return iree_ops.create("flow.tensor.clone", [value, *sizes], [value.type]).result


def _reduces(op: ir.OpView) -> bool:
    if isinstance(op, linalg.GenericOp):
        return "reduction" in str(op.attributes["iterator_types"])
    return isinstance(op, onnx_ops.MatMul)


def _is_product(op: ir.OpView) -> bool:
    return _reduces(op) and (isinstance(op, onnx_ops.MatMul) or len(op.operands) == 3)


def _multiplies_matrices(op: ir.OpView) -> bool:
    """Of a product. With a vector, or an operand that runs over all loops, IREE takes it for a plain reduction."""
    if isinstance(op, onnx_ops.MatMul):
        return 1 not in shape_of(op.results[0])[-2:]
    loops, result = len(op.attributes["iterator_types"]), op.results[0].type.shape
    return 1 not in result[-2:] and all(each.type.rank < loops for each in op.operands)


@dataclass(frozen=True)
class SeparateOperands(Pass):
    name = "separate-operands"

    def __call__(self, program: Program) -> None:
        for op in filter(_is_product, program.all_ops()):
            for slot, value in enumerate(list(op.operands)[:2]):
                if _is_computed_from_tensors(value):
                    with before(op):
                        op.operands[slot] = _cloned(value)
        for op in list(filter(_reduces, program.all_ops())):
            for result in () if _is_product(op) and _multiplies_matrices(op) else op.results:
                uses = [(use.owner, use.operand_number) for use in result.uses]
                with op.location, ir.InsertionPoint.after(op):
                    clone = _cloned(result)
                for user, slot in uses:
                    user.operands[slot] = clone
