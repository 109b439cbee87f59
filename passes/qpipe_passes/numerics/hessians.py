"""The Hessian of a layer's squared error by its weights: the outer products of its inputs, summed over the samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qpipe_dialect.records import Window

_LONGEST = 6144  # a longer sum is cut into parts that count as independent, since memory grows with its square
_CHUNK = 1024  # rows that are multiplied at once
_SLAB = 1 << 22
EVERY = slice(None), slice(None)  # sample and channel


def _parts(depth: int, longest: int = _LONGEST) -> list[slice]:
    count = -(-depth // longest)
    return [slice(*ends) for ends in pairwise(depth * number // count for number in range(count + 1))]


@dataclass(frozen=True)
class Hessian:
    """Over `rows` rows x, the sum of the outer products of x with itself, as [group, depth, depth] for each part."""

    sums: tuple[np.ndarray, ...]
    rows: int

    @staticmethod
    def of(sums: np.ndarray, rows: int) -> "Hessian":
        """From [group, depth, depth]."""
        return Hessian(tuple(sums[:, part, part] for part in _parts(sums.shape[1])), rows)

    @staticmethod
    def of_rows(rows: np.ndarray, count: int, longest: int) -> "Hessian":
        """From [group, row, depth], in parts that are at most so long."""
        parts = (rows[..., part] for part in _parts(rows.shape[2], longest))
        return Hessian(tuple(part.swapaxes(1, 2) @ part for part in parts), count)

    def __add__(self, other: "Hessian") -> "Hessian":
        return Hessian(tuple(map(np.add, self.sums, other.sums)), self.rows + other.rows)

    def parts(self) -> Iterator[tuple[slice, np.ndarray]]:
        ends = pairwise(accumulate((each.shape[-1] for each in self.sums), initial=0))
        return zip((slice(*each) for each in ends), self.sums, strict=True)


class HessianBuilder:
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

    def result(self) -> Hessian:
        self._flush()
        return Hessian(self._sums, self._rows)


def tap_slices(window: Window, outputs: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """For each tap, the places of the padded, channels-first input that it reads."""
    for tap in product(*map(range, window.sizes)):
        axes = zip(tap, window.dilations, window.strides, outputs, strict=True)
        yield *EVERY, *(slice(at * gap, at * gap + (count - 1) * step + 1, step) for at, gap, step, count in axes)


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


@dataclass(frozen=True)
class Reading:
    """Rows from a tensor: its values along `axis`, or the patches that a convolution reads."""

    tensor: str
    groups: int
    depth: int
    axis: int = 1
    window: Window | None = None

    def rows(self, array: np.ndarray) -> Iterator[np.ndarray]:
        if not array.size:
            return
        if (window := self.window) is None:
            yield np.moveaxis(array, self.axis, -1)
        else:
            pads = list(zip(window.before, window.after, strict=True))
            yield from patches(array, window.sizes, window.strides, window.dilations, pads)
