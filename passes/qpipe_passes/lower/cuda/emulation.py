"""A GPU spelled in plain arithmetic, so that any machine can test the kernels' indexing, packing and epilogues.

It is stricter than a GPU. An access that is out of bounds or misaligned fails the call. Shared memory starts as
garbage, and so is the target of an asynchronous copy until its thread waits for it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir
from torch_mlir.dialects import memref

from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.control import branch, for_
from qpipe_passes.lower.cuda import threads
from qpipe_passes.lower.cuda.architectures import SHARED_MEMORY, Mma
from qpipe_passes.lower.cuda.block import Block, Buffer
from qpipe_passes.lower.expr import INDEX, Expr, Index, ceil_div, constant, index, mlir_type, round_up, select, unravel
from qpipe_passes.lower.gpu.block import THREADS, WARP, WIDEST, Registers, int32
from qpipe_passes.lower.gpu.weights import BAND, QUAD

_OWN = 40 << 10  # bytes for each thread
_QUEUE = 2 * SHARED_MEMORY // THREADS // 4  # words that one thread may have in flight
_MATRIX = 1024  # words for each operand of a warp's products
_TF32 = -1 << 13

# The emulator's memory holds the shared memory, a word that tells of faults, and then each thread's own.
FAULTS = SHARED_MEMORY
_THREADS = FAULTS + WIDEST
MEMORY = _THREADS + THREADS * _OWN


class EmulatedBlock(Block):
    def __init__(self, memory: ir.Value) -> None:
        # A size of 0 is never checked.
        self._words = Buffer(block=self, memory=memory, dtype=np.dtype(np.int32), size=0, alignment=1)
        self._faults, self._used = self._view(FAULTS, [2], np.int32), 0
        self._own_views = {size: self._view(_THREADS, [THREADS, _OWN // size], f"i{size}") for size in (1, 2, 4, 8)}
        self._addresses: dict[ir.Value, Expr] = {}
        self._homes: dict[ir.Value, threads.Get] = {}
        memref.store(int32(0).value, self._faults, [index(0).value])

    def _view(self, start: int, shape: list[int], dtype: DTypeLike) -> ir.Value:
        return memref.view(ir.MemRefType.get(shape, mlir_type(dtype)), self._words.memory, index(start).value, [])

    @contextmanager
    def each(self, blocks: Expr, memories: Sequence[ir.Value]) -> Iterator[None]:
        """Runs the code that is made inside it for every thread of every block."""
        for memory in memories:
            base, offset, *_ = memref.ExtractStridedMetadataOp(memory).results
            self._addresses[memory] = Expr(memref.extract_aligned_pointer_as_index(base), INDEX) + Expr(offset, INDEX)
        with for_(0, blocks) as number:
            self.number = int32(number)
            with for_(0, SHARED_MEMORY // 4, 4) as at:
                (self._words + at).write(constant(-1, np.int32, 4))
            thread = iree_ops.create(threads.THREAD, [], [mlir_type(np.int32)])
            self.thread = Expr(thread.result, np.dtype(np.int32))
            self._queue, self._counts = self._reserve(3 * _QUEUE), self._reserve(3)
            self._matrices = self._reserve(2 * _MATRIX)
            self._own(self._counts).write(constant(0, np.int32, 3))
            yield
        threads.run_as_block(thread, self._slot, self._homes)

    def _reserve(self, words: int) -> int:
        start, self._used = self._used, self._used + round_up(words, 2)
        if 4 * self._used > _OWN:
            raise MemoryError("the kernel has more values than an emulated thread has room for")
        return start

    def _own(self, start: int, thread: Expr | None = None) -> Buffer:
        return self._words + ((self.thread if thread is None else thread) * (_OWN // 4) + (_THREADS // 4 + start))

    def _slot(self, like: Expr) -> threads.Slot:
        """Scalars are by far the most, so they take as few ops as can be."""
        size = like.dtype.itemsize * (like.lanes or 1)
        start = self._reserve(ceil_div(size, 4))
        if like.lanes:
            return (
                lambda thread, value: self._own(start, thread).write(value),
                lambda thread: self._own(start, thread).read(size).view(like.dtype),
            )
        view, bits = self._own_views[size], np.dtype(f"i{size}")

        def place(thread: Expr) -> list[ir.Value]:
            return [thread.astype(INDEX).value, index(4 * start // size).value]

        def put(thread: Expr, value: Expr) -> None:
            memref.store(
                (value.view(bits) if like.dtype.kind == "f" else value.astype(bits)).value, view, place(thread)
            )

        def get(thread: Expr) -> Expr:
            stored = Expr(memref.load(view, place(thread)), bits)
            if like.dtype.kind == "b":
                return stored > 0
            return stored.view(like.dtype) if like.dtype.kind == "f" else stored.astype(like.dtype)

        return put, get

    def address(self, buffer: Buffer, size: int, alignment: int) -> list[ir.Value]:
        start = index(buffer.start)
        if isinstance(buffer.size, int) and not buffer.size:
            return [start.value]
        address = start + self._addresses.get(buffer.memory, 0)
        sound = (start <= buffer.size - size) & (address & alignment - 1).equals(0)
        memref.store(int32(1).value, self._faults, [sound.astype(np.uint8).astype(INDEX).value])  # word 1 is not read
        return [select(sound, start, 0).value]

    def shared(self, size: int) -> Buffer:
        if size > SHARED_MEMORY:
            raise MemoryError(f"a block has no {size} bytes of shared memory")
        return replace(self._words.view(np.int8), size=size, alignment=WIDEST)

    def barrier(self) -> None:
        iree_ops.create(threads.BARRIER)

    def fold(self, count: Index, initial: Registers, body: Callable[[Expr, Registers], Registers]) -> Registers:
        slots = [self._slot(each) for each in initial]

        def keep(values: Registers) -> None:
            for (put, _), value in zip(slots, values, strict=True):
                put(self.thread, value)

        def kept() -> Registers:
            values = [get(self.thread) for _, get in slots]
            self._homes.update((value.value, get) for value, (_, get) in zip(values, slots, strict=True))
            return values

        keep(initial)
        with for_(0, count.astype(INDEX) if isinstance(count, Expr) else count) as turn:
            keep(body(int32(turn), kept()))
        return kept()

    # A thread counts the words that it has queued, the words that have arrived, and its groups.

    def copy(self, source: Buffer, target: Buffer, size: int) -> None:
        counts, words = self._own(self._counts), source.read(size).view(np.int32)
        self.address(source, size, size)
        target.write(constant(-1, np.int8, size))
        queued, _, group = counts.load(0, 3)
        for word in range(size // 4):
            entry = [group, int32(target.start) // 4 + word, words.lane(word)]
            self._own(self._queue).store((queued + word) % _QUEUE * 3, entry)
        counts[0] = queued + size // 4

    def commit(self) -> None:
        counts = self._own(self._counts)
        counts[2] = counts[2] + 1

    def wait(self, pending: int) -> None:
        counts = self._own(self._counts)
        queued, arrived, groups = counts.load(0, 3)
        with for_(arrived.astype(INDEX), queued.astype(INDEX)) as number:
            group, at, word = self._own(self._queue).load(number % _QUEUE * 3, 3)

            def arrive() -> None:
                self._words[at], counts[1] = word, int32(number) + 1

            branch(group < groups - pending, arrive)

    def exchange(self, values: Registers, distance: int) -> Registers:
        slots = [self._slot(each) for each in values]
        for (put, _), value in zip(slots, values, strict=True):
            put(self.thread, value)
        iree_ops.create(threads.MEETING)
        return [get(self.thread ^ distance) for _, get in slots]

    def load_matrices(self, rows: Sequence[Buffer]) -> list[Registers]:
        start = self._reserve(4 * len(rows))
        for number, row in enumerate(rows):
            self._own(start + 4 * number).write(row.read(WIDEST))
        iree_ops.create(threads.MEETING)
        lanes = [(self.warp * WARP + self.lane // QUAD + matrix * BAND).astype(INDEX) for matrix in range(4)]
        words = [(self.lane % QUAD + (start + 4 * number)).astype(INDEX) for number in range(len(rows))]
        view, dtype = self._own_views[4], np.dtype(np.int32)
        return [[Expr(memref.load(view, [lane.value, word.value]), dtype) for lane in lanes] for word in words]

    def mma(
        self, mma: Mma, rows: Sequence[Registers], columns: Sequence[Registers], accumulators: Sequence[Registers]
    ) -> list[Registers]:
        """The warp lays its registers out as matrices, where the PTX manual puts them, and each lane takes its own."""
        group, place, length, height = self.lane // QUAD, self.lane % QUAD, QUAD * mma.words, BAND * mma.bands
        leader = self.warp * WARP
        left, right = self._matrices, self._matrices + _MATRIX
        if max(len(rows) * height, len(columns) * BAND) * length > _MATRIX:
            raise MemoryError("the emulated warp has no room for so many fragments")
        for matrix, fragments, bands in ((left, rows, mma.bands), (right, columns, 1)):
            own = (matrix + group * length + place).astype(INDEX)
            for number, fragment in enumerate(fragments):
                for register, word in enumerate(fragment):
                    at = own + ((number * bands + register % bands) * BAND * length + register // bands * QUAD)
                    memref.store(word.value, self._own_views[4], [leader.astype(INDEX).value, at.value])
        count = 2 * mma.bands
        totals = self._own(self._reserve(len(accumulators) * count)).view(mma.accumulator)
        totals.store(0, [each for fragment in accumulators for each in fragment])
        iree_ops.create(threads.MEETING)

        def numbers(line: Expr, dtype: str) -> Expr:
            words = (self._own(0, leader) + line).read(4 * length).view(np.int32)
            return (words & _TF32 if dtype == "float32" else words).view(dtype).astype(mma.accumulator)

        with for_(0, len(accumulators) * count) as turn:
            down, across, band, side = unravel(int32(turn), (len(rows), len(columns), mma.bands, 2))
            row, column = down * height + band * BAND + group, across * BAND + 2 * place + side
            products = numbers(left + row * length, mma.row_type) * numbers(right + column * length, mma.column_type)
            totals[turn] = totals[turn] + products.total()
        iree_ops.create(threads.MEETING)
        results = totals.load(0, len(accumulators) * count)
        return [results[at : at + count] for at in range(0, len(results), count)]
