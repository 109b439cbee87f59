"""The second moments of what a weight is multiplied with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_LONGEST = 6144  # a longer sum is cut into parts that count as independent, since memory grows with its square
_CHUNK = 1024  # rows that are multiplied at once
_SLAB = 1 << 22


def _parts(depth: int) -> list[slice]:
    count = -(-depth // _LONGEST)
    return [slice(*ends) for ends in pairwise(depth * number // count for number in range(count + 1))]


@dataclass(frozen=True)
class Moments:
    """Over `rows` rows x, the sum of the outer products of x with itself, as [group, depth, depth] for each part."""

    sums: tuple[np.ndarray, ...]
    rows: int

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(tuple(map(np.add, self.sums, other.sums)), self.rows + other.rows)

    def parts(self) -> Iterator[tuple[slice, np.ndarray]]:
        return zip(_parts(sum(each.shape[-1] for each in self.sums)), self.sums, strict=True)


class Accumulator:
    """Takes fixed memory. Rows wait for a whole chunk, so the size of batches does not change the result."""

    def __init__(self, groups: int, depth: int) -> None:
        self._parts = _parts(depth)
        self._sums = tuple(np.zeros((groups, *[part.stop - part.start] * 2), np.float32) for part in self._parts)
        self._waiting, self._filled, self._rows = np.empty((_CHUNK, groups, depth), np.float32), 0, 0

    @staticmethod
    def size(groups: int, depth: int) -> int:
        """In bytes."""
        return 4 * groups * (_CHUNK * depth + sum((part.stop - part.start) ** 2 for part in _parts(depth)))

    def _flush(self) -> None:
        rows = self._waiting[: self._filled].swapaxes(0, 1)
        with np.errstate(over="ignore", invalid="ignore"):  # the caller looks for sums that are not finite
            for part, total in zip(self._parts, self._sums, strict=True):
                total += rows[..., part].swapaxes(1, 2) @ rows[..., part]
        self._rows, self._filled = self._rows + self._filled, 0

    def add(self, rows: np.ndarray) -> None:
        rows = rows.reshape(-1, *self._waiting.shape[1:])
        while len(rows):
            taken, rows = np.split(rows, [_CHUNK - self._filled])
            self._waiting[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)
            if self._filled == _CHUNK:
                self._flush()

    def result(self) -> Moments:
        self._flush()
        return Moments(self._sums, self._rows)


def patches(
    images: np.ndarray,
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[tuple[int, int]],
) -> Iterator[np.ndarray]:
    """What a convolution of channels-first `images` reads, in slabs of [*places, channel, *taps]."""
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    steps = [slice(None, None, step) for step in (1, *strides, *dilations)]
    for image in images:
        windows = sliding_window_view(np.pad(image, [(0, 0), *pads]), spans, tuple(range(1, image.ndim)))
        windows = np.moveaxis(windows[tuple(steps)], 0, len(sizes))
        yield from np.array_split(windows, min(len(windows), -(-windows.size // _SLAB)))
