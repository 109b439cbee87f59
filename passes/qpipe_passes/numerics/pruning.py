"""Which values of a weight survive pruning. Each function returns a mask of those that are kept."""

import numpy as np


def by_threshold(weight: np.ndarray, threshold: float) -> np.ndarray:
    return np.abs(weight) > threshold


def _largest(scores: np.ndarray, sparsity: float) -> np.ndarray:
    """Drops exactly that share. Of equal scores the first go, so that ties never overshoot."""
    flat, dropped = scores.reshape(-1), round(sparsity * scores.size)
    if not dropped:
        return np.ones(scores.shape, bool)
    cut = np.partition(flat, dropped - 1)[dropped - 1]
    kept = flat >= cut
    kept[np.flatnonzero(flat == cut)[: dropped - np.count_nonzero(~kept)]] = False
    return kept.reshape(scores.shape)


def _runs(weight: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Magnitudes as [..., run, place in the run]. Zeros fill a short last run."""
    moved = np.moveaxis(np.abs(weight), axis, -1)
    padded = np.pad(moved, [(0, 0)] * (moved.ndim - 1) + [(0, -moved.shape[-1] % length)])
    return padded.reshape(*moved.shape[:-1], -1, length)


def _from_runs(kept: np.ndarray, weight: np.ndarray, axis: int) -> np.ndarray:
    whole = kept.reshape(*kept.shape[:-2], -1)[..., : weight.shape[axis]]
    return np.moveaxis(whole, -1, axis) & (weight != 0)


def by_magnitude(weight: np.ndarray, sparsity: float, axis: int = 0, block_size: int = 1) -> np.ndarray:
    """Drops the smallest values, or the runs along `axis` that have the smallest norms."""
    if block_size == 1:
        return _largest(np.abs(weight), sparsity) & (weight != 0)
    runs = _runs(weight, axis, min(block_size, weight.shape[axis]))
    kept = _largest(np.einsum("...i,...i", runs, runs, dtype=np.float64), sparsity)
    return _from_runs(np.broadcast_to(kept[..., None], runs.shape), weight, axis)


def n_of_m(weight: np.ndarray, n: int, m: int, axis: int) -> np.ndarray:
    """Drops the `n` smallest of every `m` along `axis`."""
    runs = _runs(weight, axis, m)
    kept = np.ones(runs.shape, bool)
    np.put_along_axis(kept, runs.argsort(kind="stable")[..., :n], False, -1)
    return _from_runs(kept, weight, axis)
