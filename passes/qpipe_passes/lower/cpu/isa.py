"""Instruction sets, described by their vector width and their dot products."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qpipe_dialect.records import Accumulation
from qpipe_passes.lower.expr import Expr, constant, fma, intrinsic, maximum, minimum, select


def _adjacent_products(x: Expr, weights: Expr, count: int) -> Expr:
    """The sum of each `count` adjacent products, in int32."""
    products = x.astype(np.int32) * weights.astype(np.int32)
    first, *rest = (products.shuffle(range(start, products.lanes or 0, count)) for start in range(count))
    return sum(rest, first)


def _vpdpbusd(isa: "Isa", total: Expr, x: Expr, weights: Expr) -> Expr:
    if isa.plain:
        return total + _adjacent_products(x, weights, 4)
    return intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * isa.lanes}", [total, x, weights], np.int32, isa.lanes)


def _vpdpwssd(isa: "Isa", total: Expr, x: Expr, weights: Expr) -> Expr:
    if isa.plain:
        return total + _adjacent_products(x, weights, 2)
    return intrinsic(f"llvm.x86.avx512.vpdpwssd.{32 * isa.lanes}", [total, x, weights], np.int32, isa.lanes)


def _vpmaddwd(isa: "Isa", total: Expr, x: Expr, weights: Expr) -> Expr:
    if isa.plain:
        return total + _adjacent_products(x, weights, 2)
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[isa.lanes]
    return total + intrinsic(f"llvm.x86.{name}", [x, weights], np.int32, isa.lanes)


def _vpmaddubsw(isa: "Isa", total: Expr, x: Expr, weights: Expr) -> Expr:
    return _vpmaddwd(isa, total, isa.byte_pairs(x, weights), constant(1, np.int16, 2 * isa.lanes))


def _sdot(isa: "Isa", total: Expr, x: Expr, weights: Expr) -> Expr:
    if isa.plain:
        return total + _adjacent_products(x, weights, 4)
    return intrinsic("llvm.aarch64.neon.sdot", [total, x, weights], np.int32, isa.lanes)


@dataclass(frozen=True)
class Dot:
    """Adds to each lane of an accumulator the products of four bytes of a row with that lane's weights."""

    multiply: Callable[["Isa", Expr, Expr, Expr], Expr]
    row_type: type
    weight_type: type  # in registers
    accumulator: type
    spare: int  # registers that it needs besides the accumulators, the weights and the row
    saturates: bool = False  # unless the same-signed weights of each pair add up to at most 128

    @property
    def depth(self) -> int:
        return 4 // np.dtype(self.row_type).itemsize


FLOAT = Dot(lambda _, total, x, weights: fma(x, weights, total), np.float32, np.float32, np.float32, 0)
WIDE = Dot(lambda _, total, x, weights: total + x * weights, np.int32, np.int32, np.int32, 1)
VNNI = Dot(_vpdpbusd, np.uint8, np.int8, np.int32, 0)
VNNI_WORDS = Dot(_vpdpwssd, np.int16, np.int16, np.int32, 0)
BYTE_PAIRS = Dot(_vpmaddubsw, np.uint8, np.int8, np.int32, 2, saturates=True)
WORD_PAIRS = Dot(_vpmaddwd, np.int16, np.int16, np.int32, 1)
SDOT = Dot(_sdot, np.int8, np.int8, np.int32, 0)


@dataclass(frozen=True)
class Isa:
    name: str
    processor: str  # by LLVM's name
    features: tuple[str, ...]
    lanes: int  # of 32 bits
    registers: int
    vectors: int  # across the widest tile
    dot: Dot
    word_dot: Dot | None  # of 16-bit numbers
    plain: bool = False  # spell each instruction in plain arithmetic, so that any machine can test the kernels

    @property
    def exact_dot(self) -> Dot:
        """For bytes on which `dot` would saturate too often."""
        return self.word_dot if self.dot.saturates and self.word_dot else self.dot

    def dot_for(self, weights: np.ndarray) -> Dot:
        """`dot`, unless a pair of these bytes along the last axis could saturate it."""
        even = weights[..., : weights.shape[-1] // 2 * 2 * self.dot.saturates]
        return self.exact_dot if (np.abs(even[..., 0::2].astype(np.int16) + even[..., 1::2]) > 128).any() else self.dot

    @property
    def packs(self) -> bool:
        """Whether it has x86's instructions that narrow with saturation."""
        return self.processor.startswith("x86")

    @property
    def shuffles_bytes(self) -> bool:
        """Whether its fastest look-up in a table is AVX2's `vpshufb`."""
        return "avx2" in self.features and self.lanes == 8

    def byte_pairs(self, x: Expr, weights: Expr) -> Expr:
        """`vpmaddubsw`: the sums of adjacent products, saturated to 16 bits."""
        if self.plain:
            return minimum(maximum(_adjacent_products(x, weights, 2), -32768), 32767).astype(np.int16)
        name = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[self.lanes]
        return intrinsic(f"llvm.x86.{name}", [x, weights], np.int16, 2 * self.lanes)

    def shuffle_bytes(self, table: Expr, indices: Expr) -> Expr:
        """Looks indices under 16 up in a table that each 16 bytes of a vector repeat."""
        if self.plain:
            return functools.reduce(lambda rest, at: select(indices.equals(at), table.lane(at), rest), range(16), table)
        name = {4: "aarch64.neon.tbl1", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}[self.lanes]
        return intrinsic(f"llvm.{name}", [table, indices], np.uint8, 4 * self.lanes)

    def with_signs(self, x: Expr, signs: Expr) -> Expr:
        """`x`, negated where the sign is negative. Where that is 0, it may be 0 too."""
        if self.plain or self.lanes != 8:  # AVX-512 has no `vpsignb`
            return select(signs < 0, -x, x)
        return intrinsic("llvm.x86.avx2.psign.b", [x, signs], np.int8, 4 * self.lanes)

    def exact(self, accumulation: Accumulation) -> Dot:
        """The dot product that is right for any weights."""
        return next(dot for dot in (FLOAT, self.exact_dot) if np.dtype(dot.accumulator) == accumulation.accumulator)

    def spelled_out(self) -> "Isa":
        return replace(self, plain=True)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = ("avx512f", "avx512bw", "avx512vl", "avx512dq")
ISAS = {  # best first
    isa.name: isa
    for isa in (
        Isa("avx512-vnni", "x86-64-v4", (*_AVX512, "avx512vnni"), 16, 32, 4, VNNI, VNNI_WORDS),
        Isa("avx-vnni", "x86-64-v3", (*_AVX2, "avxvnni"), 8, 16, 2, VNNI, VNNI_WORDS),
        Isa("avx512", "x86-64-v4", _AVX512, 16, 32, 4, BYTE_PAIRS, WORD_PAIRS),
        Isa("avx2", "x86-64-v3", _AVX2, 8, 16, 2, BYTE_PAIRS, WORD_PAIRS),
        Isa("arm-dotprod", "generic", ("dotprod",), 4, 32, 4, SDOT, None),
    )
}
