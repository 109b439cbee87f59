"""What compression cost: the compiled model's outputs against the float model's, and the thresholds."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pyqpipe.samples import Batch
from pyqpipe.session.signature import Signature
from pyqpipe.simulation.measures import Metric, Tally, check_metric, tallies_for
from pyqpipe.simulation.metrics import MIN_AGREEMENT, MIN_SNR, Accuracy, Closeness
from pyqpipe.simulation.tokens import Predictions, tokens_and_logits
from pyqpipe.validation.report import CompressionVerdict, OutputQuality
from qpipe_dialect.errors import Error

MAX_ACCURACY_LOSS = 5.0  # points


@dataclass(frozen=True)
class Thresholds:
    min_snr: float = MIN_SNR
    min_agreement: float | None = None
    max_accuracy_loss: float = MAX_ACCURACY_LOSS
    metric: Metric | None = None
    max_loss: float | None = None

    def __post_init__(self) -> None:
        check_metric(self.metric, self.max_loss)
        if np.isnan([self.min_snr, self.max_accuracy_loss]).any():
            raise Error("A threshold must be a number, not NaN.")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 100:
            raise Error(f"The least agreement is a percentage from 0 to 100, not {self.min_agreement}.")


class Quality:
    def __init__(self, signature: Signature, metric: Metric | None = None) -> None:
        self._signature, self._metric, self._tallies = signature, metric, list[Tally]()
        self._has_begun = False
        self._outputs, self._language, self._predictions = (
            signature.outputs,
            tokens_and_logits(signature),
            Predictions(),
        )
        self.ignored_labels = False  # no output fits them
        self.closeness = {spec.name: Closeness(may_be_scores=not spec.features) for spec in signature.outputs}
        self._accuracy: dict[str, tuple[Accuracy, Accuracy]] = defaultdict(lambda: (Accuracy(), Accuracy()))

    def add(self, actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], batch: Batch) -> None:
        for name, closeness in self.closeness.items():
            closeness.add(actual[name], expected[name])
        if not self._has_begun:
            self._has_begun, self._tallies = True, tallies_for(self._metric, self._signature, expected, batch)
        for tally in self._tallies:
            tally.add(actual, expected, batch)
        if self._language and actual[self._language[1]].shape == expected[self._language[1]].shape:
            tokens, logits = self._language
            self._predictions.add(actual[logits], expected[logits], batch.unpadded(batch.inputs[tokens]))
        if (labels := batch.labels) is None or any(tally.takes_labels for tally in self._tallies):
            return
        for name in (
            spec.name for spec in self._outputs if not spec.features
        ):  # the first output that can be a prediction of these labels
            output = expected[name]
            is_scores = (
                output.dtype.kind == "f" and output.ndim > 0 and 1 < output.shape[-1] == output.size / labels.size
            )
            if is_scores and labels.max() >= output.shape[-1]:
                raise Error(
                    f"There is a label {labels.max()}, but {name!r} has {output.shape[-1]} classes. Count them from 0."
                )
            if is_scores or (output.dtype.kind != "f" and output.size == labels.size):
                for accuracy, outputs in zip(self._accuracy[name], (actual, expected), strict=True):
                    accuracy.add(outputs[name], labels)
                return
        self.ignored_labels = True

    def verdict(self, thresholds: Thresholds) -> CompressionVerdict:
        results = []
        for spec in self._outputs:
            closeness, (ours, theirs), failures = self.closeness[spec.name], self._accuracy[spec.name], []
            if closeness.snr < thresholds.min_snr:
                failures.append(f"the signal-to-noise ratio is under {thresholds.min_snr:g} dB")
            least = (
                MIN_AGREEMENT.get(len(spec.shape), 0) if thresholds.min_agreement is None else thresholds.min_agreement
            )
            if closeness.agreement is not None and closeness.agreement < least:
                failures.append(f"the top-1 agreement is under {least:g}%")
            if 100 * (theirs.right - ours.right) > thresholds.max_accuracy_loss * theirs.count:
                failures.append(f"the accuracy fell by more than {thresholds.max_accuracy_loss:g} points")
            figures = closeness.snr, closeness.cosine, closeness.agreement, ours.percent, theirs.percent
            tokens = self._predictions if self._language and spec.name == self._language[1] else Predictions()
            of_text = tokens.kl_divergence, *tokens.perplexities
            results.append(OutputQuality(spec.name, *figures, tuple(failures), *of_text, closeness.is_one_number))
        if thresholds.min_agreement is not None and all(result.agreement is None for result in results):
            raise Error("No output holds scores of classes, so there is no top-1 agreement. Use the least SNR instead.")
        measures = tuple(figure for tally in self._tallies if (figure := tally.figure()))
        most = thresholds.max_loss
        if self._metric is not None and not measures:
            raise Error(f"The samples give too little to measure {self._metric} on. Give more of them.")
        missed = (
            f"{each.name}: the loss is over {most:g}" for each in measures if most is not None and each.loses(most)
        )
        return CompressionVerdict(tuple(results), measures, tuple(missed))
