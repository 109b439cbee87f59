"""Streaming statistics of each channel of a contraction's input."""

from dataclasses import dataclass, fields

import numpy as np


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

    @staticmethod
    def of(values: np.ndarray, axis: int, counted: np.ndarray | None = None) -> "Channels":
        """Rows that are not `counted` go only into the extremes."""
        table = values.reshape(int(np.prod(values.shape[:axis])), values.shape[axis], -1)
        lows, highs = (table[..., 0],) * 2 if table.shape[2] == 1 else (table.min(2), table.max(2))
        low, high = lows.min(0) + 0, highs.max(0) + 0  # adding 0 turns -0.0 into 0.0
        if counted is not None:
            table, lows, highs = table[counted], lows[counted], highs[counted]
        wide = table.astype(np.float64)
        with np.errstate(invalid="ignore"):  # the plan finds NaN and infinity in the extremes
            ranges = highs.max(1, initial=0).astype(np.float64) - lows.min(1, initial=0)
            sums, squares = np.einsum("rci->c", wide), np.einsum("rci,rci->c", wide, wide)
        return Channels(axis, low, high, sums, squares, len(table) * table.shape[2], len(table), float(ranges @ ranges))

    def merged(self, other: "Channels") -> "Channels":
        with np.errstate(invalid="ignore"):
            totals = [getattr(self, field.name) + getattr(other, field.name) for field in fields(self)[3:]]
        return Channels(self.axis, np.minimum(self.low, other.low), np.maximum(self.high, other.high), *totals)

    # The order of the batches moves only the last bits of a float64 sum, and float32 drops those.

    @property
    def mean(self) -> np.ndarray:
        return (self.sums / self.count).astype(np.float32)

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.squares / self.count - (self.sums / self.count) ** 2, 0)
