"""Moves a layer's weights so that, on the inputs that the compressed layers before it give, it comes closer to float.

The move is a ridge regression of the error on those inputs. Part of what it finds is chance, which would add up over
many layers. So it is scaled by how far the two halves of the samples agree on it.
"""

from functools import cached_property

import numpy as np

from qpipe_passes.numerics.hessians import Hessian

_RIDGE, _RIDGE_OF_MEAN = 0.1, 0.1
_LONGEST_ROW = 4  # times the median


def _shares(rows: np.ndarray) -> np.ndarray:
    """What shortens the very long rows. A text's first token can be a thousand times larger, and matters no more."""
    lengths = np.sqrt(np.einsum("rd,rd->r", rows, rows))[:, None]
    longest = _LONGEST_ROW * np.median(lengths[lengths > 0]) if (lengths > 0).any() else np.float32(1)
    return longest / np.maximum(lengths, longest)


class Inputs:
    """A layer's input as [row, depth]."""

    def __init__(self, rows: np.ndarray) -> None:
        with np.errstate(all="ignore"):  # `are_usable` tells
            self._shares = _shares(rows)
            self._rows = rows * self._shares
            self.sums: np.ndarray = self._rows.T @ self._rows

    @property
    def are_usable(self) -> bool:
        return bool(np.isfinite(self.sums).all() and self.sums.any())

    def hessian(self, evenly: float = 0) -> Hessian:
        """With `evenly`, errors in all directions also cost that share of the mean."""
        return Hessian.of(
            self.sums + np.diag(np.full(len(self.sums), evenly * self.sums.diagonal().mean())), len(self._rows)
        )

    @cached_property
    def _inverse(self) -> np.ndarray:
        powers = self.sums.diagonal().astype(np.float64)
        return np.linalg.inv(self.sums + np.diag(_RIDGE * (powers + _RIDGE_OF_MEAN * powers.mean()))).astype(np.float32)

    def repaired(self, weight: np.ndarray, lost: np.ndarray, lost_later: np.ndarray | None = None) -> np.ndarray:
        """`weight` is [depth, column]. The float model's input is greater by `lost`, and the tensor that the result is
        added to by `lost_later`."""
        pulls, lost_later = [], None if lost_later is None else lost_later * _shares(lost_later)
        for half in slice(len(lost) // 2), slice(len(lost) // 2, None):
            rows = (self._rows[half] * self._shares[half]).T
            if lost_later is None:
                pulls.append(np.linalg.multi_dot([rows, lost[half], weight]))
            else:
                pulls.append(rows @ (lost[half] @ weight + lost_later[half]))
        first, second = (self._inverse @ pull for pull in pulls)
        move = first + second
        agreed, size = (np.sum(each, dtype=np.float64) for each in (4 * first * pulls[1], move * (self.sums @ move)))
        if not 0 < agreed < np.inf or not 0 < size < np.inf:
            return weight
        return weight + np.float32(min(agreed / size, 1) * len(lost) / (len(lost) + len(weight))) * move
