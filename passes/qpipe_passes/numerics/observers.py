"""Observers: ways to choose the range that a tensor's codes cover."""

import numpy as np

from qpipe_passes.numerics.affine import Codes, parameters
from qpipe_passes.numerics.statistics import Statistics

_FRACTIONS = 2 ** -np.linspace(0, 6, 97)  # of the observed extreme, for the searches to try
_FINE_BINS = 4096


def minmax(statistics: Statistics) -> tuple[float, float]:
    return statistics.low, statistics.high


def percentile(statistics: Statistics, percent: float) -> tuple[float, float]:
    """Leaves out `100 - percent` percent of the values at each end."""
    values, counts = statistics.histogram()
    below, left_out = np.cumsum(counts), int(counts.sum() * (1 - percent / 100) + 1e-6)
    if not left_out:
        return minmax(statistics)
    low, high = values[np.searchsorted(below, [left_out + 1, below[-1] - left_out])]
    return float(low), float(high)


def entropy(statistics: Statistics, codes: Codes) -> tuple[float, float]:
    """The range whose codes keep the distribution best, by Kullback-Leibler divergence."""
    low, high = min(statistics.low, 0), max(statistics.high, 0)
    extreme, edges = max(-low, high), np.linspace(low, high, _FINE_BINS + 1)
    middles, counts = (edges[1:] + edges[:-1]) / 2, np.diff([0, *statistics.counts_below(edges[1:])])
    counts[np.abs(middles) <= extreme / 512] = 0  # zero has an exact code, and its spike would outweigh all else
    if not counts.any():
        return minmax(statistics)

    def divergence(bounds: tuple[float, float]) -> float:
        first, last = np.searchsorted(middles, bounds)
        kept, step = counts[first:last], float(parameters(*bounds, codes)[0])
        wanted = kept.copy()
        wanted[0] += counts[:first].sum()
        wanted[-1] += counts[last:].sum()
        level = np.rint(middles[first:last] / step).astype(np.int64)
        level -= level[0]
        used = wanted > 0
        # Each code spreads its count over its bins that are in use. What is clipped is missing, and that is the cost.
        coded = np.bincount(level, kept)[level[used]] / np.bincount(level, used)[level[used]]
        return float(wanted[used] @ np.log(wanted[used] / np.maximum(coded, 1e-3)))

    limits = extreme * _FRACTIONS[2**codes.bits <= _FRACTIONS * _FINE_BINS]
    return min(((max(low, -limit), min(high, limit)) for limit in limits.tolist()), key=divergence)


def mse(statistics: Statistics, codes: Codes) -> tuple[float, float]:
    """The range with the least squared error, from rounding and clipping together."""
    values, counts = statistics.histogram()

    def best(lows: np.ndarray, highs: np.ndarray) -> tuple[float, float]:
        scale, zero_point = (part[:, None].astype(np.float64) for part in parameters(lows, highs, codes))
        clipped = values - values.clip((codes.low - zero_point) * scale, (codes.high - zero_point) * scale)
        # Near the ends a bin is as wide as a step, so rounding counts as even noise. Tiny values go to 0.
        rounding = np.where(np.abs(values) < scale / 2, values**2, scale**2 / 12)
        index = np.argmin((clipped**2 + rounding) @ counts)
        return float(lows[index]), float(highs[index])

    low, high = best(statistics.low * _FRACTIONS, statistics.high * _FRACTIONS)
    if not codes.symmetric:
        low, high = best(statistics.low * _FRACTIONS, np.full_like(_FRACTIONS, high))
        low, high = best(np.full_like(_FRACTIONS, low), statistics.high * _FRACTIONS)
    return low, high
