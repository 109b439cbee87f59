"""The loader: copies each row's patch of the input to scratch memory, in the form that the dot product takes.

Padding, strides, dilation and groups all end here, so the multiplying loop sees plain rows.
"""

import math
from dataclasses import dataclass

from qpipe_dialect.records import Window
from qpipe_passes.lower.contraction import as_type
from qpipe_passes.lower.control import branch, for_
from qpipe_passes.lower.cpu.kernel import Buffer
from qpipe_passes.lower.expr import Expr, Index, constant, unravel


@dataclass(frozen=True)
class Loader:
    window: Window | None
    groups: int
    depth: int
    width: int  # of a vector, in bytes

    def _write(self, target: Buffer, length: int, source: Buffer | None, fill: Index = 0) -> None:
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

    def load(
        self, source: Buffer, result: Buffer, row: Expr, group: Expr, target: Buffer, length: int, padding: Index
    ) -> None:
        """Writes `length` elements: the patch for one row of the result, then zeros. `padding` stands for 0."""
        if length > self.depth:
            self._write(target + self.depth, length - self.depth, None)
        if (window := self.window) is None:
            self._write(target, self.depth, source + row * self.depth)
            return
        channels, last = self.depth // math.prod(window.sizes), len(window.sizes) - 1
        batch, *pixel = unravel(row, result.shape[:-1])

        def at_pixel(offset: Expr) -> Buffer:
            return source + (offset * self.groups + group) * channels

        def walk(axis: int, offset: Expr, into: Buffer) -> None:
            if axis > last:
                self._write(into, channels, at_pixel(offset))
                return
            size, padded = source.shape[axis + 1], bool(window.before[axis] or window.after[axis])
            start = pixel[axis] * window.strides[axis] - window.before[axis]
            span = channels * math.prod(window.sizes[axis + 1 :])

            def tap_by_tap() -> None:
                with for_(0, window.sizes[axis]) as tap:
                    at = start + tap * window.dilations[axis]
                    branch(
                        not padded or (at >= 0) & (at < size),
                        lambda: walk(axis + 1, offset * size + at, into + tap * span),
                        lambda: self._write(into + tap * span, span, None, padding),
                    )

            in_one_run = axis == last and self.groups == 1 and window.dilations[axis] == 1
            branch(
                in_one_run and (not padded or (start >= 0) & (start + window.sizes[axis] <= size)),
                lambda: self._write(into, window.sizes[axis] * span, at_pixel(offset * size + start)),
                tap_by_tap,
            )

        walk(0, batch, target)
