"""Estimates the noise that one quantized tensor and its readers' weights leave at the model's outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qpipe_passes.numerics.affine import Codes, parameters
from qpipe_passes.numerics.channels import Channels
from qpipe_passes.numerics.effects import Effect
from qpipe_passes.numerics.equalization import Scaling, Weights

# Channels up to a quantile of the extremes get no factor, and the others one of some strength. The mildest come first.
_FACTORS = ((0.9, 1.0), (0.5, 0.5), (0.5, 1.0), (0.1, 0.75), (0.1, 1.0))
_HEADROOMS = (2.0, 1.4, 1.1)
_LEAST_GAIN, _NEGLIGIBLE = 1.1, 3e-7  # what a bolder scaling must gain: as a factor, and as a share of the outputs
_TAIL = 0.2  # of a channel's extreme: by how much a value that passes it does so, on average
_CLUSTER = 4  # values that pass it together
_IN_STEP = 4  # a spike fills many positions of its sample, whose errors add up in step
_HALF_FITTED = 1500  # the depth at which other inputs see half the dB that GPTQ gains on the samples


@dataclass(frozen=True)
class Tensor:
    """An input, with each contraction that reads its codes."""

    channels: Channels
    readers: Sequence[tuple[Effect, Weights]]
    codes: Codes
    low: float  # its range with no factors
    high: float
    is_corrected: bool  # whether the weights will be rounded by GPTQ

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.sum([effect.inputs for effect, _ in self.readers], 0)

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.stack([self.channels.low, self.channels.high]).clip(self.low, self.high)

    def _weight_noise(self, factors: np.ndarray) -> float:
        return sum(
            weights.noise(factors, effect.variance, effect.results) * self._left(effect, weights)
            for effect, weights in self.readers
        )

    def _left(self, effect: Effect, weights: Weights) -> float:
        """The share of the weights' noise that GPTQ leaves on other inputs. The deeper, the more it fits to chance."""
        depth = weights.peaks.shape[2] * weights.taps
        return float(effect.left_by_correction ** (self.is_corrected / (1 + depth / _HALF_FITTED)))

    @cached_property
    def _unscaled(self) -> tuple[np.ndarray, float]:
        return (ones := np.ones_like(self.channels.low)), self._weight_noise(ones)

    @cached_property
    def _scaled(self) -> list[tuple[np.ndarray, float]]:
        """Factors, each with the weights' noise."""
        extremes = np.abs(self._ends).max(0)
        if not extremes.any():
            return []
        limits = np.quantile(extremes[extremes > 0], [quantile for quantile, _ in _FACTORS], method="lower")
        found = [np.maximum(extremes / limit, 1) ** power for limit, (_, power) in zip(limits, _FACTORS, strict=True)]
        found += [np.full_like(extremes, 2)] * self._has_ties  # which only brings headroom
        return [(factors, self._weight_noise(factors)) for factors in found if factors.max() > 1]

    @property
    def weight_noise(self) -> float:
        return self._unscaled[1]

    @property
    def _has_ties(self) -> bool:
        """Pixels that are scaled to -1..1 lie halfway between the codes of that range, which triples their noise."""
        return self.low == -self.high and not self.codes.symmetric

    def _spike_noise(self, factors: np.ndarray, limits: np.ndarray) -> float:
        """What each channel's largest sample would lose, had it been left out of the calibration.

        Some channels fire on one sample in hundreds. Those that did so here stand for the others, which got no room.
        """
        if self.channels.peaks is None:
            return 0.0
        second, first = np.minimum(self.channels.peaks, np.abs(self._ends).max(0)) + 1e-30
        room = np.where(self._ends[1] < -self._ends[0], *limits) * np.maximum(factors * second / first, 1)
        share = (1 - (second / first) ** 2) ** 3  # of the variance, that this sample alone holds
        return _IN_STEP * float((np.maximum(1 - room / first, 0) ** 2 * share * self.channels.variance) @ self._weights)

    def _static_noise(self, factors: np.ndarray, low: float, high: float) -> float:
        """From rounding, and from the values of other inputs that will pass the samples' extremes."""
        step, ends = float(parameters(low, high, self.codes)[0]), np.abs(self._ends / factors).astype(np.float64)
        limits = np.array([[max(-low, high)]] * 2 if self.codes.symmetric else [[-min(low, 0)], [max(high, 0)]])
        tails = _TAIL * np.maximum(ends - np.abs(self.channels.mean / factors), 0)
        if self._has_ties:  # such ends are bounds, which no input passes
            tails[np.abs(self._ends) == self.high] = 0
        rounding = step**2 / (4 if self._has_ties and factors.max() == 1 else 12)
        passing = np.exp(-np.maximum(limits - ends, 0) / np.maximum(tails, 1e-30)) * _CLUSTER / self.channels.count
        noises = rounding + (2 * tails**2 * passing).sum(0)
        return float(noises @ (self._weights * factors**2)) + self._spike_noise(factors, limits)

    def _best(self, scalings: Callable[[np.ndarray, float], Iterator[Scaling]], equalized: bool) -> Scaling:
        best = next(scalings(*self._unscaled))
        for each in (scaling for scaled in (self._scaled if equalized else ()) for scaling in scalings(*scaled)):
            best = each if each.noise * _LEAST_GAIN + _NEGLIGIBLE < best.noise else best
        return best

    def static(self, *, equalized: bool) -> Scaling:
        def scalings(factors: np.ndarray, weight_noise: float) -> Iterator[Scaling]:
            ends = self._ends / factors
            ranges = [(room * float(ends.min()), room * float(ends.max())) for room in _HEADROOMS]
            for low, high in ranges if factors.max() > 1 else [(self.low, self.high)]:
                yield Scaling(factors, low, high, weight_noise + self._static_noise(factors, low, high))

        return self._best(scalings, equalized)

    def dynamic(self, *, equalized: bool) -> Scaling:
        def scalings(factors: np.ndarray, weight_noise: float) -> Iterator[Scaling]:
            noises = (effect.squared_range(factors) * float(effect.inputs @ factors**2) for effect, _ in self.readers)
            ends = self._ends / factors
            rounding = sum(noises) / 255**2 / (4 if self._has_ties else 12)
            yield Scaling(factors, float(ends.min()), float(ends.max()), weight_noise + rounding)

        return self._best(scalings, equalized)
