"""What a thread can do on CUDA: reach memory, and work with the rest of its warp and its block."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import llvm, memref, nvvm, vector

from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cuda.architectures import Mma
from qpipe_passes.lower.expr import INDEX, Expr, Index, from_lanes, index, mlir_type
from qpipe_passes.lower.gpu import block
from qpipe_passes.lower.gpu.block import WARP, WIDEST, Registers, int32
from qpipe_passes.lower.gpu.weights import BAND

_PTX_TYPES = {"int8": "s8", "uint8": "u8", "float16": "f16", "float32": "tf32"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Buffer(block.Buffer):
    block: "Block"
    memory: ir.Value  # a memref of bytes
    size: Index  # of the whole, in bytes

    def read(self, size: int) -> Expr:
        """The first `size` bytes."""
        alignment = math.gcd(size, self.alignment)
        at = self.block.address(self, size, alignment)
        return Expr(vector.load(mlir_type(np.int8, size), self.memory, at, alignment=alignment), np.dtype("i1"), size)

    def write(self, values: Expr) -> None:
        size = (values.lanes or 1) * values.dtype.itemsize
        alignment = math.gcd(size, self.alignment)
        at = self.block.address(self, size, alignment)
        vector.store(values.broadcast(values.lanes or 1).view(np.int8).value, self.memory, at, alignment=alignment)

    def load(self, offset: Index, count: int) -> Registers:
        loaded = (self + offset).read(count * self.dtype.itemsize).view(self.dtype)
        return [loaded.lane(lane) for lane in range(count)]

    def store(self, offset: Index, values: Sequence[Expr]) -> None:
        (self + offset).write(from_lanes(values))


class Block(block.Block):
    """A whole warp must reach what its lanes do together."""

    def __init__(self) -> None:
        self.number = int32(iree_ops.workgroup("id"))
        self.thread = Expr(nvvm.read_ptx_sreg_tid_x(), np.dtype(np.int32))

    def address(self, buffer: Buffer, size: int, alignment: int) -> list[ir.Value]:
        return [index(buffer.start).value]

    def shared(self, size: int) -> Buffer:
        space = ir.Attribute.parse("#gpu.address_space<workgroup>")
        kind = ir.MemRefType.get([size], mlir_type(np.int8), memory_space=space)
        return Buffer(
            block=self, memory=memref.alloc(kind, [], [], alignment=WIDEST), dtype=np.dtype(np.int8), size=size
        )

    def barrier(self) -> None:
        nvvm.barrier()

    def over_warp(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        for distance in (16, 8, 4, 2, 1):
            value = combine(value, self.exchange([value], distance)[0])
        return value

    def copy(self, source: Buffer, target: Buffer, size: int) -> None:
        """Starts a copy of 4, 8 or 16 bytes to shared memory."""
        (start,), (end,) = self.address(source, size, size), self.address(target, size, size)
        iree_ops.create(
            "nvgpu.device_async_copy",
            [target.memory, end, source.memory, start],
            [ir.Type.parse("!nvgpu.device.async.token")],
            dstElements=ir.IntegerAttr.get(mlir_type(INDEX), size),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([1, 1, 1, 1, 0]),
            **({"bypassL1": ir.UnitAttr.get()} if size == WIDEST else {}),
        )

    def commit(self) -> None:
        """Makes a group of the copies that this thread has started since the last group."""
        nvvm.cp_async_commit_group()

    def wait(self, pending: int) -> None:
        """Waits for all of this thread's groups but the latest `pending`."""
        nvvm.cp_async_wait_group(pending)

    def exchange(self, values: Registers, distance: int) -> Registers:
        """The floats of the lane whose number differs from this one's by the bits of `distance`."""
        everyone, mask, last = (int32(number).value for number in (-1, distance, WARP - 1))
        name = "llvm.nvvm.shfl.sync.bfly.f32"  # IREE cannot read nvvm.shfl.sync as these bindings print it
        shuffled = (
            llvm.call_intrinsic(each.value.type, name, [everyone, each.value, mask, last], [], []) for each in values
        )
        return [Expr(value, each.dtype) for value, each in zip(shuffled, values, strict=True)]

    def load_matrices(self, rows: Sequence[Buffer]) -> list[Registers]:
        """Each `ldmatrix` reads four matrices of eight rows from shared memory, and each lane names one row.

        A row has 16 bytes. Lane `4 * g + q` gets word `q` of row `g` of each matrix.
        """
        word, loaded = mlir_type(np.int32), []
        for row in rows:
            address = (Expr(memref.extract_aligned_pointer_as_index(row.memory), INDEX) + row.start).astype(np.int64)
            pointer = llvm.inttoptr(ir.Type.parse("!llvm.ptr<3>"), address.value)
            name = "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16"
            words = llvm.call_intrinsic(llvm.StructType.get_literal([word] * 4), name, [pointer], [], [])
            loaded.append([Expr(llvm.extractvalue(word, words, [at]), np.dtype(np.int32)) for at in range(4)])
        return loaded

    def mma(
        self, mma: Mma, rows: Sequence[Registers], columns: Sequence[Registers], accumulators: Sequence[Registers]
    ) -> list[Registers]:
        """One instruction for each fragment of rows with each fragment of columns. The results run row by row."""
        pairs = ((row, column) for row in rows for column in columns)
        return [_mma(mma, *pair, each) for pair, each in zip(pairs, accumulators, strict=True)]


def _mma(mma: Mma, row: Registers, column: Registers, accumulators: Registers) -> Registers:
    def operands(words: Registers) -> list[ir.Value]:
        return [(word.broadcast(1).view(np.float16) if mma.row_type == "float16" else word).value for word in words]

    kind = mlir_type(mma.accumulator)
    result = nvvm.mma_sync(
        llvm.StructType.get_literal([kind] * len(accumulators)),
        ir.Attribute.parse(f"#nvvm.shape<m = {BAND * mma.bands}, n = {BAND}, k = {mma.depth}>"),
        nvvm.MMALayout.row,
        nvvm.MMALayout.col,
        operands(row),
        operands(column),
        [each.value for each in accumulators],
        int_overflow_behavior=nvvm.MMAIntOverflow.wrapped if np.dtype(mma.accumulator).kind == "i" else None,
        multiplicand_a_ptx_type=nvvm.MMATypes[_PTX_TYPES[mma.row_type]],
        multiplicand_b_ptx_type=nvvm.MMATypes[_PTX_TYPES[mma.column_type]],
    )
    return [Expr(llvm.extractvalue(kind, result, [at]), np.dtype(mma.accumulator)) for at in range(len(accumulators))]
