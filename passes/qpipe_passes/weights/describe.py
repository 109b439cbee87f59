"""Says in a few words how a weight is stored."""

from torch_mlir import ir

from qpipe_dialect.tensors import dtype_of
from qpipe_dialect.weight_ops import SparseToDense, Weight
from qpipe_passes.encodings.base import ENCODINGS


def encoding_of(value: ir.Value) -> str:
    op = value.owner
    if isinstance(op, SparseToDense):
        return f"sparse {encoding_of(op.values)}"
    if isinstance(op, Weight) and op.bits:
        return f"{dtype_of(value).name.removesuffix('8')}{op.bits}"
    words = (encoding.describe(value, encoding_of) for encoding in ENCODINGS.values())
    return next(filter(None, words), str(dtype_of(value)))
