"""Loaders make each row's patch of the input ready for the dot product.

Padding, strides, dilation and groups all end here, so the multiplying loop sees plain runs of memory.
"""

import math
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Window
from qpipe_passes.lower.contraction import as_type
from qpipe_passes.lower.control import branch, for_
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.expr import Expr, Index, constant, index, select, unravel, vector_of


@dataclass(frozen=True)
class Loader:
    window: Window | None
    groups: int
    depth: int
    width: int  # of a vector, in bytes

    @property
    def taps(self) -> int:
        return math.prod(self.window.sizes) if self.window else 1

    @property
    def channels(self) -> int:
        return self.depth // self.taps

    @property
    def pads(self) -> bool:
        return self.window is not None and any(self.window.before + self.window.after)

    def write(self, target: Buffer, length: int, source: Buffer | None, fill: Index = 0) -> None:
        """Copies or fills `length` elements. The last vector overlaps the one before, so that none is partial."""
        lanes = min(self.width // target.dtype.itemsize, 1 << length.bit_length() - 1)

        def move(at: Index) -> None:
            if source is None:
                target[at] = fill.broadcast(lanes) if isinstance(fill, Expr) else constant(fill, target.dtype, lanes)
                return
            target[at] = as_type(source.load(at, lanes), target.dtype)

        whole = length - length % lanes
        chunk = math.gcd(whole, 4 * lanes)
        with for_(0, whole, chunk) as start:
            for offset in range(0, chunk, lanes):
                move(start + offset)
        if whole < length:
            move(length - lanes)

    def point(self, source: Buffer, result: Buffer, row: Expr, group: Index, table: Buffer, padding: Buffer) -> None:
        """Writes the address of each tap's channels, or that of `padding`. The input is then read where it lies."""
        if (window := self.window) is None:
            table[0] = (source + row * self.depth).address
            return
        corner, *pixel = unravel(row, result.shape[:-1])
        offsets, inside = constant(0, np.int64, self.taps), constant(1, bool, self.taps)
        for axis, taps in enumerate(np.indices(window.sizes, np.int64).reshape(len(pixel), -1)):
            size, start = index(source.shape[axis + 1]), pixel[axis] * window.strides[axis] - window.before[axis]
            reach = vector_of(taps * window.dilations[axis])
            corner, offsets = corner * size + start, offsets * size.astype(np.int64) + reach
            if window.before[axis] or window.after[axis]:
                inside &= (reach.astype(np.int32) + start.astype(np.int32)).view(np.uint32) < size.astype(np.uint32)
        first = (source + (corner * self.groups + group) * self.channels).address
        addresses = offsets * (self.groups * self.channels * source.dtype.itemsize) + first
        table[0] = select(inside, addresses, padding.address)

    def copy(
        self, source: Buffer, result: Buffer, row: Expr, group: Expr, target: Buffer, length: int, padding: Index
    ) -> None:
        """Writes `length` elements: the patch for one row of the result, then zeros. `padding` stands for 0."""
        if length > self.depth:
            self.write(target + self.depth, length - self.depth, None)
        if (window := self.window) is None:
            self.write(target, self.depth, source + row * self.depth)
            return
        channels, last = self.channels, len(window.sizes) - 1
        batch, *pixel = unravel(row, result.shape[:-1])
        starts = [at * window.strides[axis] - window.before[axis] for axis, at in enumerate(pixel)]

        def walk(axis: int, offset: Expr, into: Buffer, checked: bool) -> None:
            if axis > last:
                self.write(into, channels, source + (offset * self.groups + group) * channels)
                return
            size, span = source.shape[axis + 1], channels * math.prod(window.sizes[axis + 1 :])
            if not checked and axis == last and self.groups == 1 and window.dilations[axis] == 1:
                self.write(into, window.sizes[axis] * span, source + (offset * size + starts[axis]) * channels)
                return
            with for_(0, window.sizes[axis]) as tap:
                at = starts[axis] + tap * window.dilations[axis]
                branch(
                    not checked or (at >= 0) & (at < size),
                    lambda: walk(axis + 1, offset * size + at, into + tap * span, checked),
                    lambda: self.write(into + tap * span, span, None, padding),
                )

        inside = constant(1, bool)
        for axis, start in enumerate(starts):
            inside &= (start >= 0) & (start + window.reach(axis) <= source.shape[axis + 1])
        branch(not self.pads or inside, lambda: walk(0, batch, target, False), lambda: walk(0, batch, target, True))
