"""Says in a few words how a weight is stored."""

from typing import Any

from torch_mlir import ir

from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_dialect.weight_ops import AffineDequantize, Cast, LutToDense, SparseToDense, Weight


def _extent(op: Any) -> str:
    sizes = [size or length for size, length in zip(read(op, "block"), static_shape(op.output), strict=True)]
    if not any(read(op, "block")):
        return "per tensor"
    return "per channel" if sum(read(op, "block")) == 1 else f"in blocks of {'x'.join(map(str, sizes))}"


def encoding_of(value: ir.Value) -> str:
    match op := value.owner:
        case AffineDequantize() if dtype_of(op.codes).kind == "f":
            return f"{encoding_of(op.codes)}, scaled {_extent(op)}"
        case AffineDequantize():
            return f"{encoding_of(op.codes)}{'' if op.zero_point is None else ' with zero points'} {_extent(op)}"
        case LutToDense():
            sparse = "sparse " * isinstance(op.indices.owner, SparseToDense)
            entries = encoding_of(op.table.owner.codes if isinstance(op.table.owner, AffineDequantize) else op.table)
            vectors = f" x {op.vector_length}" * (op.vector_length > 1)
            return f"{sparse}{op.bits}-bit table of {entries}{vectors} {_extent(op)}"
        case SparseToDense():
            return f"sparse {encoding_of(op.values)}"
        case Cast():
            return encoding_of(op.input)
        case Weight() if read(op, "bits"):
            return f"{dtype_of(value).name.removesuffix('8')}{read(op, 'bits')}"
    return str(dtype_of(value))
