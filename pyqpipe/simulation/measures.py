"""What compression cost in the task's own measure, or in a user's."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Protocol

import numpy as np

from pyqpipe.samples import Batch
from pyqpipe.session.signature import Signature
from pyqpipe.simulation.tasks import TASKS, Outputs, Task
from qpipe_dialect.errors import Error, suggest

Function = Callable[[Mapping[str, Any], Any], float]  # of the outputs and the labels. More is better
Metric = Function | str


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    float_value: float
    loss: float  # how much worse than the float model's it is
    most_loss: float | None = None  # on all such samples, with 95% confidence. A user's function has none
    against: str = ""  # for a percentage: what counts as right

    def loses(self, most: float) -> bool:
        return not self.loss <= most + 1e-9 * abs(self.float_value)

    def __str__(self) -> str:
        if self.most_loss is None:
            return f"{self.name}: {self.value:.4g} (float: {self.float_value:.4g})"
        theirs = f" (float: {self.float_value:.1f}%)" * (self.against == "the labels")
        sure = f"a loss of at most {self.most_loss:.1f} points, with 95% confidence"
        return f"{self.name}: {self.value:.1f}% against {self.against}{theirs}; {sure}"


class Tally(Protocol):
    @property
    def takes_labels(self) -> bool: ...

    def add(self, actual: Outputs, expected: Outputs, batch: Batch) -> None: ...

    def figure(self, looks: int = 1) -> Figure | None:
        """None if the samples gave nothing to count. `looks` says how many models they have judged."""


def check_metric(metric: object, max_loss: object) -> None:
    if isinstance(metric, str) and metric not in TASKS:
        raise Error(f"There is no metric {metric!r}. {suggest(metric, TASKS)}")
    if metric is not None and not isinstance(metric, str) and not callable(metric):
        raise Error(f"A metric is a function of the outputs and the labels, or one of: {', '.join(TASKS)}.")
    if max_loss is not None and metric is None:
        raise Error("max_loss is a loss in a metric. Give both.")
    if max_loss is not None and not (isinstance(max_loss, numbers.Real) and 0 <= float(max_loss) < math.inf):
        raise Error(f"max_loss is a number from 0 up, not {max_loss!r}.")


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray | Sequence[np.ndarray]:
    """Along the first axis, or as a list if the other axes differ."""
    arrays = [np.atleast_1d(array) for array in arrays]
    return np.concatenate(arrays) if len({array.shape[1:] for array in arrays}) == 1 else arrays


class _OwnTally:
    """It holds all outputs, since the function takes them at once."""

    takes_labels = True

    def __init__(self, function: Function) -> None:
        self._function, self._labels = function, list[np.ndarray]()
        self._answers: tuple[list[Outputs], list[Outputs]] = [], []

    def add(self, actual: Outputs, expected: Outputs, batch: Batch) -> None:
        for kept, outputs in zip(self._answers, (actual, expected), strict=True):
            kept.append(outputs)
        self._labels += [] if batch.labels is None else [batch.labels]

    def _value(self, answers: Sequence[Outputs]) -> float:
        outputs = {name: _joined([answer[name] for answer in answers]) for name in answers[0]}
        value = self._function(outputs, _joined(self._labels) if self._labels else None)
        try:
            return float(value)
        except (TypeError, ValueError):
            raise Error(f"The metric returned {type(value).__name__}. Return one number; higher is better.") from None

    def figure(self, looks: int = 1) -> Figure | None:
        ours, theirs = map(self._value, self._answers)
        return Figure(getattr(self._function, "__name__", "metric"), ours, theirs, theirs - ours)


class _TaskTally:
    def __init__(self, task: Task, *, takes_labels: bool) -> None:
        self._task, self.takes_labels = task, takes_labels
        self._ours, self._theirs, self._truths = list[Any](), list[Any](), list[Any]()

    def add(self, actual: Outputs, expected: Outputs, batch: Batch) -> None:
        if len(self._ours) < self._task.most:
            self._ours += self._task.read(actual, batch)
            self._theirs += self._task.read(expected, batch)
            if self.takes_labels and batch.labels is not None:
                self._truths += [
                    [symbol for symbol in row if symbol >= 0] for row in np.atleast_2d(batch.labels).tolist()
                ]

    def figure(self, looks: int = 1) -> Figure | None:
        truths = self._truths or self._theirs
        if not len(self._ours) == len(self._theirs) == len(truths):
            return None
        ours, theirs = (self._task.counts(each, truths) for each in (self._ours, self._theirs))
        if not (ours[:, 1].sum() and theirs[:, 1].sum()):
            return None
        values = [100 * float(each[:, 0].sum() / each[:, 1].sum()) for each in (ours, theirs)]
        # What each sample adds to the difference of the two ratios.
        pulls = [
            (100 * each[:, 0] - x * each[:, 1]) / each[:, 1].sum()
            for each, x in zip((ours, theirs), values, strict=True)
        ]
        error = math.sqrt(np.square(pulls[0] - pulls[1]).sum() * len(ours) / max(len(ours) - 1, 1))
        unseen = 100 * math.log(20 * looks) / float(theirs[:, 1].sum())  # a rate that may well show no case at all
        loss = values[0] - values[1] if self._task.counts_errors else values[1] - values[0]
        most = loss + max(NormalDist().inv_cdf(1 - 0.05 / looks) * error, unseen)
        return Figure(self._task.title, values[0], values[1], loss, most, "the labels" if self._truths else "float")


def tallies_for(metric: Metric | None, signature: Signature, expected: Outputs, batch: Batch) -> list[Tally]:
    """For a `metric`, or without one for the task that the float model's first outputs clearly belong to."""
    if callable(metric):
        return [_OwnTally(metric)]
    kinds = [TASKS[metric]] if metric else TASKS.values()
    task = next(filter(None, (each.fitting(signature, expected, is_asked=bool(metric)) for each in kinds)), None)
    if metric and task is None:
        raise Error(f"The metric {metric} needs {TASKS[metric].needs}. Give a function of your own, in Python.")
    # Unasked, labels may as well be a class for each frame.
    has_transcripts = bool(metric) and batch.labels is not None and batch.labels.ndim == 2
    return [_TaskTally(task, takes_labels=task.takes_labels and has_transcripts)] if task else []
