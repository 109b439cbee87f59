"""Reads a vector of bit fields from anywhere in a packed stream, and looks vectors up in tables."""

import numpy as np
from torch_mlir.dialects import llvm

from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.expr import INDEX, Expr, constant, from_lanes, intrinsic, mlir_type, select, set_bits, vector_of

_PERMUTES = {8: "llvm.x86.avx2.permd", 16: "llvm.x86.avx512.permvar.si.512"}
_MOST_PIECES = 8


def one_by_one(table: Buffer, indices: Expr) -> Expr:
    return from_lanes([table[indices.lane(lane).astype(INDEX)] for lane in range(indices.lanes or 0)])


def look_up(isa: Isa, table: Buffer, indices: Expr, entries: int, dtype: type) -> Expr:
    """In registers if the table is small. It may read a whole vector past the table's end."""
    if isa.plain or not isa.packs or entries > _MOST_PIECES * isa.lanes:
        return one_by_one(table, indices).astype(dtype)

    def piece(first: int) -> Expr:
        words = table.load(first, isa.lanes).astype(dtype).view(np.int32)
        return intrinsic(_PERMUTES[isa.lanes], [words, indices], np.int32, isa.lanes).view(dtype)

    found = piece(0)
    for first in range(isa.lanes, entries, isa.lanes):
        found = select(indices < first, found, piece(first))
    return found


def read_fields(isa: Isa, stream: Buffer, first: Expr, places: Expr, bits: int, dtype: np.dtype) -> Expr:
    """The fields at `first + places`, where each place is less than the lanes. Integers come as int32."""
    words, start = stream.view(np.uint32) + first * bits // 32, places * bits
    if bits < 32:
        start = start + (first * bits % 32).astype(np.uint32)
    field = look_up(isa, words, start >> 5, isa.lanes, np.uint32) >> (start & 31)
    if 32 % bits:  # a field may straddle two words
        field = field | look_up(isa, words + 1, start >> 5, isa.lanes, np.uint32) << 1 << 31 - (start & 31)
    if dtype.kind == "f":
        return field.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32)
    return (
        (field << 32 - bits).view(np.int32) >> 32 - bits if dtype.kind == "i" else (field & 2**bits - 1).view(np.int32)
    )


def kept_places(isa: Isa, mask: Expr) -> tuple[Expr, Expr]:
    """From one bit for each lane: whether it is set, and how many are set below it."""
    lanes = np.arange(isa.lanes, dtype=np.uint32)
    if isa.lanes == 16 and not isa.plain:
        kept = Expr(llvm.bitcast(mlir_type(bool, 16), mask.astype(np.uint16).value), np.dtype(bool), 16)
        operands = [vector_of(lanes), constant(0, np.uint32, 16), kept]
        return kept, intrinsic("llvm.x86.avx512.mask.expand", operands, np.uint32, 16)
    word = mask.astype(np.uint32)
    return (word & vector_of(1 << lanes)) > 0, set_bits(word & vector_of((1 << lanes) - 1))
