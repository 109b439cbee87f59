"""What a search must reach, and how a model is scored against that."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyqpipe.model import Model
from pyqpipe.samples import Batch
from pyqpipe.simulation.metrics import Closeness, Comparison
from pyqpipe.simulation.opened import Arrays, Simulation
from qpipe_dialect.errors import Error

Metric = Callable[[Mapping[str, Any], Any], float]

_MAX_MARGIN = 3.0  # dB
_KEPT_BYTES = 1 << 29  # of the float model's answers; larger ones are computed again


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


@dataclass(frozen=True)
class Score:
    snr: float  # of the worst output, in dB
    spread: float  # how much it may differ on as many other samples
    metric: float | None = None
    float_metric: float | None = None

    def __str__(self) -> str:
        own = "" if self.metric is None else f" and a metric of {self.metric:.4g} (float: {self.float_metric:.4g})"
        return f"{self.snr:.1f} dB{own}"


@dataclass(frozen=True)
class Goal:
    snr: float | None
    size: int | None
    metric: Metric | None
    max_loss: float | None

    def __post_init__(self) -> None:
        if self.snr is not None and not _is_number(self.snr):
            raise Error(f"The target SNR is a number of dB, not {self.snr!r}.")
        if (self.metric is None) != (self.max_loss is None):
            raise Error("A metric and max_loss go together. Give both.")
        if self.metric is not None and not callable(self.metric):
            raise Error("A metric is a function of the outputs and the labels that returns a number.")
        if self.max_loss is not None and not (_is_number(self.max_loss) and self.max_loss >= 0):
            raise Error(f"max_loss is a number from 0 up, not {self.max_loss!r}.")
        if not self.is_about_quality and self.size is None:
            raise Error("There is nothing to search for. Give target_snr, target_size, or a metric with max_loss.")

    @property
    def is_about_quality(self) -> bool:
        return self.snr is not None or self.metric is not None

    def is_met(self, score: Score, *, with_margin: bool = False) -> bool:
        if self.snr is not None and score.snr < self.snr + with_margin * score.spread:
            return False
        if score.metric is None or score.float_metric is None or self.max_loss is None:
            return True
        return score.float_metric - score.metric <= self.max_loss + 1e-9 * abs(score.float_metric)

    def __str__(self) -> str:
        parts = [
            self.snr is not None and f"{self.snr:g} dB",
            self.max_loss is not None and f"a loss of at most {self.max_loss:g}",
            self.size is not None and f"at most {self.size:,} bytes",
        ]
        return " and ".join(part for part in parts if part)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray | Sequence[np.ndarray]:
    """Along the first axis, or as a list if the other axes differ."""
    arrays = [np.atleast_1d(array) for array in arrays]
    return np.concatenate(arrays) if len({array.shape[1:] for array in arrays}) == 1 else arrays


def _spread(calls: Sequence[Closeness]) -> float:
    """One standard error of the difference between the SNRs of two such sets of samples."""
    signals, noises = np.array([(each.signal, each.noise) for each in calls]).T
    if len(calls) < 2 or not (signals.sum() and 0 < noises.sum() < math.inf):
        return 0.0
    error = np.std(noises / noises.sum() - signals / signals.sum(), ddof=1) * math.sqrt(2 * len(calls))
    return min(_MAX_MARGIN, 10 * math.log10(1 + error))


class Judge:
    """Scores simulated models on one set of samples."""

    def __init__(self, float_model: Simulation, batches: Sequence[Batch], metric: Metric | None) -> None:
        self._float_model, self._batches, self._metric = float_model, batches, metric
        self._kept: list[Arrays] = []
        self._float_metric = self._measure([self._expected(at) for at in range(len(batches))]) if metric else None

    def _expected(self, position: int) -> Arrays:
        if position < len(self._kept):
            return self._kept[position]
        answer = self._float_model.answer(self._batches[position])
        if position == len(self._kept) and sum(each.nbytes for each in answer.values()) * position < _KEPT_BYTES:
            self._kept.append(answer)
        return answer

    def _measure(self, answers: Sequence[Arrays]) -> float | None:
        if not self._metric:
            return None
        labels = [batch.labels for batch in self._batches if batch.labels is not None]
        outputs = {name: _joined([answer[name] for answer in answers]) for name in answers[0]}
        value = self._metric(outputs, _joined(labels) if labels else None)
        try:
            return float(value)
        except (TypeError, ValueError):
            raise Error(f"The metric returned {type(value).__name__}. Return one number; higher is better.") from None

    def score(self, model: Model) -> Score:
        simulation, whole, calls, answers = Simulation(model.program), Comparison(), [], []
        for position, batch in enumerate(self._batches):
            actual, expected = simulation.answer(batch), self._expected(position)
            calls.append(Comparison())
            for comparison in whole, calls[-1]:
                comparison.add(actual, expected)
            answers += [actual] if self._metric else []
        worst = min(whole.outputs, key=lambda name: whole.outputs[name].snr)
        spread = _spread([call.outputs[worst] for call in calls])
        return Score(whole.snr, spread, self._measure(answers), self._float_metric)
