"""The loader: finds each element of a row's patch.

Padding, strides, dilation and groups all end here, so the multiplying loop sees plain rows.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Window
from qpipe_passes.lower.expr import Expr, Index, constant, ravel, select, unravel
from qpipe_passes.lower.gpu.block import Buffer, Registers, int32

_NO_WINDOW = Window((), (), (), (), ())


@dataclass(frozen=True)
class Place:
    """Elements of the source or, where `inside` is false, the byte `filler` over and over."""

    offset: Expr
    inside: Expr | None = None
    filler: Expr | None = None

    @property
    def safe_offset(self) -> Expr:
        """Reading there takes no branch, so that the waits of several reads overlap."""
        return self.offset if self.inside is None else select(self.inside, self.offset, 0)

    def fill(self, word: np.dtype) -> Expr:
        """As an unsigned integer."""
        byte = constant(0, word) if self.filler is None else self.filler.astype(np.uint8).astype(word)
        return byte * (0x01010101 % 256**word.itemsize)

    def load(self, source: Buffer, count: int, dtype: np.dtype) -> Registers:
        """`count` numbers of a type that may be wider than the source's own."""
        loaded = (source + self.safe_offset).view(dtype).load(0, count)
        if self.inside is None:
            return loaded
        fill = self.fill(np.dtype(f"u{dtype.itemsize}")).view(dtype)
        return [select(self.inside, each, fill) for each in loaded]


@dataclass(frozen=True)
class Patch:
    """Where the window of one row of the result starts, which may be in the padding."""

    offset: Expr
    corner: list[Expr]
    padding: Expr | None  # the code that stands for 0


@dataclass(frozen=True)
class Loader:
    window: Window | None
    groups: int
    depth: int

    @property
    def _window(self) -> Window:
        return self.window or _NO_WINDOW

    @property
    def channels(self) -> int:
        """Of each group."""
        return self.depth // math.prod(self._window.sizes)

    def _offset(self, source: Buffer, position: Sequence[Index]) -> Expr:
        lengths = source.shape[1:-1] if self.window else ()
        return int32(ravel(position, (1, *lengths)) * (self.groups * self.channels))

    def patch(self, source: Buffer, result: Buffer, row: Expr, group: Expr, padding: Expr | None) -> Patch:
        window = self._window
        batch, *pixel = unravel(row, result.shape[:-1]) if self.window else [row]
        corner = [at * stride - before for at, stride, before in zip(pixel, window.strides, window.before, strict=True)]
        return Patch(self._offset(source, (batch, *corner)) + group * self.channels, corner, padding)

    def places(self, source: Buffer, patches: Sequence[Patch], at: Expr, *, ragged: bool = False) -> list[Place]:
        """Of element `at` of each patch. With `ragged`, that may lie past the depth."""
        window = self._window
        *taps, channel = unravel(at, (*window.sizes, self.channels))
        taps = [tap * dilation for tap, dilation in zip(taps, window.dilations, strict=True)]
        offset, places = self._offset(source, (0, *taps)) + channel, []
        padded = [axis for axis in range(len(taps)) if window.before[axis] or window.after[axis]]
        for patch in patches:
            # Seen without a sign, a position before the start lies past the end.
            tests = [(patch.corner[axis] + taps[axis]).view(np.uint32) < source.shape[axis + 1] for axis in padded]
            filler = patch.padding if padded else None
            if ragged:  # the products go on past the depth, with zeros
                tests.append(at < self.depth)
                filler = None if filler is None else select(at < self.depth, filler, 0)
            inside = functools.reduce(operator.and_, tests) if tests else None
            places.append(Place(patch.offset + offset, inside, filler))
        return places

    def run(self, source: Buffer) -> int:
        """The most elements that are always adjacent, and aligned for one access."""
        return math.gcd(self.channels, source.alignment // source.dtype.itemsize)
