"""Streaming statistics of a tensor."""

import math
from dataclasses import dataclass, field

import numpy as np

BINS = 1 << 16
_CHUNK = 1 << 20  # values counted at once: counting copies each into 12 bytes


@dataclass
class Statistics:
    """Extremes and a histogram, in fixed memory, whatever the order and size of the batches.

    A value's bin is the top half of its float32 bits: a grid that no data moves, with 128 bins in each octave.
    """

    low: float = math.inf
    high: float = -math.inf
    counts: np.ndarray = field(default_factory=lambda: np.zeros(BINS, np.int64))

    def add(self, values: np.ndarray) -> None:
        flat = np.ascontiguousarray(values, np.float32).reshape(-1)
        for start in range(0, flat.size, _CHUNK):
            chunk = flat[start : start + _CHUNK]
            self.merge(Statistics(chunk.min(), chunk.max(), np.bincount(chunk.view(np.uint32) >> 16, minlength=BINS)))

    def merge(self, other: "Statistics") -> None:
        # NumPy's extremes keep a NaN whichever side it comes from. Adding 0 turns -0.0 into 0.0.
        self.low, self.high = float(np.minimum(self.low, other.low)) + 0, float(np.maximum(self.high, other.high)) + 0
        used = np.flatnonzero(other.counts != 0)  # pages of bins that are never written take no memory
        self.counts[used] += other.counts[used]

    @property
    def finite(self) -> bool:
        """Whether any value was seen, and no NaN or infinity."""
        return math.isfinite(self.low) and math.isfinite(self.high)

    def counts_below(self, edges: np.ndarray) -> np.ndarray:
        """How many values lie below each edge, if they are spread evenly within their bins."""
        middles, counts = self.histogram()
        half = np.ldexp(1.0, np.frexp(middles)[1] - 9) * (middles != 0)
        bounds = np.stack([middles - half, middles + half], 1).clip(self.low, self.high).reshape(-1)
        totals = np.cumsum(counts)
        return np.interp(edges, np.maximum.accumulate(bounds), np.stack([totals - counts, totals], 1).reshape(-1))

    def histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """The middles of the bins that are in use, ascending, and their counts."""
        used = np.flatnonzero(self.counts)
        middles = (used << 16 | 1 << 15).astype(np.uint32).view(np.float32).astype(np.float64)
        middles[used & 0x7FFF == 0] = 0
        order = np.argsort(middles, kind="stable")
        return middles[order].clip(self.low, self.high), self.counts[used][order]
