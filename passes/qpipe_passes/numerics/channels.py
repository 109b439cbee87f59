"""Streaming statistics of each channel of a contraction's input."""

from dataclasses import dataclass

import numpy as np

_TOTALS = "sums", "squares", "count", "rows", "row_ranges"
STORED = "axis", "low", "high", *_TOTALS


def _two_largest(magnitudes: np.ndarray) -> np.ndarray:
    return np.sort(np.pad(magnitudes, ((1, 0), (0, 0))), 0)[-2:]


@dataclass(frozen=True)
class Channels:
    """A row is what one run-time scale would cover: a token of a MatMul's input, or a sample of a convolution's."""

    axis: int
    low: np.ndarray
    high: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    count: int  # of the values in each of those sums
    rows: int
    row_ranges: float  # the sum of their squares
    # The largest magnitudes in two different samples, the smaller first. Only cures need them, so no file has them.
    peaks: np.ndarray | None = None

    @staticmethod
    def of(values: np.ndarray, axis: int, counted: np.ndarray | None = None, samples: int | None = None) -> "Channels":
        """Rows that are not `counted` go only into the extremes. Unless samples come first, each row is one."""
        table = values.reshape(int(np.prod(values.shape[:axis])), values.shape[axis], -1)
        lows, highs = (table[..., 0],) * 2 if table.shape[2] == 1 else (table.min(2), table.max(2))
        low, high = lows.min(0) + 0, highs.max(0) + 0  # adding 0 turns -0.0 into 0.0
        parts = len(values) if axis and samples in (None, len(values)) else len(table)
        peaks = _two_largest(np.maximum(-lows, highs).reshape(parts, -1, len(low)).max(1))
        if counted is not None:
            table, lows, highs = table[counted], lows[counted], highs[counted]
        wide = table.astype(np.float64)
        with np.errstate(invalid="ignore"):  # the plan finds NaN and infinity in the extremes
            ranges = highs.max(1, initial=0).astype(np.float64) - lows.min(1, initial=0)
            sums, squares = np.einsum("rci->c", wide), np.einsum("rci,rci->c", wide, wide)
        count = len(table) * table.shape[2]
        return Channels(axis, low, high, sums, squares, count, len(table), float(ranges @ ranges), peaks)

    def merged(self, other: "Channels") -> "Channels":
        with np.errstate(invalid="ignore"):
            totals = {name: getattr(self, name) + getattr(other, name) for name in _TOTALS}
        peaks = (
            None if self.peaks is None or other.peaks is None else _two_largest(np.vstack([self.peaks, other.peaks]))
        )
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Channels(self.axis, low, high, **totals, peaks=peaks)

    # The order of the batches moves only the last bits of a float64 sum, and float32 drops those.

    @property
    def mean(self) -> np.ndarray:
        return (self.sums / self.count).astype(np.float32)

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.squares / self.count - (self.sums / self.count) ** 2, 0)
