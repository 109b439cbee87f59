"""Decodes indices into tables. Every vector of columns has one table, which is looked up in registers if it fits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_passes.lower.cpu.decoding import DecodingPanels, Scaling, field_at, pack_fields, run_length
from qpipe_passes.lower.cpu.fields import one_by_one
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.expr import INDEX, Expr, Index, intrinsic, select
from qpipe_passes.lower.microkernel import field_of
from qpipe_passes.lower.tensor import Tensor

PIECE = 16  # entries that one instruction looks up


def in_pieces(entries: int, indices: Expr, look_up: Callable[[int], Expr], first: int = 0) -> Expr:
    """Looks up each piece of a table, and picks among the results by the indices' upper bits."""
    if entries <= PIECE:
        return look_up(first)
    half, size = entries // 2, 8 * indices.dtype.itemsize
    upper = (indices << size - half.bit_length()).view(f"int{size}") < 0
    return select(upper, in_pieces(half, indices, look_up, first + half), in_pieces(half, indices, look_up, first))


@dataclass(frozen=True)
class TablePanels(DecodingPanels):
    """The buffers are the indices, the tables, the number of each vector's table, and the blocks' scales if any."""

    @property
    def span(self) -> int:
        """How many adjacent columns must have the same table."""
        return self.isa.lanes

    @property
    def entries(self) -> int:
        return max(PIECE, 2**self.bits)

    def _tables(self, tables: np.ndarray) -> np.ndarray:
        """A short table is repeated, so that stray bits above an index do no harm."""
        return np.tile(tables, self.entries // 2**self.bits)

    def _table(self, buffers: Sequence[Buffer], vector: Expr, size: int) -> Buffer:
        return buffers[1] + buffers[2][vector].astype(INDEX) * size

    def arrays(self, indices: np.ndarray, tables: np.ndarray) -> list[np.ndarray]:
        """The first two buffers, from [group, column, depth] and [table, entry]."""
        raise NotImplementedError

    def scaled(self, buffers: Sequence[Buffer], panel: Expr, block: Expr) -> Scaling | None:
        if not self.distinct_blocks:
            return None
        starts = self.block_starts(panel, block)
        return Scaling([buffers[3].load(at, self.isa.lanes).astype(np.float32) for at in starts])

    def _entry(self, tensors: Sequence[Tensor], table: Expr, step: Index, lane: Index) -> Expr:
        """What one index stands for. `step` counts through all panels."""
        raise NotImplementedError

    def element(self, tensors: Sequence[Tensor], column: Index, step: Index) -> Expr:
        panel, lane, table = column // self.width, column % self.width, tensors[2][column // self.isa.lanes,]
        entry = self._entry(tensors, table.astype(INDEX), panel * self.steps + step, lane).astype(np.float32)
        scale = tensors[3][(panel * self.distinct_blocks + step // self.block) * self.width + lane,]
        return entry * scale.astype(np.float32)


@dataclass(frozen=True)
class WordTablePanels(TablePanels):
    """Each lane of a word holds a run of one column's indices. AVX-512 looks up 16 floats with one `vpermps`."""

    @property
    def run(self) -> int:
        return run_length(self.bits, 32)

    def arrays(self, indices: np.ndarray, tables: np.ndarray) -> list[np.ndarray]:
        words = pack_fields(self.pack(indices).reshape(-1, self.run, self.width), self.bits, np.uint32)
        return [words.reshape(-1), self._tables(tables).reshape(-1)]

    def _entry(self, tensors: Sequence[Tensor], table: Expr, step: Index, lane: Index) -> Expr:
        return tensors[1][table * self.entries + field_of(tensors[0], step, self.bits, lane, self.width).astype(INDEX),]

    def _look_up(self, table: Buffer, indices: Expr) -> Expr:
        if self.isa.lanes != PIECE:
            return one_by_one(table, indices & self.entries - 1).astype(np.float32)

        def piece(first: int) -> Expr:
            if self.isa.plain:
                return one_by_one(table + first, indices & PIECE - 1).astype(np.float32)
            operands = [table.load(first, PIECE).astype(np.float32), indices]
            return intrinsic("llvm.x86.avx512.permvar.sf.512", operands, np.float32, PIECE)

        return in_pieces(self.entries, indices, piece)

    def decode(self, buffers: Sequence[Buffer], panel: Expr, packed: Buffer) -> list[list[Expr]]:
        columns = []
        for number in range(self.vectors):
            table = self._table(buffers, panel * self.vectors + number, self.entries)
            starts = range(number * self.isa.lanes, self.run * self.bits // 32 * self.width, self.width)
            words = [packed.view(np.uint32).load(at, self.isa.lanes) for at in starts]
            columns.append([self._look_up(table, field_at(words, step, self.bits)) for step in range(self.run)])
        return [list(step) for step in zip(*columns, strict=True)]


def _interleaved(low: Expr, high: Expr) -> list[Expr]:
    """Joins lanes into ones of twice the size, as AVX2 does it: within each half of a register."""
    lanes, wider = low.lanes or 0, f"uint{16 * low.dtype.itemsize}"
    quarter = lanes // 4
    picks = ([half + start + at for half in (0, 2 * quarter) for at in range(quarter)] for start in (0, quarter))
    return [low.shuffle([lane + side for lane in pick for side in (0, lanes)], high).view(wider) for pick in picks]


@dataclass(frozen=True)
class ByteTablePanels(TablePanels):
    """For AVX2, whose fast look-up, `vpshufb`, is of bytes: one for each byte of an entry, 32 indices at a time.

    A panel has 16 columns and one table, so 32 indices are two steps.
    """

    entry_bytes: int

    @property
    def span(self) -> int:
        return self.width

    @property
    def run(self) -> int:
        return 2 * run_length(self.bits, 8)

    def arrays(self, indices: np.ndarray, tables: np.ndarray) -> list[np.ndarray]:
        order = np.arange(32)  # where `decode` takes each weight from
        if self.entry_bytes == 4:
            order = order.reshape(4, 2, 4).transpose(1, 0, 2).reshape(-1)
        packed = pack_fields(self.pack(indices).reshape(-1, self.run // 2, 32)[..., order], self.bits, np.uint8)
        planes = self._tables(tables).view(np.uint8).reshape(len(tables), self.entries, -1).transpose(0, 2, 1)
        return [packed.reshape(-1), planes.reshape(-1)]

    def _entry(self, tensors: Sequence[Tensor], table: Expr, step: Index, lane: Index) -> Expr:
        place = step % 2 * self.width + lane
        if self.entry_bytes == 4:  # undoes the order of `arrays`
            place = place % 8 // 4 * 16 + place // 8 * 4 + place % 4
        first = table * self.entries * self.entry_bytes
        first = first + field_of(tensors[0], step // 2, self.bits, place, 32).astype(INDEX)
        low, *rest = (
            tensors[1][first + byte * self.entries,].astype(f"u{self.entry_bytes}") << 8 * byte
            for byte in range(self.entry_bytes)
        )
        return sum(rest, low).view(f"f{self.entry_bytes}")

    def _plane(self, table: Buffer, indices: Expr) -> Expr:
        low = indices & PIECE - 1

        def piece(first: int) -> Expr:
            if self.isa.plain:
                return one_by_one(table + first, low)
            both_halves = table.load(first, PIECE).shuffle([*range(PIECE)] * 2)
            return intrinsic("llvm.x86.avx2.pshuf.b", [both_halves, low], np.uint8, 32)

        return in_pieces(self.entries, indices, piece)

    def decode(self, buffers: Sequence[Buffer], panel: Expr, packed: Buffer) -> list[list[Expr]]:
        table = self._table(buffers, panel * self.vectors, self.entries * self.entry_bytes)
        containers, steps = [packed.load(at, 32) for at in range(0, 2 * self.run * self.bits, 32)], []
        for number in range(self.run // 2):
            indices = field_at(containers, number, self.bits)
            planes = [self._plane(table + byte * self.entries, indices) for byte in range(self.entry_bytes)]
            pairs = _interleaved(*planes[:2])
            if self.entry_bytes == 2:
                halves = [pair.view(np.float16).shuffle(range(at, at + 8)) for at in (0, 8) for pair in pairs]
                vectors = [half.astype(np.float32) for half in halves]
            else:
                joined = map(_interleaved, pairs, _interleaved(*planes[2:]))
                vectors = [vector.view(np.float32) for two in joined for vector in two]
            steps += [vectors[:2], vectors[2:]]
        return steps
