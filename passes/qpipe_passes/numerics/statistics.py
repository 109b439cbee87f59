"""Streaming statistics of a tensor."""

import math
from dataclasses import dataclass, field

import numpy as np

BINS = 1 << 16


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
        if flat.size:
            self.merge(Statistics(flat.min(), flat.max(), np.bincount(flat.view(np.uint32) >> 16, minlength=BINS)))

    def merge(self, other: "Statistics") -> None:
        # NumPy's extremes keep a NaN whichever side it comes from. Adding 0 turns -0.0 into 0.0.
        self.low, self.high = float(np.minimum(self.low, other.low)) + 0, float(np.maximum(self.high, other.high)) + 0
        self.counts += other.counts

    @property
    def finite(self) -> bool:
        """Whether any value was seen, and no NaN or infinity."""
        return math.isfinite(self.low) and math.isfinite(self.high)

    def histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """The middles of the bins that are in use, ascending, and their counts."""
        used = np.flatnonzero(self.counts)
        middles = (used << 16 | 1 << 15).astype(np.uint32).view(np.float32).astype(np.float64)
        middles[used & 0x7FFF == 0] = 0
        order = np.argsort(middles, kind="stable")
        return middles[order].clip(self.low, self.high), self.counts[used][order]
