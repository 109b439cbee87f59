"""Decodes affine codes of 2, 4 or 8 bits, with a scale for each block of each column."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qpipe_dialect.packing import pack
from qpipe_passes.lower.control import fold, for_
from qpipe_passes.lower.cpu.decoding import DecodingPanels, Scaling, pack_fields
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.cpu.panels import Accumulators
from qpipe_passes.lower.expr import Expr, Index, constant, fma, index, vector_of
from qpipe_passes.lower.tensor import Tensor


@dataclass(frozen=True)
class AffineScaling(Scaling):
    """With zero points. Step n of a run decodes to its code times `factors[n]`."""

    zero_points: Sequence[Expr]
    factors: Sequence[float]
    undoes: bool  # whether the weights make up for the factors, since the rows do not

    def weights(self, decoded: Expr, number: int, step: int) -> Expr:
        if self.undoes:
            return fma(decoded, 1 / self.factors[step], -self.zero_points[number]) * self.scales[number]
        return (decoded - self.zero_points[number] * self.factors[step]) * self.scales[number]

    def add(self, totals: Accumulators, partial: Accumulators, row_sum: Callable[[], Expr]) -> Accumulators:
        row, parts = row_sum(), zip(totals, partial, self.scales, self.zero_points, strict=True)
        return [fma(fma(zero, 0.0 - row, own), scale, total) for total, own, scale, zero in parts]


@dataclass(frozen=True)
class AffinePanels(DecodingPanels):
    """Each lane of a word holds a run of one column's codes, made unsigned.

    A code is masked where it lies, which saves a shift and leaves it a power of two too large. The rows are made
    that much smaller when they are loaded, and the sum of each block is put behind them for the zero points.
    """

    zero_point: int | None  # if all have the same
    plain_rows: bool = False

    @property
    def run(self) -> int:
        return 32 // self.bits

    @property
    def row_words(self) -> int:
        return self.steps + self.steps // self.block

    @property
    def factors(self) -> list[float]:
        """The top code is shifted down, or it would reach the sign."""
        return [*(2.0 ** (self.bits * number) for number in range(self.run - 1)), 1.0]

    def arrays(self, codes: np.ndarray, scales: np.ndarray, zero_points: np.ndarray) -> list[np.ndarray]:
        """From [group, column, depth] and [group, column, block]."""
        words = pack_fields(self.pack(codes).reshape(-1, self.run, self.width), self.bits, np.uint32)
        arrays = [words.reshape(-1), self.by_panel(scales).reshape(-1)]
        return arrays if self.zero_point is not None else [*arrays, pack(self.by_panel(zero_points), self.bits)]

    def for_plain_rows(self) -> "AffinePanels":
        return replace(self, plain_rows=True)

    def arrange(self, row: Buffer) -> None:
        lanes = math.gcd(self.block, 16)
        smaller = vector_of(np.resize(1 / np.array(self.factors, np.float32), lanes))
        with for_(0, self.steps // self.block) as block:

            def shrink(at: Expr, sums: list[Expr]) -> list[Expr]:
                values = row.load(block * self.block + at, lanes)
                row[block * self.block + at] = values * smaller
                return [sums[0] + values]

            row[self.steps + block] = fold(0, self.block, lanes, [constant(0, np.float32, lanes)], shrink)[0].total()

    def decode(self, buffers: Sequence[Buffer], panel: Expr, packed: Buffer) -> list[list[Expr]]:
        words = [packed.view(np.uint32).load(at, self.isa.lanes) for at in range(0, self.width, self.isa.lanes)]
        codes = [[word & (2**self.bits - 1) << self.bits * step for word in words] for step in range(self.run - 1)]
        codes.append([word >> 32 - self.bits for word in words])
        return [[code.view(np.int32).astype(np.float32) for code in step] for step in codes]

    def _zero_points(self, buffers: Sequence[Buffer], at: Expr) -> Expr:
        if self.zero_point is not None:
            return constant(self.zero_point, np.float32, self.isa.lanes)
        byte, shift = np.divmod(np.arange(self.isa.lanes, dtype=np.int32) * self.bits, 8)
        packed = buffers[2].load(at // (8 // self.bits), int(byte[-1]) + 1).shuffle(byte.tolist()).astype(np.int32)
        return (packed >> vector_of(shift) & 2**self.bits - 1).astype(np.float32)

    def scaled(self, buffers: Sequence[Buffer], panel: Expr, block: Expr) -> Scaling:
        starts = self.block_starts(panel, block)
        scales = [buffers[1].load(at, self.isa.lanes).astype(np.float32) for at in starts]
        return AffineScaling(scales, [self._zero_points(buffers, at) for at in starts], self.factors, self.plain_rows)

    def element(self, tensors: Sequence[Tensor], column: Index, step: Index) -> Expr:
        panel, lane, step, mask = column // self.width, column % self.width, index(step), 2**self.bits - 1
        word = tensors[0][(panel * self.steps + step) // self.run * self.width + lane,]
        code = word >> (step % self.run * self.bits).astype(np.uint32) & mask
        at = (panel * self.distinct_blocks + step // self.block) * self.width + lane
        zero_point = constant(self.zero_point or 0, np.uint32)
        if self.zero_point is None:
            byte = tensors[2][at // (8 // self.bits),].astype(np.uint32)
            zero_point = byte >> (at * self.bits % 8).astype(np.uint32) & mask
        return (code - zero_point).view(np.int32).astype(np.float32) * tensors[1][at,].astype(np.float32)
