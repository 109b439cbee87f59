"""What a search must reach, and how a model is scored against that."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from pyqpipe.model import Model
from pyqpipe.samples import Batch
from pyqpipe.simulation.measures import Figure, Metric, check_metric, tallies_for
from pyqpipe.simulation.metrics import Closeness, Comparison
from pyqpipe.simulation.opened import Arrays, Simulation
from qpipe_dialect.errors import Error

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
    figure: Figure | None = None  # the same two, with their name and what more is known of them
    interval: tuple[float, float] | None = None  # that holds the dB on all such samples, with 95% confidence

    def __str__(self) -> str:
        interval = "" if self.interval is None else " ({:.1f} to {:.1f}, with 95% confidence)".format(*self.interval)
        return f"{self.snr:.1f} dB{interval}" + (f"; {self.figure}" if self.figure else "")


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
        check_metric(self.metric, self.max_loss)
        if not self.is_about_quality and self.size is None:
            raise Error("There is nothing to search for. Give target_snr, target_size, or a metric with max_loss.")

    @property
    def is_about_quality(self) -> bool:
        return self.snr is not None or self.metric is not None

    def is_met(self, score: Score, *, with_margin: bool = False) -> bool:
        if self.snr is not None and score.snr < self.snr + with_margin * score.spread:
            return False
        return score.figure is None or self.max_loss is None or not score.figure.loses(self.max_loss)

    def doubts(self, score: Score, samples: int) -> list[str]:
        """What so few samples cannot show."""
        found, figure = [], score.figure
        if self.snr is not None and (score.interval is None or score.interval[0] < self.snr):
            found.append(f"{samples} samples are too few to be sure of {self.snr:g} dB. Give more with --data")
        if figure and figure.most_loss is None:
            found.append(
                f"the metric was measured on {samples} samples. If it counts right answers, a loss on "
                f"{min(3 / samples, 1):.1%} of all inputs can go unseen"
            )
        elif figure and (figure.most_loss or 0) > (self.max_loss or 0):
            found.append(f"{samples} samples are too few to be sure of a loss under {self.max_loss:g}")
        return found

    def __str__(self) -> str:
        parts = [
            self.snr is not None and f"{self.snr:g} dB",
            self.max_loss is not None and f"a loss of at most {self.max_loss:g}",
            self.size is not None and f"at most {self.size:,} bytes",
        ]
        return " and ".join(part for part in parts if part)


def _error(parts: Sequence[Closeness]) -> float | None:
    """The standard error of the noise as a share of the signal, relative to that share."""
    signals, noises = np.array([(each.signal, each.noise) for each in parts]).T
    if len(parts) < 2 or not (signals.sum() and noises.sum() < math.inf):
        return None
    shares = noises / noises.sum() - signals / signals.sum() if noises.sum() else noises
    return float(np.std(shares, ddof=1) * math.sqrt(len(parts)))


def _interval(snr: float, error: float | None, count: int, looks: int) -> tuple[float, float] | None:
    """Each look at the same samples is a further chance to be misled, so it widens the interval."""
    if error is None:
        return None
    z, freedom = NormalDist().inv_cdf(1 - 0.025 / looks), count - 1
    student = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    width = 10 / math.log(10) * student * error
    return snr - width, snr + width


class Judge:
    """Scores simulated models on one set of samples."""

    def __init__(self, float_model: Simulation, batches: Sequence[Batch], metric: Metric | None) -> None:
        self._float_model, self._batches, self._metric = float_model, batches, metric
        self._kept: list[Arrays] = []

    def _expected(self, position: int) -> Arrays:
        if position < len(self._kept):
            return self._kept[position]
        answer = self._float_model.answer(self._batches[position])
        if position == len(self._kept) and sum(each.nbytes for each in answer.values()) * position < _KEPT_BYTES:
            self._kept.append(answer)
        return answer

    def score(self, model: Model, looks: int = 1) -> Score:
        """`looks` counts the models that these samples have judged, with this one."""
        simulation, whole, parts = Simulation(model.program), Comparison(), list[Comparison]()
        first = self._expected(0), self._batches[0]
        tallies = [] if self._metric is None else tallies_for(self._metric, model.signature, *first)
        for position, batch in enumerate(self._batches):
            actual, expected = simulation.answer(batch), self._expected(position)
            whole.add(actual, expected)
            by_sample = all(each.shape[:1] == (batch.count,) for each in (*actual.values(), *expected.values()))
            for rows in [slice(at, at + 1) for at in range(batch.count)] if by_sample else [...]:
                parts.append(Comparison())
                parts[-1].add(*({name: array[rows] for name, array in each.items()} for each in (actual, expected)))
            for tally in tallies:
                tally.add(actual, expected, batch)
        worst = min(whole.outputs, key=lambda name: whole.outputs[name].snr)
        error = _error([each.outputs[worst] for each in parts])
        spread = min(_MAX_MARGIN, 10 * math.log10(1 + (error or 0) * math.sqrt(2)))
        figure = tallies[0].figure(looks) if tallies else None
        if tallies and figure is None:
            raise Error(f"The samples give too little to measure {self._metric} on. Give more of them.")
        ours, theirs = (figure.value, figure.float_value) if figure else (None, None)
        return Score(whole.snr, spread, ours, theirs, figure, _interval(whole.snr, error, len(parts), looks))
