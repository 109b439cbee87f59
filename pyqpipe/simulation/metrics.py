"""How close one output is to another, summed up over batches in fixed memory."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

EXACT = 110.0  # dB: above it, there is only float32's own rounding
MIN_SNR = 10.0  # dB. Healthy int8 models have more than 15.
# By the output's rank. Embeddings and tokens have many near ties, so even healthy ones change their largest entry.
MIN_AGREEMENT = {2: 80.0, 3: 50.0}

MAX_SNR = 200.0  # dB; what equal outputs get, since JSON has no infinity


def _rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values) if values.ndim > 1 else 1, -1)


@dataclass
class Closeness:
    signal: float = 0.0
    noise: float = 0.0
    cosines: float = 0.0
    rows: int = 0
    same_top: int = 0
    tops: int = 0
    may_be_scores: bool = True
    is_one_number: bool = True  # for each sample, whose cosine then tells only its sign

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        if actual.shape != expected.shape:
            self.noise = math.inf
            return
        if not expected.size:
            return
        if self.may_be_scores and expected.dtype.kind == "f" and expected.ndim in (2, 3) and expected.shape[-1] > 1:
            same = actual.argmax(-1) == expected.argmax(-1)
            self.same_top, self.tops = self.same_top + int(same.sum()), self.tops + same.size
        # An infinity or a NaN that both have is no error. One that only one has is an infinite error.
        shared = ~np.isfinite(expected) & ((actual == expected) | (np.isnan(actual) & np.isnan(expected)))
        ours, theirs = (_rows(np.where(shared, 0, each).astype(np.float64)) for each in (actual, expected))
        self.rows += len(theirs)
        self.is_one_number &= theirs.shape[1] == 1
        if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
            self.noise = math.inf
            return
        self.signal += float(np.square(theirs).sum())
        self.noise += float(np.square(ours - theirs).sum())
        lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
        equal = (ours == theirs).all(1).astype(np.float64)
        self.cosines += float(np.divide((ours * theirs).sum(1), lengths, out=equal, where=lengths > 0).sum())

    @property
    def snr(self) -> float:
        """Signal to noise, in dB."""
        if not self.noise:
            return MAX_SNR
        ratio = self.signal / self.noise
        return min(MAX_SNR, max(-MAX_SNR, 10 * math.log10(ratio))) if ratio else -MAX_SNR

    @property
    def cosine(self) -> float:
        """The mean over samples."""
        return self.cosines / self.rows if self.rows else 1.0

    @property
    def agreement(self) -> float | None:
        """The percentage of rows whose largest entry is the same, for outputs that could be scores of classes."""
        return 100 * self.same_top / self.tops if self.tops else None


class Comparison:
    """The closeness of each output of one model to that of another."""

    def __init__(self) -> None:
        self.outputs: dict[str, Closeness] = defaultdict(Closeness)

    def add(self, actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> None:
        for name, array in expected.items():
            self.outputs[name].add(actual[name], array)

    @property
    def snr(self) -> float:
        """Of the worst output."""
        return min((each.snr for each in self.outputs.values()), default=MAX_SNR)


@dataclass
class Accuracy:
    right: int = 0
    count: int = 0

    def add(self, output: np.ndarray, labels: np.ndarray) -> None:
        """`output` holds scores along its last axis, or classes. Negative labels mark positions to leave out."""
        predicted = output.argmax(-1) if output.size != labels.size else output
        self.right += int(((predicted.reshape(labels.shape) == labels) & (labels >= 0)).sum())
        self.count += int((labels >= 0).sum())

    @property
    def percent(self) -> float | None:
        return 100 * self.right / self.count if self.count else None
