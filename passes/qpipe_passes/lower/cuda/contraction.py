"""The kernel for matmul and convolution: a loader, packed weights, the tensor cores, and an epilogue.

A block makes one tile of the result. Its threads copy rows and weights into a ring of stages in shared memory, a few
steps ahead of the warps that multiply them. The accumulators then pass through shared memory too, so that each thread
ends with adjacent columns, and the epilogue is a short loop with wide accesses.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from qpipe_passes.lower import epilogue
from qpipe_passes.lower.control import branch, for_
from qpipe_passes.lower.cuda import products
from qpipe_passes.lower.cuda.architectures import SHARED_MEMORY, Architecture, Mma
from qpipe_passes.lower.cuda.block import Block, Buffer
from qpipe_passes.lower.cuda.copies import copy_rows, start_copies
from qpipe_passes.lower.cuda.products import Accumulators
from qpipe_passes.lower.cuda.tiling import TILE_ROWS, Tiling
from qpipe_passes.lower.expr import Expr, Index, ceil_div, constant, fma, minimum, unravel
from qpipe_passes.lower.gpu.block import THREADS, WIDEST, Registers, chunks, int32
from qpipe_passes.lower.gpu.contraction import ContractionKernel, Thread
from qpipe_passes.lower.gpu.loader import Place
from qpipe_passes.lower.gpu.weights import BAND, QUAD, STEP

_MOST_STAGES = 4
_ROWS_AT_ONCE = 4  # in the epilogue, so that the waits for their residuals overlap


def _swizzled(row: Expr, part: Expr) -> Expr:
    """Where a row keeps that part of its step. The same part of eight rows then lies in all the banks."""
    return (part ^ row // 2 % QUAD) * WIDEST


@dataclass(frozen=True)
class MmaContraction(ContractionKernel[Tiling]):
    isa: Architecture
    mma: Mma

    @property
    def turns(self) -> int:
        return int(ceil_div(self.plan.weights.steps, self.tiling.warps_deep))

    @property
    def row_bytes(self) -> int:
        """A stage is [deep warp, row, step], then [deep warp, band of columns, record]."""
        return self.tiling.warps_deep * self.tiling.rows * STEP

    @property
    def stage_bytes(self) -> int:
        return self.row_bytes + self.tiling.warps_deep * self.tiling.columns // BAND * self.plan.weights.record

    @property
    def stages(self) -> int:
        return min(SHARED_MEMORY // self.stage_bytes, self.turns + 1, _MOST_STAGES if self.isa.copies_async else 2)

    @property
    def pitch(self) -> int:
        """Of shared accumulators. The spare band spreads rows over the banks, and holds each row's sum."""
        return self.tiling.columns + BAND

    def emit(self, block: Block, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        staged_bytes = 4 * self.tiling.warps_deep * self.tiling.warps_down * TILE_ROWS * self.pitch
        shared = block.shared(max(self.stages * self.stage_bytes, staged_bytes))
        thread = _Thread(self, block, shared, inputs, outputs[0])
        thread.finish(thread.multiply())


class _Thread(Thread[Buffer]):
    def __init__(
        self, kernel: MmaContraction, block: Block, shared: Buffer, inputs: list[Buffer], result: Buffer
    ) -> None:
        super().__init__(kernel, block, inputs, result)
        self.kernel, self.tiling, self.block, self.shared, tiling = kernel, kernel.tiling, block, shared, kernel.tiling
        self.deep, self.down, self.across = unravel(block.warp, (0, tiling.warps_down, tiling.warps_across))
        # A thread copies the same 16 bytes of several rows.
        self.rows_apart = THREADS // QUAD // tiling.warps_deep
        self.copier = unravel(block.thread, (0, self.rows_apart, QUAD))
        self.patches = [self.patch(self.copier[1] + row) for row in range(0, tiling.rows, self.rows_apart)]

    def _band(self, band: Index) -> Expr:
        """Its number among all bands of weights. A short last tile repeats its last one."""
        bands = self.plan.weights.bands
        return self.group * bands + minimum(self.left // BAND + band, bands - 1)

    def _step(self, turn: Index, deep: Expr) -> Expr:
        """A step past the end repeats the last one's weights, and its rows are zeros."""
        return int32(minimum(deep + turn * self.tiling.warps_deep, self.plan.weights.steps - 1))

    def _stage(self, turn: Expr) -> Buffer:
        return self.shared + turn % self.kernel.stages * self.kernel.stage_bytes

    def _copy_rows(self, turn: Expr, stage: Buffer) -> None:
        kernel, (deep, row, part) = self.kernel, self.copier
        own, step = stage + ((deep * self.tiling.rows + row) * STEP + _swizzled(row, part)), self.plan.weights.step
        targets = [(own + each * STEP).view(self.source.dtype) for each in range(0, self.tiling.rows, self.rows_apart)]
        at = (turn * self.tiling.warps_deep + deep) * step + part * (step // QUAD)
        ragged = kernel.turns * self.tiling.warps_deep * step > self.plan.loader.depth
        copy_rows(kernel.isa, self.plan.loader, self.source, self.patches, targets, at, ragged)

    def _copy_weights(self, turn: Expr, stage: Buffer) -> None:
        kernel, weights = self.kernel, self.plan.weights
        shape = (self.tiling.warps_deep, self.tiling.columns // BAND, weights.record // WIDEST)
        whole, rest = divmod(math.prod(shape), THREADS)

        def copy(*rounds: int) -> None:
            places, targets = [], []
            for chunk in (self.block.thread + number * THREADS for number in rounds):
                deep, band, part = unravel(chunk, shape)
                offset = (self._band(band) * weights.steps + self._step(turn, deep)) * shape[2] + part
                places.append(Place(offset))
                targets.append(stage + kernel.row_bytes + chunk * WIDEST)
            start_copies(kernel.isa, self.weights[0].view(f"V{WIDEST}"), places, targets, WIDEST)

        copy(*range(whole))
        branch(rest > 0 and self.block.thread < rest, lambda: copy(whole))

    def _fetch(self, turn: Expr) -> None:
        def copy() -> None:
            self._copy_rows(turn, self._stage(turn))
            self._copy_weights(turn, self._stage(turn))

        branch(turn < self.kernel.turns, copy)
        if self.kernel.isa.copies_async:
            self.block.commit()  # an empty group too, so that the count of those in flight stays the same

    def _parameters(self, turn: Index) -> list[Registers]:
        bands = (self._band(self.across * self.tiling.across + band) for band in range(self.tiling.across))
        step = self._step(turn, self.deep)
        return [self.plan.weights.parameters(self.weights, self.block.lane, band, step) for band in bands]

    def _load_rows(self, stage: Buffer) -> list[Registers]:
        """For each band, the lane's word of each quarter of the step, in the registers where `mma` wants them."""
        tiling, row, half = self.tiling, self.block.lane % TILE_ROWS, self.block.lane // TILE_ROWS
        own = stage + ((self.deep * tiling.warps_down + self.down) * tiling.down * TILE_ROWS + row) * STEP
        halves = [own + _swizzled(row, half + first) for first in (0, 2)]
        loaded = self.block.load_matrices(
            [each + tile * TILE_ROWS * STEP for tile in range(tiling.down) for each in halves]
        )
        return [(low + high)[band::2] for low, high in zip(loaded[::2], loaded[1::2], strict=True) for band in (0, 1)]

    def _add_products(self, stage: Buffer, parameters: list[Registers], acc: Accumulators) -> Accumulators:
        kernel, tiling, lane, weights = self.kernel, self.tiling, self.block.lane, self.plan.weights
        rows = self._load_rows(stage)
        first = (self.deep * tiling.warps_across + self.across) * tiling.across
        records = stage + kernel.row_bytes + first * weights.record
        columns = [
            weights.decode(self.weights, lane, records + band * weights.record, each)
            for band, each in enumerate(parameters)
        ]
        if self.source.dtype != np.float32:
            ones = [[constant(0x01010101, np.int32)] * 4] * self.sums_rows
            return products.multiply(self.block, kernel.mma, rows, columns + ones, acc)
        rows = [[word.view(np.float32) for word in band] for band in rows]
        added = products.multiply_float32(self.block, kernel.mma, rows, columns, columns_fit=weights.fits_tf32)
        scales = [scale for each in parameters for scale in weights.scales(each) or (None, None)]
        return [
            [
                old + new if scale is None else fma(new, scale, old)
                for old, new, scale in zip(*pair, scales, strict=True)
            ]
            for pair in zip(acc, added, strict=True)
        ]

    def multiply(self) -> Accumulators:
        ahead, bands, across = self.kernel.stages - 1, 2 * self.tiling.down, self.tiling.across
        width = 2 * (across + self.sums_rows)
        with for_(0, ahead) as turn:
            self._fetch(int32(turn))

        def flat(*parts: list[Registers]) -> Registers:
            return [value for part in parts for registers in part for value in registers]

        def advance(turn: Expr, carried: Registers) -> Registers:
            acc, rest = chunks(carried[: bands * width], width), carried[bands * width :]
            if self.kernel.isa.copies_async:
                self.block.wait(ahead - 1)
            # Past it, this turn's stage has arrived from all threads, and none still reads the last turn's.
            self.block.barrier()
            self._fetch(turn + ahead)
            following, parameters = (
                self._parameters(turn + 1),
                chunks(rest, len(rest) // across) if rest else [[]] * across,
            )
            return flat(self._add_products(self._stage(turn), parameters, acc), following)

        initial = flat(products.zeros(self.kernel.mma, bands, width // 2), self._parameters(0))
        return chunks(self.block.fold(self.kernel.turns, initial, advance)[: bands * width], width)

    @property
    def _staged(self) -> Buffer:
        """[deep warp, row, column], for one tile of each warp at a time."""
        return self.shared.view(self.kernel.mma.accumulator)

    def _share(self, acc: Accumulators) -> None:
        tiling, pitch, lane = self.tiling, self.kernel.pitch, self.block.lane
        row = (self.deep * tiling.warps_down + self.down) * TILE_ROWS + lane // QUAD
        own = self._staged + (row * pitch + 2 * (lane % QUAD))
        first = own + self.across * tiling.across * BAND
        for band, registers in enumerate(acc):
            for at, pair in enumerate(chunks(registers, 2)):
                (first + at * BAND if at < tiling.across else own + tiling.columns).store(band * BAND * pitch, pair)

    def _total(self, row: Expr, column: Index, count: int) -> Registers:
        own, apart = (
            self._staged + (row * self.kernel.pitch + column),
            self.tiling.warps_down * TILE_ROWS * self.kernel.pitch,
        )
        parts = [own.load(deep * apart, count) for deep in range(self.tiling.warps_deep)]
        return [sum(rest, first) for first, *rest in zip(*parts, strict=True)]

    def finish(self, acc: Accumulators) -> None:
        tiling, columns, result = self.tiling, self.plan.weights.columns, self.result
        width, height = math.gcd(4, columns), tiling.warps_down * TILE_ROWS
        apart = THREADS * width // tiling.columns
        first, column = unravel(self.block.thread * width, (0, tiling.columns))
        channel = self.group * columns + minimum(self.left + column, columns - width)
        vectors = {extra: extra.load_widened(channel, width) for extra in self.extras if len(extra.shape) == 1}

        def write(tile: Expr, places: list[Expr]) -> None:
            rows = [self.top + (at // TILE_ROWS * tiling.down + tile) * TILE_ROWS + at % TILE_ROWS for at in places]
            loaded = []
            for row in (minimum(row, self.rows - 1) for row in rows):
                at = row * result.shape[-1] + channel
                operands = [vectors.get(extra) or extra.load_widened(at, width) for extra in self.extras]
                loaded.append((at, operands, epilogue.row_parameters(self.run_time, result, row)))
            for place, row, (at, operands, of_row) in zip(places, rows, loaded, strict=True):
                if self.sums_rows:
                    [of_row[epilogue.ADD_ROW_SUMS]] = self._total(place, tiling.columns, 1)
                values = self.finished(self._total(place, column, width), operands, of_row)
                branch(row < self.rows, functools.partial(result.store, at, values))

        def write_tile(tile: Expr) -> None:
            with for_(0, height, apart * _ROWS_AT_ONCE) as start:
                write(tile, [int32(start) + first + row for row in range(0, min(height, apart * _ROWS_AT_ONCE), apart)])

        with for_(0, tiling.down) as turn:
            tile = int32(turn)
            self.block.barrier()
            for number in range(tiling.down):
                branch(tile.equals(number), functools.partial(self._share, acc[2 * number : 2 * number + 2]))
            self.block.barrier()
            branch((self.left + column < columns) & (first < height), lambda: write_tile(tile))
