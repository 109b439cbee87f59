"""How close a language model's predictions are to the float model's."""

import math
from dataclasses import dataclass

import numpy as np

from pyqpipe.session.signature import Signature

_SLAB = 1 << 18  # logits that are worked on at once


def tokens_and_logits(signature: Signature) -> tuple[str, str] | None:
    """The names of an input of tokens, and of an output that scores the whole vocabulary for each of them."""
    indices = {spec.bounds[1] + 1: spec.name for spec in signature.inputs if spec.bounds and len(spec.shape) == 2}
    vocabulary = max(indices, default=None)  # positions and types of tokens index smaller tables
    for spec in signature.outputs:
        if vocabulary and spec.shape[2:] == (vocabulary,) and np.dtype(spec.dtype).kind == "f":
            return indices[vocabulary], spec.name
    return None


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    lowered = np.maximum(logits.astype(np.float32) - logits.max(-1, keepdims=True), -1e30)  # a mask may be -inf
    return lowered - np.log(np.exp(lowered).sum(-1, np.float64, keepdims=True))


@dataclass
class Predictions:
    """Sums over tokens, in nats."""

    divergence: float = 0.0
    count: int = 0
    surprise: float = 0.0
    float_surprise: float = 0.0
    followed: int = 0  # the tokens whose next one is known

    def add(self, actual: np.ndarray, expected: np.ndarray, tokens: np.ndarray | None = None) -> None:
        """Logits are [batch, token, vocabulary]."""
        following = np.full(expected.shape[:2], -1)
        if tokens is not None and tokens.shape == following.shape:
            following[:, :-1] = tokens[:, 1:]
        parts = max(1, min(expected.size // _SLAB, following.size))
        flat = (each.reshape(following.size, each.shape[2]) for each in (actual, expected, following[..., None]))
        for ours, theirs, after in zip(*(np.array_split(each, parts) for each in flat), strict=True):
            with np.errstate(invalid="ignore"):
                ours, theirs, known = _log_softmax(ours), _log_softmax(theirs), np.flatnonzero(after >= 0)
            self.divergence += float(np.einsum("tv,tv", np.exp(theirs), theirs - ours))
            self.surprise -= float(ours[known, after[known, 0]].sum())
            self.float_surprise -= float(theirs[known, after[known, 0]].sum())
            self.count, self.followed = self.count + len(theirs), self.followed + len(known)

    @property
    def kl_divergence(self) -> float | None:
        """None if there was nothing to compare, or a NaN."""
        return max(self.divergence / self.count, 0.0) if self.count and math.isfinite(self.divergence) else None

    @property
    def perplexities(self) -> tuple[float | None, float | None]:
        """The model's, and the float model's."""
        if not self.followed or not math.isfinite(self.surprise + self.float_surprise):
            return None, None
        ours, theirs = (math.exp(min(each / self.followed, 700)) for each in (self.surprise, self.float_surprise))
        return ours, theirs
