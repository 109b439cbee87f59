"""`Classifier`: from texts, pairs of texts or images to classes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyqpipe.session.answering.batching import Batcher, Row
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.usage import Usage
from pyqpipe.support.files import StrPath
from qpipe_dialect.errors import Error


class Answer(NamedTuple):
    label: str
    score: float


class Tag(NamedTuple):
    token: str
    label: str
    score: float


def scores_of(usage: Usage, logits: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float32)
    if usage.activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    if usage.activation == "softmax":
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)
    return logits


def best_of(usage: Usage, logits: np.ndarray) -> Answer:
    best = int(logits.argmax())
    return Answer(usage.labels[best], float(scores_of(usage, logits)[best]))


def tags_of(usage: Usage, tokenizer: Any, ids: Sequence[int], logits: np.ndarray) -> list[Tag]:
    """The tokens that the tokenizer adds around a text get none."""
    added = tokenizer.encode("").ids
    rows = zip(ids, logits, strict=True)
    return [Tag(tokenizer.id_to_token(token), *best_of(usage, row)) for token, row in rows if token not in added]


class Classifier:
    """A compiled classifier, reranker or tagger, with the preprocessing and the `labels` of its checkpoint.

    Its methods take any number of texts, pairs of texts or images, and answer in their order. One input outside a
    list gives one answer. An image is a path, one of Pillow's, or an array of uint8. Threads may share one.
    """

    def __init__(self, model: StrPath | Compiled, threads: int | None = None) -> None:
        self._batcher = batcher = Batcher(model, threads)
        if batcher.usage.task not in ("classes", "tags") or batcher.usage.output is None:
            other = "Run it in an Encoder" if batcher.usage.task else "Build it from its checkpoint, or use a Session"
            raise Error(f"{batcher.name} names no classes. {other}.")
        self._usage, self._output = batcher.usage, batcher.usage.output
        self.labels, self.threads = tuple(batcher.usage.labels), batcher.session.threads

    def _rows(self, inputs: Any) -> tuple[Iterator[Row], bool]:
        listed, is_one = self._batcher.listed(inputs)
        return self._batcher.rows(listed, self._output), is_one

    def classify(self, inputs: Any) -> Any:
        """The likeliest `(label, score)` for each input. A tagger gives a list of `(token, label, score)` for each."""
        (rows, is_one), texts = self._rows(inputs), self._batcher.texts
        answers: list[Any] = [
            tags_of(self._usage, texts.library, row.ids, row.values)
            if texts and self._usage.task == "tags"
            else best_of(self._usage, row.values)
            for row in rows
        ]
        return answers[0] if is_one else answers

    def scores(self, inputs: Any) -> np.ndarray:
        """A row for each input with each label's score, or one number if there is one label, as a reranker has.

        They come after the softmax or the sigmoid that the checkpoint asks for.
        """
        if self._usage.task == "tags":
            raise Error("This model labels each token, so its texts have no one row of scores. Call classify.")
        rows, is_one = self._rows(inputs)
        scores = scores_of(self._usage, np.array([row.values for row in rows]).reshape(-1, len(self.labels)))
        scores = scores[:, 0] if len(self.labels) == 1 else scores
        return scores[0] if is_one else scores
