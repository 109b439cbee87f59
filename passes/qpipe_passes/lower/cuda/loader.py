"""The loader: copies one step of each row's patch to shared memory.

Padding, strides, dilation and groups all end here, so the multiplying loop sees plain rows.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.records import Window
from qpipe_passes.lower.control import branch, for_
from qpipe_passes.lower.cuda.architectures import Architecture
from qpipe_passes.lower.cuda.block import WIDEST, Buffer, int32
from qpipe_passes.lower.expr import Expr, Index, constant, ravel, select, unravel

_NO_WINDOW = Window((), (), (), (), ())


@dataclass(frozen=True)
class Place:
    """Elements of a buffer or, where `inside` is false, the byte `filler` over and over."""

    source: Buffer
    offset: Expr
    inside: Expr | None = None
    filler: Expr | None = None

    def fill(self, size: int) -> Expr:
        word = np.dtype(f"u{min(size, 4)}")
        byte = constant(0, word) if self.filler is None else self.filler.astype(np.uint8).astype(word)
        return (byte * (0x01010101 % 256**word.itemsize)).broadcast(size // word.itemsize)

    def read(self, size: int) -> Expr:
        """Takes no branch, so that the waits of several reads overlap."""
        if self.inside is None:
            return (self.source + self.offset).read(size)
        fill = self.fill(size)
        return select(
            self.inside, (self.source + select(self.inside, self.offset, 0)).read(size).view(fill.dtype), fill
        )

    def start_copy(self, target: Buffer, size: int) -> None:
        branch(
            True if self.inside is None else self.inside,
            lambda: target.block.copy(self.source + self.offset, target, size),
            lambda: target.write(self.fill(size)),
        )


def start_copies(isa: Architecture, places: Sequence[Place], targets: Sequence[Buffer], size: int) -> None:
    """Of `size` bytes each. They have arrived after `Block.wait`, if the GPU has that."""
    if isa.copies_async and size >= 4:
        for place, target in zip(places, targets, strict=True):
            place.start_copy(target, size)
    else:
        for loaded, target in zip([place.read(size) for place in places], targets, strict=True):
            target.write(loaded)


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
            places.append(Place(source, patch.offset + offset, inside, filler))
        return places

    def load(
        self,
        isa: Architecture,
        source: Buffer,
        patches: Sequence[Patch],
        targets: Sequence[Buffer],
        at: Expr,
        ragged: bool,
    ) -> None:
        """Copies 16 bytes of each patch, from element `at` on."""
        itemsize = source.dtype.itemsize
        size = math.gcd(self.channels * itemsize, source.alignment)  # of the longest piece that is never split
        with for_(0, WIDEST // itemsize, size // itemsize) as piece:
            places = self.places(source, patches, at + int32(piece), ragged=ragged)
            start_copies(isa, places, [target + piece for target in targets], size)
