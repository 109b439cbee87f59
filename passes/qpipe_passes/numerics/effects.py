"""How much the errors of each layer move the model's outputs, summed over samples in fixed memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from qpipe_passes.numerics.gptq import share_left
from qpipe_passes.numerics.hessians import Hessian

_WHOLE_DEPTH = 0.8
_ROWS = 12  # that each sample leaves, for estimates that depend on a whole row


def as_table(array: np.ndarray, axis: int) -> np.ndarray:
    """[row, channel, place]. A row is what one run-time scale covers."""
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)


@dataclass
class Effect:
    """Of one contraction. A weight is the power that errors of 1 have at the outputs, as a share of theirs."""

    inputs: np.ndarray  # the weight of each input channel, without its zeros, which have an exact code
    results: np.ndarray  # of each output channel
    positions: np.ndarray | None  # of each row or pixel of the result, if all samples have equally many
    moments: np.ndarray  # [power 0 to 2, channel] of the input, with each value counted by its position's weight
    drifts: np.ndarray  # of each output channel, for an error that is the same at all positions
    rows: list[np.ndarray] = field(default_factory=list)  # [row, lowest or highest, channel], drawn by weight
    row_weights: list[float] = field(default_factory=list)  # one for each entry of `rows`
    input_size: int = 0  # values, in all the samples
    result_size: int = 0
    corner: Hessian | None = None  # of the first steps of its depth

    @staticmethod
    def of(x: np.ndarray, gradient: np.ndarray, result_gradient: np.ndarray, rng: np.random.Generator) -> "Effect":
        """From one run. All are tables."""
        squares = np.square(gradient)
        weights = squares.sum(1)
        moments = [np.full(x.shape[1], weights.sum()), np.einsum("rcp,rp->c", x, weights)]
        moments.append(np.einsum("rcp,rcp,rp->c", x, x, weights))
        totals = np.cumsum(weights.sum(1), dtype=np.float64)
        count = min(_ROWS, 4 * len(x) - 3)
        drawn = x[np.searchsorted(totals, (np.arange(count) + rng.random()) * totals[-1] / count).clip(0, len(x) - 1)]
        result_squares = np.square(result_gradient)
        return Effect(
            np.einsum("rcp,rcp->c", squares, x != 0).astype(np.float64),
            result_squares.sum((0, 2), np.float64),
            result_squares.sum(1).reshape(-1),
            np.array(moments, np.float64),
            np.square(result_gradient.sum((0, 2), np.float64)),
            [np.stack([drawn.min(2), drawn.max(2)], 1)],
            [float(totals[-1])],
            x.size,
            result_gradient.size,
        )

    def add(self, other: "Effect") -> None:
        mine, theirs = self.positions, other.positions
        self.positions = None if mine is None or theirs is None or mine.shape != theirs.shape else mine + theirs
        for name in (
            each.name for each in fields(self) if each.name != "positions" and getattr(self, each.name) is not None
        ):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def divide(self, power: float) -> None:
        self.inputs, self.results, self.drifts = (each / power for each in (self.inputs, self.results, self.drifts))

    @property
    def mean(self) -> np.ndarray:
        return self.moments[1] / np.where(self.moments[0] > 0, self.moments[0], 1)

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.moments[2] / np.where(self.moments[0] > 0, self.moments[0], 1) - self.mean**2, 0)

    @cached_property
    def left_by_correction(self) -> float:
        """The share of a weight's noise that GPTQ leaves. The whole depth gives it more room than the corner does."""
        if self.corner is None or not all(np.isfinite(sums).all() and sums.any() for sums in self.corner.sums):
            return 1.0
        return share_left(self.corner) * _WHOLE_DEPTH

    def noise_of(self, errors: np.ndarray) -> float:
        """From errors in the weight, as [group, output, input, tap], with no correction of the bias."""
        mean, variance = (each.reshape(len(errors), -1).astype(np.float32) for each in (self.mean, self.variance))
        spread = np.einsum("goit,goit,gi->go", errors, errors, variance).reshape(-1)
        shifts = np.einsum("goit,gi->go", errors, mean).reshape(-1)
        return float(spread @ self.results + shifts**2 @ self.drifts)

    def squared_range(self, factors: np.ndarray) -> float:
        """Of a row whose channels are divided by the factors, as a weighted mean."""
        squares = [
            np.square(each.max((1, 2), initial=0) - each.min((1, 2), initial=0), dtype=np.float64).mean()
            for each in (rows / factors for rows in self.rows)
        ]
        return float(np.dot(squares, self.row_weights) / (sum(self.row_weights) or 1))


@dataclass(frozen=True)
class Effects:
    layers: Mapping[str, Effect]  # by the name of the result
    samples: int
    multiplies: float  # of one sample
    other_time: float  # of all that is no layer, on all the samples
    guessed: tuple[str, ...] = ()  # op types through which no gradient is known
