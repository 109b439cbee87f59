"""What a thread can do on Vulkan. Memory has a type there, so each width of access has its own view of a binding."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir
from torch_mlir.dialects import memref

from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.control import branch
from qpipe_passes.lower.expr import INDEX, Expr, Index, ceil_div, from_lanes, index, maximum, mlir_type
from qpipe_passes.lower.gpu import block
from qpipe_passes.lower.gpu.block import THREADS, WARP, Registers, as_index, chunks, int32
from qpipe_passes.lower.gpu.kernel import Kernel, Launcher, Layout, set_block_size

MOST_BLOCKS = 65535  # along each axis of a grid
SHARED_MEMORY = 16 << 10  # what a block gets on every device


@dataclass(frozen=True)
class _Unit:
    """What one access moves: `size` bytes, as a vector of words that have at most `word` bytes."""

    size: int
    word: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"u{min(self.size, self.word)}")

    @property
    def lanes(self) -> int | None:
        return self.size // self.word if self.size > self.word else None

    def load(self, memory: ir.Value, places: Sequence[Index], dtype: np.dtype) -> Registers:
        loaded = [Expr(memref.load(memory, [index(at).value]), self.dtype, self.lanes) for at in places]
        words, bits = (
            [each.lane(n) if each.lanes else each for each in loaded for n in range(each.lanes or 1)],
            np.dtype(f"u{dtype.itemsize}"),
        )
        if self.size < dtype.itemsize:
            words = words_of(words, bits)
        shifts = range(0, 8 * words[0].dtype.itemsize, 8 * dtype.itemsize)
        return [(word >> at if at else word).astype(bits).view(dtype) for word in words for at in shifts]

    def store(self, memory: ir.Value, places: Sequence[Index], values: Sequence[Expr]) -> None:
        for at, words in zip(places, chunks(words_of(values, self.dtype), self.lanes or 1), strict=True):
            memref.store((from_lanes(words) if self.lanes else words[0]).value, memory, [index(at).value])


def words_of(values: Sequence[Expr], word: np.dtype) -> Registers:
    """Packs narrow values, the first in the low bits."""
    size = values[0].dtype.itemsize
    bits = [value.view(f"u{size}").astype(word) for value in values]
    return [
        functools.reduce(Expr.__or__, (part << 8 * size * at if at else part for at, part in enumerate(group)))
        for group in chunks(bits, word.itemsize // size)
    ]


@dataclass(frozen=True)
class _Binding:
    value: ir.Value
    size: Expr  # in bytes
    word: int
    views: dict[_Unit, ir.Value] = field(default_factory=dict)

    def in_units(self, unit: _Unit) -> ir.Value:
        if unit not in self.views:
            with ir.InsertionPoint.after(self.size.value.owner):
                element = mlir_type(unit.dtype, unit.lanes)
                self.views[unit] = iree_ops.elements_of(self.value, self.size // unit.size, element)
        return self.views[unit]


@dataclass(frozen=True, eq=False, kw_only=True)
class Buffer(block.Buffer):
    binding: _Binding

    def _accesses(self, offset: Index, count: int) -> tuple[_Unit, list[Index]]:
        size = count * self.dtype.itemsize
        unit = _Unit(math.gcd(size, self.alignment), self.binding.word)
        first = (self + offset).start // unit.size
        return unit, [first + at for at in range(size // unit.size)]

    def load(self, offset: Index, count: int) -> Registers:
        unit, places = self._accesses(offset, count)
        return unit.load(self.binding.in_units(unit), places, self.dtype)

    def store(self, offset: Index, values: Sequence[Expr]) -> None:
        unit, places = self._accesses(offset, len(values))
        unit.store(self.binding.in_units(unit), places, values)


@dataclass(frozen=True)
class Shared:
    """A block's own memory, in slots of a few numbers."""

    memory: ir.Value
    dtype: np.dtype
    unit: _Unit

    def __getitem__(self, slot: Index) -> Registers:
        return self.unit.load(self.memory, [as_index(slot)], self.dtype)

    def __setitem__(self, slot: Index, values: Registers) -> None:
        self.unit.store(self.memory, [as_index(slot)], values)


class Block(block.Block):
    def __init__(self, number: Expr, word: int) -> None:
        place = iree_ops.create("gpu.thread_id", [], [mlir_type(INDEX)], dimension=ir.Attribute.parse("#gpu<dim x>"))
        self.number, self.thread, self._word, self._shared_bytes = number, int32(Expr(place.result, INDEX)), word, 0

    def shared(self, slots: int, dtype: DTypeLike, width: int = 4) -> Shared:
        unit = _Unit(width * np.dtype(dtype).itemsize, self._word)
        self._shared_bytes += slots * unit.size
        assert self._shared_bytes <= SHARED_MEMORY
        space = ir.Attribute.parse("#gpu.address_space<workgroup>")
        kind = ir.MemRefType.get([slots], mlir_type(unit.dtype, unit.lanes), memory_space=space)
        return Shared(memref.alloc(kind, [], []), np.dtype(dtype), unit)

    def barrier(self) -> None:
        scope = ir.Attribute.parse("#spirv.scope<Workgroup>")
        semantics = ir.Attribute.parse("#spirv.memory_semantics<AcquireRelease|WorkgroupMemory>")
        iree_ops.create("spirv.ControlBarrier", execution_scope=scope, memory_scope=scope, memory_semantics=semantics)

    def over_warp(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """In two rounds through shared memory. Each has its own, which saves the barrier before it."""
        for apart, count in (1, 4), (4, WARP // 4):
            values = self.shared(THREADS, value.dtype, 1)
            values[self.thread] = [value]
            self.barrier()
            first = self.thread - self.thread % (apart * count)
            value = functools.reduce(combine, [values[first + at * apart][0] for at in range(count)])
        return value


def dot(weights: Expr, codes: Expr) -> Expr:
    """Of two words of four bytes, which are signed if the word is. Vulkan 1.3 requires it of all."""
    packed = ir.Attribute.parse("#spirv.packed_vector_format<PackedVectorFormat4x8Bit>")
    name = "spirv.SUDot" if codes.dtype.kind == "u" else "spirv.SDot"
    op = iree_ops.create(name, [weights.value, codes.value], [mlir_type(np.int32)], format=packed)
    return Expr(op.result, np.dtype(np.int32))


@dataclass(frozen=True)
class OnVulkan(Launcher):
    word: int  # the bytes in each lane of a wide access

    def grid(self, blocks: Expr) -> Sequence[Index]:
        """Too many for one axis are spread over two, which adds a few idle ones."""
        lines = maximum(ceil_div(blocks, MOST_BLOCKS), 1)
        return ceil_div(blocks, lines), lines, 1

    def emit(self, kernel: Kernel, layouts: Sequence[Layout], inputs: int, bindings: list[ir.Value]) -> None:
        set_block_size(kernel)
        buffers = [
            Buffer(binding=_Binding(binding, maximum(index(each.size), 1), self.word), **each.for_buffer())
            for binding, each in zip(bindings, layouts, strict=True)
        ]
        blocks, number = kernel.blocks([each.shape for each in layouts]), iree_ops.workgroup("id")
        if not (all_work := isinstance(blocks, int) and blocks <= MOST_BLOCKS):
            number = iree_ops.workgroup("id", 1) * iree_ops.workgroup("count") + number
        own = Block(int32(number), self.word)
        branch(all_work or number < blocks, lambda: kernel.emit(own, buffers[:inputs], buffers[inputs:]))
