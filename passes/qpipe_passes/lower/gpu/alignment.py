"""Where a tensor may start. IREE reads a slice in place, and writes a result straight into its concatenation.

A wide access at a misaligned address faults on a GPU, so kernels must know.
"""

import math
from collections.abc import Iterable

from torch_mlir import ir

from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of
from qpipe_passes.graph import producer, users
from qpipe_passes.lower.gpu.block import WIDEST
from qpipe_passes.lower.tensor import Tensor
from qpipe_passes.onnx_ops import Concat, OnnxOp

_TO_BUILTIN = "torch_c.to_builtin_tensor"
_PARTS = {"Slice", "Split", "Gather", "GatherND", "Pad", "CenterCropPad"}
_PLACERS = {"Pad", "CenterCropPad", "ScatterND", "ScatterElements", "Tile"}


def _bytes(value: ir.Value, shape: Iterable[int | None]) -> int:
    """Counts a size that is not fixed as 1."""
    return math.gcd(WIDEST, dtype_of(value).itemsize * math.prod(size or 1 for size in shape))


def _shared_tail(part: ir.Value, whole: ir.Value) -> int:
    """A part starts at a multiple of the last axes that it holds whole."""
    tail = []
    for first, second in zip(shape_of(part)[::-1], shape_of(whole)[::-1], strict=False):
        if first is None or first != second:
            break
        tail.append(first)
    return _bytes(part, tail)


def _may_vanish(op: OnnxOp, value: ir.Value) -> bool:
    """Whether the op's result may share that operand's memory: a reshape, say, or a product with 1."""
    if not all(map(is_tensor, [value, *op.results])):
        return False
    if not len(op.results) or dtype_of(value) != dtype_of(op.results[0]):
        return False
    counts = {math.prod(size or 0 for size in shape_of(each)) for each in (value, op.results[0])}
    return len(counts) == 1 or 0 in counts or op.op_type in {"Concat", *_PARTS, *_PLACERS}


def of_operand(tensor: Tensor) -> int:
    """In bytes."""
    conversion = producer(tensor.value)
    found, seen = WIDEST, set()
    waiting = list(conversion.operands) if conversion and conversion.operation.name == _TO_BUILTIN else []
    while waiting:
        op = producer(value := waiting.pop())
        if op is None or value in seen:
            continue
        seen.add(value)
        if len(op.regions):  # it may return anything
            found = math.gcd(found, _bytes(value, ()))
        if isinstance(op, OnnxOp):
            if op.op_type in _PARTS:
                found = math.gcd(found, _shared_tail(value, op.input))
            waiting += [each for each in op.operands if _may_vanish(op, each)]
    return found


def of_result(value: ir.Value) -> int:
    found, waiting, seen = WIDEST, [value], set()
    while waiting:
        for op in users(value := waiting.pop()):
            if op in seen or not isinstance(op, OnnxOp) or not _may_vanish(op, value):
                continue
            seen.add(op)
            if isinstance(op, Concat):
                found = math.gcd(found, *(_bytes(each, shape_of(each)) for each in op.operands))
            elif op.op_type in _PLACERS:
                found = math.gcd(found, _shared_tail(value, op.results[0]))
            waiting += op.results
    return found
