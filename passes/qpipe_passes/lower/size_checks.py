"""Checks what a fused op's kernel takes on trust. Its reads are clamped, so the checks hold no launch up."""

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import heads_first, static_shape
from qpipe_passes.graph import CHECKED, node_name
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.expr import Expr, index
from qpipe_passes.lower.onnx.general import check_on_device
from qpipe_passes.lower.onnx.indexing import OUT_OF_RANGE, in_range
from qpipe_passes.lower.tensor import Tensor


def _check_mask(op: ops.Attention, mask: ir.Value) -> None:
    query, key = map(heads_first, (Tensor.of(op.query).shape, Tensor.of(op.key).shape), op.tokens_first)
    for size, wanted in zip(Tensor.of(mask).shape, (*query[:3], key[2]), strict=True):
        if isinstance(size, Expr) or (size != 1 and isinstance(wanted, Expr)):
            fits = index(size).equals(wanted) | index(size).equals(1)
            with ir.InsertionPoint.at_block_terminator(op.operation.block):
                iree_ops.check(fits, f"the mask of {node_name(op)} differs in size from its scores")


def check_rows(op: ir.OpView) -> None:
    """Of our Gather, or of ONNX's own on a float table."""
    if CHECKED not in op.attributes:
        rows, message = static_shape(op.operands[0])[0], f"node {node_name(op)!r} (Gather) {OUT_OF_RANGE}"
        check_on_device(Tensor.of(op.operands[1]), lambda row, _: in_range(row, rows), message, op.operation.block)


def check_operands(op: ir.OpView) -> None:
    if isinstance(op, ops.Attention) and op.mask is not None:
        _check_mask(op, op.mask)
    if isinstance(op, ops.Gather):
        check_rows(op)
