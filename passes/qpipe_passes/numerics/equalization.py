"""Estimates the quantization noise of a layer, and finds the channel factors that lower it.

This is SmoothQuant's idea: an input channel is divided by a factor, and its weights are multiplied by it. Only outliers
get a factor here. Stretching the other channels would leave them no room for inputs unlike the samples.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_passes.numerics.affine import Codes, parameters
from qpipe_passes.numerics.channels import Channels

_ORDINARY, _HEADROOM = 0.9, 2  # an outlier's extreme is over twice that of nine channels in ten
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_LEAST_GAIN = 1.4  # 1.5 dB: below that the estimate cannot be trusted


class Weights:
    """What the estimates need of a weight, given as [group, output, input, tap]."""

    def __init__(self, weight: np.ndarray, bits: int) -> None:
        self.taps, self.steps = weight.shape[3], 2 ** (bits - 1) - 1
        self.peaks = np.abs(weight).max(3) if self.taps > 1 else np.abs(weight[..., 0])
        self.powers = np.einsum("goit,goit->gi", weight, weight).reshape(-1).astype(np.float64)

    def noise(self, factors: np.ndarray, variance: np.ndarray, importance: np.ndarray | None = None) -> float:
        """From quantizing the weight, in the sum of all outputs. Each may have an `importance`."""
        groups = len(self.peaks)
        steps = (self.peaks * factors.reshape(groups, 1, -1)).max(2).astype(np.float64) / self.steps
        if importance is not None:
            steps = steps * np.sqrt(importance).reshape(steps.shape)
        return float((steps**2).sum(1) @ (variance / factors**2).reshape(groups, -1).sum(1)) * self.taps / 12


@dataclass(frozen=True)
class Scaling:
    """A static range for an input, after each channel is divided by its factor."""

    factors: np.ndarray
    low: float
    high: float
    noise: float


@dataclass(frozen=True)
class Layer:
    """An input, and the weights of all the contractions that read its codes. Noises are powers at their outputs."""

    channels: Channels
    weights: Sequence[Weights]
    codes: Codes

    @property
    def signal(self) -> float:
        """As if the channels were independent."""
        return sum(float(self.channels.variance @ each.powers) for each in self.weights)

    def _noise(self, factors: np.ndarray, squared_step: float) -> float:
        variance = self.channels.variance
        return sum(
            squared_step / 12 * float(factors**2 @ each.powers) + each.noise(factors, variance) for each in self.weights
        )

    def _scaling(self, factors: np.ndarray, low: float, high: float) -> Scaling:
        return Scaling(factors, low, high, self._noise(factors, float(parameters(low, high, self.codes)[0]) ** 2))

    def plain(self, low: float, high: float) -> Scaling:
        return self._scaling(np.ones_like(self.channels.low), low, high)

    def equalized(self, plain: Scaling) -> Scaling:
        """The best scaling of the values within the plain one's range, or that one itself."""
        lows, highs = (side.clip(plain.low, plain.high) for side in (self.channels.low, self.channels.high))
        extremes = np.maximum(-lows, highs)
        if not extremes.any():
            return plain
        limit = _HEADROOM * float(np.quantile(extremes[extremes > 0], _ORDINARY, method="lower"))
        if extremes.max() <= limit:
            return plain
        scalings = []
        for strength in _STRENGTHS:
            factors = np.maximum(extremes / limit, 1) ** strength
            low = min(float((lows / factors).min()), max(plain.low, -limit))
            high = max(float((highs / factors).max()), min(plain.high, limit))
            scalings.append(self._scaling(factors, low, high))
        best = min(scalings, key=lambda each: each.noise)
        return best if best.noise * _LEAST_GAIN < plain.noise else plain

    def noise_with_run_time_scales(self) -> float:
        return self._noise(np.ones_like(self.channels.low), self.channels.row_ranges / self.channels.rows / 255**2)
