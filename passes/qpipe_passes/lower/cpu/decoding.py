"""Panels that stay compressed in memory, and are decoded by the kernel.

With few rows the time goes into reading weights, so they are decoded in registers, on their way into the products.
With many, each panel is decoded once into scratch memory, and the float loop runs on that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qpipe_passes.lower.control import fold, for_
from qpipe_passes.lower.cpu.memory import CACHE_LINE, Buffer
from qpipe_passes.lower.cpu.panels import AHEAD, Accumulators, Panels, Tile
from qpipe_passes.lower.expr import Expr, Index, constant, fma

_CHAINS = 8  # independent accumulators that keep the multipliers busy


def run_length(bits: int, container: int) -> int:
    """The fewest fields that fill whole containers."""
    return container // math.gcd(container, bits)


def pack_fields(fields: np.ndarray, bits: int, dtype: type) -> np.ndarray:
    """[..., run, lane] into [..., container, lane]: each lane is a stream of bits of its own."""
    size = 8 * np.dtype(dtype).itemsize
    packed: np.ndarray = np.zeros((*fields.shape[:-2], fields.shape[-2] * bits // size, fields.shape[-1]), dtype)
    for number in range(fields.shape[-2]):
        at, shift = divmod(number * bits, size)
        field: np.ndarray = fields[..., number, :].astype(dtype)
        packed[..., at, :] |= field << shift
        if shift + bits > size:
            packed[..., at + 1, :] |= field >> size - shift
    return packed


def field_at(containers: Sequence[Expr], number: int, bits: int) -> Expr:
    """One field of a run, at the bottom of each lane. The bits above it are not cleared."""
    size = 8 * containers[0].dtype.itemsize
    at, shift = divmod(number * bits, size)
    field = containers[at] >> shift
    return field | containers[at + 1] << size - shift if shift + bits > size else field


@dataclass(frozen=True)
class DecodingPanels(Panels):
    """The depth is a whole number of blocks, and a block a whole number of runs. The first buffer holds the runs."""

    decodes: ClassVar[bool] = True

    bits: int
    block: int
    distinct_blocks: int  # that have scales. A convolution's taps share them

    @property
    def run(self) -> int:
        """How many steps are decoded together."""
        raise NotImplementedError

    def decode(self, buffers: Sequence[Buffer], panel: Expr, packed: Buffer) -> list[list[Expr]]:
        """The vectors of each step of the run that starts at `packed`."""
        raise NotImplementedError

    def scaled(self, buffers: Sequence[Buffer], panel: Expr, block: Expr) -> "Scaling | None":
        """What turns a block's decoded vectors into weights, if they are not that already."""
        return None

    def block_starts(self, panel: Expr, block: Expr) -> list[Expr]:
        """Where each vector's parameters lie, in [panel, block, column]."""
        first = (panel * self.distinct_blocks + block % self.distinct_blocks) * self.width
        return [first + at for at in range(0, self.width, self.isa.lanes)]

    @property
    def scratch(self) -> int:
        return 4 * self.steps * self.width

    def for_plain_rows(self) -> Panels:
        return self

    def _run_at(self, buffers: Sequence[Buffer], panel: Expr, step: Index) -> list[list[Expr]]:
        size = self.run * self.width * self.bits // 8
        packed = buffers[0].view(np.uint8) + (panel * self.steps + step) // self.run * size
        for line in range(0, size, CACHE_LINE):
            packed.prefetch(AHEAD + line, level=1)
        return self.decode(buffers, panel, packed)

    def prepare(self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer) -> None:
        with for_(0, self.steps // self.block) as block:
            scaling = self.scaled(buffers, panel, block)
            with for_(0, self.block, self.run) as first:
                step = block * self.block + first
                for offset, vectors in enumerate(self._run_at(buffers, panel, step)):
                    for number, vector in enumerate(vectors):
                        weights = scaling.weights(vector, number, offset) if scaling else vector
                        scratch.view(np.float32)[(step + offset) * self.width + number * self.isa.lanes] = weights

    def accumulate(
        self, buffers: Sequence[Buffer], panel: Expr, scratch: Buffer, tile: Tile, number: Expr, tiles: Index
    ) -> Accumulators:
        return self.multiply(scratch.view(np.float32), tile, None, 0)

    def accumulate_row(self, buffers: Sequence[Buffer], panel: Expr, tile: Tile) -> Accumulators:
        [row] = tile.rows(0)
        zero, chains = constant(0, np.float32, self.isa.lanes), max(1, _CHAINS // self.vectors)
        stride = self.run * math.gcd(self.block // self.run, max(1, 32 // self.run))

        def add_block(block: Expr, totals: Accumulators) -> Accumulators:
            def add_runs(first: Expr, partial: Accumulators) -> Accumulators:
                for start in range(0, stride, self.run):
                    step = block * self.block + first + start
                    for offset, vectors in enumerate(self._run_at(buffers, panel, step)):
                        x, chain = row[step + offset].broadcast(self.isa.lanes), (start + offset) % chains
                        for number, vector in enumerate(vectors):
                            partial[number * chains + chain] = fma(vector, x, partial[number * chains + chain])
                return partial

            partial = fold(0, self.block, stride, [zero] * (chains * self.vectors), add_runs)
            joined = [sum(partial[at + 1 : at + chains], partial[at]) for at in range(0, len(partial), chains)]
            scaling = self.scaled(buffers, panel, block)
            return scaling.add(totals, joined, lambda: row[self.steps + block]) if scaling else joined

        return fold(0, self.steps // self.block, 1, [zero] * self.vectors, add_block)


@dataclass(frozen=True)
class Scaling:
    """One block's scales, for each vector."""

    scales: Sequence[Expr]

    def weights(self, decoded: Expr, number: int, step: int) -> Expr:
        """From a vector of that step of a run."""
        return decoded * self.scales[number]

    def add(self, totals: Accumulators, partial: Accumulators, row_sum: Callable[[], Expr]) -> Accumulators:
        """Adds the accumulators of one block. `row_sum` reads what `arrange` has put behind the row for it."""
        return [fma(own, scale, total) for total, own, scale in zip(totals, partial, self.scales, strict=True)]
