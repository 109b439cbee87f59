"""Streaming statistics of a tensor."""

import math
from dataclasses import dataclass, field

import numpy as np

from qpipe_passes.numerics.channels import Channels

BINS = 1 << 16
_CHUNK = 1 << 15  # values counted at once, so that their bin numbers stay in the cache

_State = tuple[float, float, Channels | None, np.ndarray, np.ndarray]


@dataclass
class Statistics:
    """Extremes and a histogram, in fixed memory, whatever the order and size of the batches.

    A value's bin is the top half of its float32 bits: a grid that no data moves, with 128 bins in each octave.
    """

    low: float = math.inf
    high: float = -math.inf
    counts: np.ndarray = field(default_factory=lambda: np.zeros(BINS, np.int64))
    channels: Channels | None = None  # of a contraction's input

    def __getstate__(self) -> _State:
        """Only the bins in use travel to and from an executor's workers."""
        used = np.flatnonzero(self.counts != 0)
        return self.low, self.high, self.channels, used, self.counts[used]

    def __setstate__(self, state: _State) -> None:
        self.low, self.high, self.channels, used, counts = state
        self.counts = np.zeros(BINS, np.int64)
        self.counts[used] = counts

    def _stretch(self, low: float, high: float) -> None:
        # NumPy's extremes keep a NaN whichever side it comes from. Adding 0 turns -0.0 into 0.0.
        self.low, self.high = float(np.minimum(self.low, low)) + 0, float(np.maximum(self.high, high)) + 0

    def add(self, values: np.ndarray, *, histogram: bool = True) -> None:
        flat = np.asarray(values, np.float32).ravel("K")
        self._stretch(flat.min(initial=np.inf), flat.max(initial=-np.inf))
        for start in range(0, flat.size if histogram else 0, _CHUNK):
            np.add.at(self.counts, (flat[start : start + _CHUNK].view(np.uint32) >> 16).astype(np.intp), 1)

    def merge(self, other: "Statistics") -> None:
        self._stretch(other.low, other.high)
        used = np.flatnonzero(other.counts != 0)  # pages of bins that are never written take no memory
        self.counts[used] += other.counts[used]
        if other.channels:
            self.add_channels(other.channels)

    def add_channels(self, channels: Channels) -> None:
        self.channels = self.channels.merged(channels) if self.channels else channels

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
