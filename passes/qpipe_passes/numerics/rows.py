"""Draws rows from the inputs of a layer, the same ones from the float model and from the compressed one."""

import math
from collections.abc import Sequence

import numpy as np

from qpipe_dialect.records import Window
from qpipe_passes.numerics.effects import as_table
from qpipe_passes.numerics.hessians import tap_slices

_EVENLY = 0.1  # the share of the weight that is spread over all positions, since a few samples measured it


def _outputs(array: np.ndarray, window: Window) -> tuple[int, ...]:
    return tuple((size - window.shrink(at)) // window.strides[at] + 1 for at, size in enumerate(array.shape[2:]))


def _patches(array: np.ndarray, window: Window, rows: np.ndarray) -> np.ndarray:
    """[row, channel, tap]."""
    image, *pixel = np.unravel_index(rows, (len(array), *_outputs(array, window)))
    places, inside = np.zeros((len(rows), 1), np.intp), np.ones((len(rows), 1), bool)
    for axis, taps in enumerate(np.indices(window.sizes).reshape(len(pixel), -1)):
        size = array.shape[axis + 2]
        at = pixel[axis][:, None] * window.strides[axis] - window.before[axis] + taps * window.dilations[axis]
        places, inside = places * size + at.clip(0, size - 1), inside & (at >= 0) & (at < size)
    images = as_table(array, 1)
    taken = np.concatenate([each.take(places[image == number], 1) for number, each in enumerate(images)], 1)
    return (taken * inside).swapaxes(0, 1)


class Rows:
    """A row is a position of the result. Arrays have their channels along `axis`, and one array is one run."""

    def __init__(
        self, arrays: Sequence[np.ndarray], axis: int, window: Window | None, most: float, weights: np.ndarray | None
    ) -> None:
        """It takes about `most` rows at most. `weights` say how much each position of a sample matters."""
        self._axis, self._window = axis, window
        counts = [
            len(each) * math.prod(_outputs(each, window)) if window else each.size // each.shape[axis]
            for each in arrays
        ]
        if weights is None or not 0 < weights.sum() < np.inf or any(count % len(weights) for count in counts):
            weights = np.ones(1, np.float32)
        weights = (1 - _EVENLY) * weights / weights.mean() + _EVENLY
        self._weights = [np.tile(weights, count // len(weights)) for count in counts]
        rng, self.count = np.random.default_rng(0), sum(counts)
        chances = [np.minimum(each * most / self.count, 1) if self.count > most else 1 for each in self._weights]
        self._taken = [np.flatnonzero(rng.random(count) < each) for count, each in zip(counts, chances, strict=True)]
        shares = [(each / chance)[at] for each, chance, at in zip(self._weights, chances, self._taken, strict=True)]
        self.scales = np.sqrt(np.concatenate(shares), dtype=np.float32)[:, None]  # which make up for the drawing

    def of(self, arrays: Sequence[np.ndarray], *, is_result: bool = False) -> np.ndarray:
        """[row, channel * tap], from inputs or from tensors like the result."""
        parts = []
        for array, rows in zip(arrays, self._taken, strict=True):
            if self._window and not is_result:
                part = _patches(array, self._window, rows)
            else:
                table = as_table(array, self._axis)
                part = table[rows // table.shape[2], :, rows % table.shape[2]]
            parts.append(part.reshape(len(rows), math.prod(part.shape[1:])))
        return np.concatenate(parts)

    def mean(self, arrays: Sequence[np.ndarray], *, is_result: bool = False) -> np.ndarray:
        """Of all the rows, and not only of those drawn: an error in a mean adds up over the positions."""
        alike: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        for array, weights in zip(arrays, self._weights, strict=True):
            alike[array.shape] = (alike[array.shape][0] + array if array.shape in alike else array), weights
        total = 0
        for array, weights in alike.values():
            taps = [array]
            if (window := self._window) and not is_result:
                padded = np.pad(array, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])
                taps = [padded[places] for places in tap_slices(window, _outputs(array, window))]
            tables = (as_table(each, self._axis) for each in taps)
            sums = [np.einsum("rcp,rp->c", each, weights.reshape(len(each), -1), dtype=np.float64) for each in tables]
            total += np.stack(sums, 1).reshape(-1)
        return (np.asarray(total) / self.count).astype(np.float32)
