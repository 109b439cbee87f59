"""Answers the passes that need more of the samples than statistics hold."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from pyqpipe.calibration.probe import Probe
from pyqpipe.compiler.targets import find_target
from pyqpipe.model import header
from pyqpipe.samples import Batch, Samples
from pyqpipe.samples.progress import track
from pyqpipe.simulation.metrics import Closeness
from pyqpipe.simulation.stepper import Stepper
from pyqpipe.simulation.tokens import Predictions, tokens_and_logits
from pyqpipe.support.progress import count_up
from qpipe_passes.graph import is_constant
from qpipe_passes.numerics.hessians import Hessian, HessianBuilder, Reading
from qpipe_passes.program import Program, Trial
from qpipe_passes.weights.repair import MOST_SAMPLES

_Task = TypeVar("_Task")

# Each trial runs the rest of the model. All meet the same few samples, so most of their chance is shared.
_TRIAL_SAMPLES, _TRIAL_TOKENS = 4, 128


def _relative_noise(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    total = 0.0
    for ours, theirs in zip(actual, expected, strict=True):
        (closeness := Closeness()).add(ours, theirs)
        total += closeness.noise / (closeness.signal or 1)
    return total


def _kl_divergence(at: int, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    (predictions := Predictions()).add(actual[at], expected[at])
    return predictions.divergence


@dataclass(frozen=True)
class Probed:
    samples: Samples

    def _run(self, program: Program, names: Sequence[str], doing: str) -> Iterator[tuple[Batch, dict[str, np.ndarray]]]:
        probe = Probe(program, list(dict.fromkeys(names)), find_target("cpu"))
        for batch in track(self.samples, doing):
            yield batch, probe.run(batch.inputs)

    def hessians(self, program: Program, readings: Sequence[Reading], *, is_last: bool) -> Mapping[Reading, Hessian]:
        if not is_last:
            self.samples.keep()
        builders = {reading: HessianBuilder(reading.groups, reading.depth) for reading in readings}
        for batch, tensors in self._run(program, [reading.tensor for reading in readings], "Measuring Hessians"):
            for reading, builder in builders.items():
                tensor = tensors[reading.tensor]
                is_summed_first = reading.axis % tensor.ndim == 0  # then the first axis is not the batch
                for rows in reading.rows(tensor if is_summed_first else batch.unpadded(tensor)):
                    builder.add(rows)
        return {reading: builders.pop(reading).result() for reading in readings}

    def peaks(self, program: Program, names: Sequence[str]) -> Mapping[str, float]:
        peaks = dict.fromkeys(names, 0.0)
        for _, tensors in self._run(program, names, "Looking for overflow"):
            peaks = {name: float(np.abs(tensors[name]).max(initial=peak)) for name, peak in peaks.items()}
        return peaks

    def _batches(self, count: int) -> list[Batch]:
        """About `count` samples, evenly spaced."""
        self.samples.keep()
        total = self.samples.total or sum(batch.count for batch in self.samples)
        taken, seen = list[Batch](), 0
        for batch in self.samples:
            if sum(each.count for each in taken) * total <= seen * count:
                taken.append(batch)
            seen += batch.count
        return taken

    def stepper(self, program: Program, count: int) -> Stepper:
        batches = self._batches(count)
        left_out = f"each layer was repaired on {sum(each.count for each in batches)} of the samples, evenly spaced"
        if count == MOST_SAMPLES < (self.samples.total or 0) and left_out not in self.samples.notices:
            self.samples.notices.append(left_out)
        return Stepper(program, batches)

    def divergences(self, program: Program, trials: Sequence[Trial]) -> list[float]:
        """In KL divergence for a language model, and else in the outputs' noise as a share of their power."""
        signature, batches = header.signature_of(program), self._batches(_TRIAL_SAMPLES)
        measure: Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], float] = _relative_noise
        if names := tokens_and_logits(signature):
            outputs = zip(signature.outputs, program.terminator.operands, strict=True)
            measure = partial(
                _kl_divergence, [spec.name for spec, each in outputs if not is_constant(each)].index(names[1])
            )
            batches = [batch := batches[len(batches) // 2]]
            if len(signature.inputs) == 1 and isinstance(signature.inputs[0].shape[1], str):
                batches = [replace(batch, inputs={names[0]: batch.inputs[names[0]][:, :_TRIAL_TOKENS]})]
        stepper = Stepper(program, batches)
        for trial in self.track(trials, "Trying errors in each layer"):
            for number, array in enumerate(stepper.advance([trial.input])[0][: len(batches)]):
                stepper.fork(number, {trial.result: trial.error(array)})
        runs = stepper.finish()
        expected = list(itertools.islice(runs, len(batches)))
        return [sum(measure(next(runs), each) for each in expected) for _ in trials]

    def track(self, tasks: Sequence[_Task], doing: str) -> Iterator[_Task]:
        with count_up(doing, len(tasks)) as advance:
            for task in tasks:
                yield task
                advance()
