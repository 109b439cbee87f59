"""Weights and their decoding."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_passes.graph import is_constant, kind, producer
from qpipe_passes.lower.expr import INDEX, Expr, Index, index, maximum, minimum, ravel, select
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, generate

Reader = Callable[[Sequence[Index]], Expr]  # the element at a position


def _packed_reader(lowering: Lowering, op: Any) -> Reader:
    """Reads bit fields from int32 words, which every GPU can shift."""
    stored, bits, dtype = lowering.program.store[read(op, "key")], read(op, "bits"), dtype_of(op.output)
    words = lowering.packed(np.pad(stored, (0, -stored.size % 4 + 4)).view(np.uint32))

    def element(position: Sequence[Index]) -> Expr:
        offset = index(ravel(position, static_shape(op.output)))
        word, shift = offset // 32 * bits + offset % 32 * bits // 32, (offset % 32 * bits % 32).astype(np.uint32)
        field = words[word,] >> shift
        if 32 % bits:  # a field may straddle two words
            field = field | words[word + 1,] << 1 << 31 - shift
        return ((field << 32 - bits).view(np.int32 if dtype.kind == "i" else np.uint32) >> 32 - bits).astype(dtype)

    return element


def _affine_reader(lowering: Lowering, op: Any) -> Reader:
    codes, scale, block = reader(lowering, op.codes), reader(lowering, op.scale), read(op, "block")
    zero_point = None if op.zero_point is None else reader(lowering, op.zero_point)

    def element(position: Sequence[Index]) -> Expr:
        where = [coordinate // size if size else 0 for coordinate, size in zip(position, block, strict=True)]
        value = codes(position).astype(np.float32)
        if zero_point is not None:
            value = value - zero_point(where).astype(np.float32)
        return value * scale(where).astype(np.float32)

    return element


def reader(lowering: Lowering, value: ir.Value) -> Reader:
    """Decodes single elements of a constant, through any chain of constexpr ops."""
    op = producer(value)
    if isinstance(op, ops.AffineDequantize):
        return _affine_reader(lowering, op)
    if isinstance(op, ops.Weight) and read(op, "bits"):
        return _packed_reader(lowering, op)
    if is_constant(value) and kind(op) != "Transpose":
        return lowering.packed(lowering.program.array(value)).__getitem__
    return Tensor.of(value).__getitem__


def lower_constant(lowering: Lowering, op: Any) -> Tensor:
    if isinstance(op, ops.Weight) and not read(op, "bits"):
        return lowering.parameter(lowering.program.array(op.output))
    return generate(static_shape(op.output), dtype_of(op.output), reader(lowering, op.output))


def gather_rows(op: Any, table: Reader) -> Tensor:
    indices, (rows, width) = Tensor.of(op.indices), static_shape(op.table)

    def element(position: list[Expr]) -> Expr:
        row = indices[position[:-1]].astype(INDEX)
        row = select(row < 0, row + rows, row)
        return table([minimum(maximum(row, 0), rows - 1), position[-1]])  # a bad index must not read other memory

    return generate((*indices.shape, width), np.float32, element)


def lower_gather(lowering: Lowering, op: Any) -> Tensor:
    return gather_rows(op, reader(lowering, op.table))
