"""The kernel for matmul and convolution: a loader, packed weights, dot products, and an epilogue.

It works on words, which hold one float or four codes. A step along the depth has four parts of four words. With many
rows, a block puts each step of its rows and of its decoded weights into shared memory, and each thread multiplies a few
of each. With few rows no weight is needed twice, so each thread reads its own, and the threads split the depth.
In software, each thread reads its own too, for a far larger tile.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_passes.lower import epilogue
from qpipe_passes.lower.control import branch, fold
from qpipe_passes.lower.expr import Expr, Index, constant, fma, minimum, select, unravel
from qpipe_passes.lower.gpu.block import THREADS, Registers, as_index, chunks, int32
from qpipe_passes.lower.gpu.contraction import ContractionKernel, Thread
from qpipe_passes.lower.gpu.loader import Patch
from qpipe_passes.lower.gpu.weights import BAND
from qpipe_passes.lower.vulkan.block import Block, Buffer, dot, words_of
from qpipe_passes.lower.vulkan.tiling import Tiling

_PARTS = 4  # of a step
_WORDS = 4  # of a part
_RUN = 4  # adjacent columns of a thread


@dataclass(frozen=True)
class DotContraction(ContractionKernel[Tiling]):
    @property
    def threads(self) -> int:
        return self.tiling.threads

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        thread, tiling = _Thread(self, block, inputs, outputs[0]), self.tiling
        if tiling.deep > 1:
            thread.finish_sums(thread.multiply_steps())
        else:
            thread.finish_rows(thread.multiply_shared() if tiling.shares else thread.multiply_parts())


class _Thread(Thread[Buffer]):
    """Its accumulators run row by row. Each row's end with the sum of its codes, if the epilogue needs that."""

    def __init__(self, kernel: DotContraction, block: Block, inputs: list[Buffer], result: Buffer) -> None:
        super().__init__(kernel, block, inputs, result)
        self.tiling, self.block, self.layout = kernel.tiling, block, self.plan.weights
        self.deep, self.down, self.across = unravel(block.thread, (0, self.tiling.down, self.tiling.across))
        self.is_float = self.layout.row_type.kind == "f"
        self.dtype = np.dtype(np.float32 if self.is_float else np.int32)
        self.row_word = np.dtype(f"{self.layout.row_type.kind}4")  # its sign picks the dot product
        self.pitch = self.tiling.width + self.sums_rows

    def _zeros(self, rows: int) -> Registers:
        return [constant(0, self.dtype)] * (rows * self.pitch)

    def _column(self, across: Expr, number: Index) -> Expr:
        """Of the group. Neighbours have adjacent runs of columns, so that they store side by side."""
        return self.left + (across + number // _RUN * self.tiling.across) * _RUN + number % _RUN

    def _weights(self, column: Expr, step: Expr, first: Index = 0, parts: int = _PARTS) -> list[Registers]:
        """So many parts. A short last tile repeats its last column."""
        column = minimum(column, self.layout.columns - 1)
        band = self.group * self.layout.bands + column // BAND
        return chunks(
            self.layout.column(self.weights, band, step, column % BAND, first * _WORDS, parts * _WORDS), _WORDS
        )

    def _rows(self, patches: Sequence[Patch], step: Expr, part: Index) -> list[Registers]:
        """One part of each patch."""
        loader, source, length = self.plan.loader, self.source, self.layout.step // _PARTS
        run, ragged = min(loader.run(source), length), self.layout.steps * self.layout.step > loader.depth
        dtype = source.dtype if self.is_float else np.dtype(f"u{min(run, 4)}")
        rows: list[Registers] = [[] for _ in patches]
        for first in range(0, length, run):
            places = loader.places(source, patches, step * self.layout.step + part * length + first, ragged=ragged)
            for row, place in zip(rows, places, strict=True):
                row += place.load(source, run * source.dtype.itemsize // dtype.itemsize, dtype)
        if self.is_float:
            return [[each.astype(np.float32) for each in row] for row in rows]
        return [[self._recoded(word) for word in words_of(row, np.dtype(np.uint32))] for row in rows]

    def _recoded(self, word: Expr) -> Expr:
        """Between int8 and uint8, each code moves by 128."""
        return (word if self.source.dtype == self.layout.row_type else word ^ 0x80808080).view(self.row_word)

    def _add_products(self, rows: list[Registers], columns: list[Registers], acc: Registers) -> Registers:
        if self.sums_rows:
            columns = [*columns, [constant(0x01010101, np.int32)] * _WORDS]
        pairs, totals = ((row, column) for row in rows for column in columns), []
        for (row, column), total in zip(pairs, acc, strict=True):
            for left, right in zip(row, column, strict=True):
                total = fma(left, right, total) if self.is_float else total + dot(right, left)
            totals.append(total)
        return totals

    def multiply_shared(self) -> Registers:
        tiling, block, first_row = self.tiling, self.block, self.down * self.tiling.height
        rows = block.shared(tiling.rows * _PARTS, self.row_word)  # [row, part]
        columns = block.shared(tiling.columns * _PARTS, self.dtype)  # [part, column of a thread, thread]
        copied = range(0, tiling.rows, THREADS // _PARTS)
        patches = [self.patch(block.thread // _PARTS + row) for row in copied]
        decoded = self._column(block.thread % tiling.across, block.thread // tiling.across)
        parts: Index = _PARTS
        if isinstance(self.rows, Expr):  # the tile may be far too tall
            parts = select(self.top + first_row < self.rows, int32(_PARTS), 0)

        def decode(step: Expr) -> None:
            for part, words in enumerate(self._weights(decoded, step)):
                columns[block.thread + part * tiling.columns] = words

        def multiply(part: Expr, acc: Registers) -> Registers:
            left, right = first_row * _PARTS + part, part * tiling.columns + self.across
            return self._add_products(
                [rows[left + row * _PARTS] for row in range(tiling.height)],
                [columns[right + column * tiling.across] for column in range(tiling.width)],
                acc,
            )

        def advance(step: Expr, acc: Registers) -> Registers:
            loaded = self._rows(patches, step, block.thread % _PARTS)
            branch(tiling.columns == THREADS or block.thread < tiling.columns, lambda: decode(step))
            for row, words in zip(copied, loaded, strict=True):
                rows[block.thread + row * _PARTS] = words
            block.barrier()
            acc = block.fold(parts, acc, multiply)
            block.barrier()
            return acc

        return block.fold(self.layout.steps, self._zeros(tiling.height), advance)

    def multiply_parts(self) -> Registers:
        tiling = self.tiling
        patches = [self.patch(self.down * tiling.height + row) for row in range(tiling.height)]

        def advance(turn: Expr, acc: Registers) -> Registers:
            step, part = unravel(turn, (0, _PARTS))
            columns = [self._weights(self._column(self.across, at), step, part, 1)[0] for at in range(tiling.width)]
            return self._add_products(self._rows(patches, step, part), columns, acc)

        return self.block.fold(self.layout.steps * _PARTS, self._zeros(tiling.height), advance)

    def multiply_steps(self) -> Registers:
        tiling = self.tiling
        patches = [self.patch(row) for row in range(tiling.height)]

        def advance(turn: Expr, acc: Registers) -> Registers:
            step = int32(turn)
            columns = [self._weights(self._column(self.across, number), step) for number in range(tiling.width)]
            for part in range(_PARTS):
                acc = self._add_products(self._rows(patches, step, part), [each[part] for each in columns], acc)
            return acc

        return fold(as_index(self.deep), self.layout.steps, tiling.deep, self._zeros(tiling.height), advance)

    def _writer(self) -> Callable[[Expr, Registers], None]:
        """What writes one row from its accumulators. The operands that all rows share are loaded now."""
        columns, result = self.layout.columns, self.result
        width = math.gcd(_RUN, columns)
        starts = {first: self._column(self.across, first) for first in range(0, self.tiling.width, width)}
        channels = {first: self.group * columns + minimum(column, columns - width) for first, column in starts.items()}
        vectors = {
            (extra, first): extra.load_widened(channel, width)
            for extra in self.extras
            for first, channel in channels.items()
            if len(extra.shape) == 1
        }
        # The zeros past the depth have been recoded too.
        moved = 0 if self.source.dtype == self.layout.row_type else 128 if self.source.dtype == np.uint8 else -128
        surplus = (self.layout.steps * self.layout.step - self.layout.depth) * moved

        def write(row: Expr, acc: Registers) -> None:
            of_row = epilogue.row_parameters(self.run_time, result, row)
            if self.sums_rows:
                of_row[epilogue.ADD_ROW_SUMS] = acc[-1] + surplus
            for first, channel in channels.items():
                at = row * result.shape[-1] + channel
                operands = [vectors.get((extra, first)) or extra.load_widened(at, width) for extra in self.extras]
                values = self.finished(acc[first : first + width], operands, of_row)
                is_inside = columns % self.tiling.columns == 0 or starts[first] < columns
                branch(is_inside, functools.partial(result.store, at, values))

        return lambda row, acc: branch(row < self.rows, lambda: write(row, acc))

    def finish_rows(self, acc: Registers) -> None:
        """The accumulators move up a row in each turn, so that the epilogue's code is there for one row only."""
        write, first = self._writer(), self.top + self.down * self.tiling.height

        def advance(row: Expr, rest: Registers) -> Registers:
            write(first + row, rest[: self.pitch])
            return rest[self.pitch :] + rest[-self.pitch :]

        self.block.fold(self.tiling.height, acc, advance)

    def finish_sums(self, acc: Registers) -> None:
        """The threads of the first depths each add up one row."""
        tiling, block = self.tiling, self.block
        arrays = [block.shared(tiling.height * THREADS, self.dtype, len(each)) for each in chunks(acc[: self.pitch], 4)]
        for row, own in enumerate(chunks(acc, self.pitch)):
            for array, words in zip(arrays, chunks(own, 4), strict=True):
                array[block.thread + row * THREADS] = words
        block.barrier()

        def add(deep: Expr, totals: Registers) -> Registers:
            slot = self.deep * THREADS + deep * tiling.across + self.across
            terms = (word for array in arrays for word in array[slot])
            return [total + term for total, term in zip(totals, terms, strict=True)]

        def finish() -> None:
            self._writer()(self.top + self.deep, block.fold(tiling.deep, self._zeros(1), add))

        branch(self.deep < tiling.height, finish)
