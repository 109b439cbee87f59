"""Memory, as a kernel sees it. Plain pointers take far less IR than memrefs, and can be kept in tables."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir
from torch_mlir.dialects import llvm, memref

from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, index, mlir_type

CACHE_LINE = 64
FAR_AHEAD = 8192  # bytes between a prefetch and its use, in a long run from main memory
_COMPUTED = -(2**31)  # stands for an offset that is an operand
_LARGEST_LITERAL = 2**27


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor's memory, addressed by flat offsets in elements."""

    pointer: ir.Value
    dtype: np.dtype
    shape: tuple[Index, ...] = ()

    @staticmethod
    def at(address: Expr, dtype: DTypeLike, shape: tuple[Index, ...] = ()) -> "Buffer":
        return Buffer(llvm.inttoptr(ir.Type.parse("!llvm.ptr"), address.astype(np.int64).value), np.dtype(dtype), shape)

    @staticmethod
    def of(memory: ir.Value, dtype: DTypeLike, shape: tuple[Index, ...] = ()) -> "Buffer":
        return Buffer.at(Expr(memref.extract_aligned_pointer_as_index(memory), INDEX), dtype, shape)

    @property
    def address(self) -> Expr:
        return Expr(llvm.ptrtoint(mlir_type(np.int64), self.pointer), np.dtype(np.int64))

    def _at(self, offset: Index) -> ir.Value:
        if isinstance(offset, Expr) or abs(offset) > _LARGEST_LITERAL:
            offsets = [index(offset).astype(np.int64).value], [_COMPUTED]
        elif offset:
            offsets = [], [int(offset)]
        else:
            return self.pointer
        return llvm.getelementptr(self.pointer.type, self.pointer, *offsets, mlir_type(self.dtype), None)

    def __add__(self, offset: Index) -> "Buffer":
        return replace(self, pointer=self._at(offset))

    def view(self, dtype: DTypeLike) -> "Buffer":
        return replace(self, dtype=np.dtype(dtype))

    def load(self, offset: Index, lanes: int | None) -> Expr:
        return Expr(llvm.load(mlir_type(self.dtype, lanes), self._at(offset), alignment=1), self.dtype, lanes)

    def load_padded(self, offset: Index, count: int, lanes: int) -> Expr:
        """`count` elements, then zeros."""
        loaded = self.load(offset, count)
        return loaded if count == lanes else loaded.shuffle(range(lanes), constant(0, self.dtype, lanes - count))

    def __getitem__(self, offset: Index) -> Expr:
        return self.load(offset, None)

    def __setitem__(self, offset: Index, value: Expr) -> None:
        llvm.store(value.value, self._at(offset), alignment=1)

    def prefetch(self, offset: Index, *, level: int = 2) -> None:
        """Asks for a line to be brought to that level of cache. Any address is allowed."""
        llvm.intr_prefetch(self._at(offset), 0, 4 - level, 1)

    def prefetch_run(self, offset: Index, count: int) -> None:
        """The same for `count` elements, to the first level."""
        for at in range(0, count, CACHE_LINE // self.dtype.itemsize):
            self.prefetch(offset + at, level=1)


def on_stack(count: int, dtype: DTypeLike) -> Buffer:
    """It is set aside where the function begins, or a loop would take more of the stack on each turn."""
    kind, block = (
        ir.MemRefType.get([count * np.dtype(dtype).itemsize], mlir_type(np.int8)),
        ir.InsertionPoint.current.block,
    )
    while block.owner.operation.name.startswith("scf."):
        block = block.owner.operation.block
    with ir.InsertionPoint.at_block_begin(block):
        return Buffer.of(memref.alloca(kind, [], [], alignment=CACHE_LINE), dtype)
