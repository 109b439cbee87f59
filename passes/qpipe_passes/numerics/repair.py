"""Moves a layer's weights so that, on the inputs that the compressed layers before it give, it comes closer to float.

The move is a ridge regression of the error on those inputs. Part of what it finds is chance, which would add up over
many layers. So it is scaled by how far the two halves of the samples agree on it.
"""

import math
from functools import cached_property

import numpy as np

from qpipe_passes.numerics.hessians import Hessian

_RIDGE, _RIDGE_OF_MEAN = 0.1, 0.1
_LONGEST_ROW = 4  # times the median
_MOST_WORK, _SHORTEST_PART = 3 * 10**10, 64  # groups * depth * part**2, which is what factoring a Hessian takes


def _shares(rows: np.ndarray) -> np.ndarray:
    """What shortens the very long rows. A text's first token can be a thousand times larger, and matters no more."""
    lengths = np.sqrt(np.einsum("rd,rd->r", rows, rows))[:, None]
    longest = _LONGEST_ROW * np.median(lengths[lengths > 0]) if (lengths > 0).any() else np.float32(1)
    return longest / np.maximum(lengths, longest)


class Inputs:
    """A layer's input as [row, depth], or with the depths of several `groups` side by side."""

    def __init__(self, rows: np.ndarray, groups: int = 1, scales: np.ndarray | None = None) -> None:
        """`scales` say how much each row matters. Without them, all do alike."""
        self._groups, self._is_weighted = groups, scales is not None
        with np.errstate(all="ignore"):  # `are_usable` tells
            self._shares = _shares(rows) if scales is None else scales
            self._rows = self._grouped(rows * self._shares)

    def _grouped(self, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(rows.reshape(len(rows), self._groups, -1).swapaxes(0, 1))

    @cached_property
    def sums(self) -> np.ndarray:
        return self._rows.swapaxes(1, 2) @ self._rows

    @property
    def are_usable(self) -> bool:
        with np.errstate(all="ignore"):
            return bool(0 < np.einsum("grd,grd->", self._rows, self._rows) < np.inf)

    def hessian(self, evenly: float = 0) -> Hessian:
        """With `evenly`, errors in all directions also cost that share of the mean."""
        groups, count, depth = self._rows.shape
        if self._is_weighted:
            weights = np.square(self._shares, dtype=np.float64)
            count = math.ceil(weights.sum() ** 2 / np.square(weights).sum())
            if depth > (longest := math.isqrt(_MOST_WORK // (groups * depth))):
                return Hessian.of_rows(self._rows, count, max(longest, _SHORTEST_PART))
        spread = np.diag(np.full(depth, evenly * np.einsum("gii->gi", self.sums).mean())) if evenly else np.float32(0)
        return Hessian.of(self.sums + spread, count)

    @cached_property
    def _inverse(self) -> np.ndarray:
        damped = self.sums.astype(np.float64)
        powers = np.einsum("gii->gi", damped)
        means = powers.mean(1, keepdims=True)
        powers += _RIDGE * (powers + _RIDGE_OF_MEAN * means) + (means == 0)
        return np.linalg.inv(damped).astype(np.float32)

    def repaired(self, weight: np.ndarray, lost: np.ndarray, lost_later: np.ndarray | None = None) -> np.ndarray:
        """`weight` is [depth, column] for each group. The float model's input is greater by `lost`, and the tensor that
        the result is added to by `lost_later`."""
        matrices, count = weight.reshape(self._groups, *weight.shape[-2:]), len(lost)
        errors = self._grouped(lost) @ matrices
        if lost_later is not None:
            errors += self._grouped(lost_later if self._is_weighted else lost_later * _shares(lost_later))
        errors *= self._shares
        halves = slice(count // 2), slice(count // 2, None)
        pulls = [self._rows[:, half].swapaxes(1, 2) @ errors[:, half] for half in halves]
        first, second = (self._inverse @ pull for pull in pulls)
        move = first + second
        agreed, size = (np.sum(each, dtype=np.float64) for each in (4 * first * pulls[1], move * (self.sums @ move)))
        if not 0 < agreed < np.inf or not 0 < size < np.inf:
            return weight
        return weight + np.float32(min(agreed / size, 1) * count / (count + move.shape[1])) * move.reshape(weight.shape)
