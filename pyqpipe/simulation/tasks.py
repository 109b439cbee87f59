"""Reads a model's outputs as its task does: as a transcript, as boxes, or as vectors with neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

import numpy as np

from pyqpipe.samples import Batch
from pyqpipe.session.signature import Signature
from pyqpipe.simulation.tokens import tokens_and_logits

Outputs = Mapping[str, np.ndarray]

_BLANKS = 0.2  # the least share of frames in which a transcript's blank wins
_CONFIDENT, _SAME_BOX, _DOUBLE = 0.5, 0.5, 0.7  # a score, and two overlaps
_NEAREST, _FEWEST_VECTORS, _MOST_VECTORS, _NARROWEST = 10, 10, 2000, 32


class Task:
    """Its figure is a percentage: the sum of one count over the samples, by the sum of another."""

    name: ClassVar[str]
    title: ClassVar[str]
    needs: ClassVar[str]
    counts_errors: ClassVar[bool] = False
    takes_labels: ClassVar[bool] = False
    most: ClassVar[float] = np.inf  # samples

    @classmethod
    def fitting(cls, signature: Signature, outputs: Outputs, *, is_asked: bool) -> "Task | None":
        """By the float model's first outputs. Unless it `is_asked` for, they must clearly be the task's."""
        raise NotImplementedError

    def read(self, outputs: Outputs, batch: Batch) -> list[Any]:
        """What is kept of each sample."""
        raise NotImplementedError

    def counts(self, answers: Sequence[Any], truths: Sequence[Any]) -> np.ndarray:
        """[sample, 2]."""
        raise NotImplementedError


def _floats(outputs: Outputs, *ranks: int) -> dict[str, np.ndarray]:
    return {name: each for name, each in outputs.items() if each.dtype.kind == "f" and each.ndim in ranks and each.size}


def edit_distance(first: Sequence[object], second: Sequence[object]) -> int:
    numbers: dict[object, int] = {}
    ours, theirs = (np.array([numbers.setdefault(x, len(numbers)) for x in each], int) for each in (first, second))
    row = places = np.arange(len(theirs) + 1)
    for symbol in ours:
        best = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (theirs != symbol))])
        row = np.minimum.accumulate(best - places) + places
    return int(row[-1])


@dataclass(frozen=True)
class Characters(Task):
    """Greedy CTC decoding of scores for each frame."""

    name, title, needs = "characters", "character errors", "scores as [sample, frame, symbol]"
    counts_errors = takes_labels = True

    output: str
    blank: int

    @classmethod
    def fitting(cls, signature: Signature, outputs: Outputs, *, is_asked: bool) -> "Task | None":
        is_other = any(spec.bounds for spec in signature.inputs) or len(outputs) > 1
        for name, scores in _floats(outputs, 3).items() if is_asked or not is_other else ():
            shares = np.bincount(scores.argmax(-1).ravel(), minlength=scores.shape[-1]) / scores[..., 0].size
            blank = 0 if shares[0] >= shares[-1] else len(shares) - 1
            if is_asked and shares[blank] < _BLANKS:
                blank = int(shares.argmax())
            if is_asked or (shares[blank] >= _BLANKS and np.count_nonzero(shares) > 3):
                return cls(name, blank)
        return None

    def read(self, outputs: Outputs, batch: Batch) -> list[Any]:
        rows = outputs[self.output].argmax(-1).tolist()
        return [[symbol for symbol, _ in groupby(row) if symbol != self.blank] for row in rows]

    def counts(self, answers: Sequence[Any], truths: Sequence[Any]) -> np.ndarray:
        return np.array([(edit_distance(ours, truth), len(truth)) for ours, truth in zip(answers, truths, strict=True)])


class Words(Characters):
    """The commonest symbol is taken for the space."""

    name, title = "words", "word errors"

    @classmethod
    def fitting(cls, signature: Signature, outputs: Outputs, *, is_asked: bool) -> "Task | None":
        return super().fitting(signature, outputs, is_asked=True) if is_asked else None

    def counts(self, answers: Sequence[Any], truths: Sequence[Any]) -> np.ndarray:
        space = np.bincount([symbol for truth in truths for symbol in truth] or [0]).argmax()

        def words(texts: Sequence[Any]) -> list[Any]:
            return [[tuple(run) for gap, run in groupby(each, lambda x: x == space) if not gap] for each in texts]

        return super().counts(words(answers), words(truths))


def _overlaps(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Intersection over union, from corners."""
    common = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
    whole = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - common
    return common / np.where(whole > 0, whole, np.inf)


@dataclass(frozen=True)
class Boxes(Task):
    """The confident boxes that both models find, with one class. It is the F1 score against the float model's."""

    name, title = "boxes", "matched boxes"
    needs = "boxes as [sample, box, 4] with scores as [sample, box, class], or both as [sample, 4 + class, box]"

    boxes: str
    scores: str  # the same output, if it holds both
    has_corners: bool  # or else centres and sizes
    scoring: str

    @classmethod
    def fitting(cls, signature: Signature, outputs: Outputs, *, is_asked: bool) -> "Task | None":
        found = _floats(outputs, 3)
        pairs = [
            (boxes, scores)
            for boxes in found
            for scores in found
            if boxes != scores and found[boxes].shape == (*found[scores].shape[:2], 4)
        ]
        pairs += [(name, name) for name, each in found.items() if is_asked and 4 < each.shape[1] < each.shape[2]]
        if not pairs:
            return None
        boxes, scores = cls(*pairs[0], False, "")._parts(outputs)
        scoring = "softmax" if np.mean(scores.argmax(-1) == scores.shape[-1] - 1) > 0.3 else "sigmoid"
        is_probability = scores.min() >= 0 and scores.max() <= 1
        return cls(*pairs[0], bool((boxes[..., 2:] >= boxes[..., :2]).all()), "" if is_probability else scoring)

    def _parts(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        if self.boxes != self.scores:
            return outputs[self.boxes], outputs[self.scores]
        both = outputs[self.boxes].swapaxes(1, 2)
        return both[..., :4], both[..., 4:]

    def read(self, outputs: Outputs, batch: Batch) -> list[Any]:
        (boxes, scores), found = self._parts(outputs), []
        if not self.has_corners:
            boxes = np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
        with np.errstate(invalid="ignore"):
            if self.scoring == "softmax":  # whose last class is "no object"
                scores = np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))[..., :-1]
            elif self.scoring:
                scores = np.exp(-np.logaddexp(0, -scores))
        for corners, best, classes in zip(boxes, scores.max(-1), scores.argmax(-1), strict=True):
            kept: list[int] = []
            for at in (at for at in np.argsort(-best, kind="stable") if best[at] >= _CONFIDENT):
                if not ((_overlaps(corners[at], corners[kept]) > _DOUBLE) & (classes[kept] == classes[at])).any():
                    kept.append(at)
            found.append((corners[kept], classes[kept]))
        return found

    def counts(self, answers: Sequence[Any], truths: Sequence[Any]) -> np.ndarray:
        rows = []
        for (boxes, classes), (wanted, their_classes) in zip(answers, truths, strict=True):
            free = np.ones(len(wanted), bool)
            for box, number in zip(boxes, classes, strict=True):
                overlaps = _overlaps(box, wanted) * (free & (their_classes == number))
                if overlaps.max(initial=0) >= _SAME_BOX:
                    free[overlaps.argmax()] = False
            rows.append((2 * np.count_nonzero(~free), len(boxes) + len(wanted)))
        return np.array(rows)


@dataclass(frozen=True)
class Neighbours(Task):
    """How many of each sample's nearest others, by cosine, stay among its nearest."""

    name, title = "neighbours", "shared nearest neighbours"
    needs, most = "vectors as [sample, feature] or [sample, token, feature]", _MOST_VECTORS

    output: str
    mask: str | None  # the input that marks real tokens

    @classmethod
    def fitting(cls, signature: Signature, outputs: Outputs, *, is_asked: bool) -> "Task | None":
        found = _floats(outputs, 2, 3)
        known = [spec.name for spec in signature.outputs if spec.features and spec.name in found]
        masks = [spec.name for spec in signature.inputs if not spec.bounds and np.dtype(spec.dtype).kind in "ib"]
        is_encoder = any(spec.bounds for spec in signature.inputs) and not tokens_and_logits(signature)
        wide = [name for name, each in found.items() if is_asked or (is_encoder and each.shape[-1] >= _NARROWEST)]
        return cls((known or wide)[0], masks[0] if masks else None) if known or wide else None

    def read(self, outputs: Outputs, batch: Batch) -> list[Any]:
        vectors = outputs[self.output].astype(np.float32)
        if vectors.ndim == 3:
            mask = None if self.mask is None else batch.unpadded(batch.inputs[self.mask]) != 0
            vectors = (
                vectors * mask[..., None] if mask is not None and mask.shape == vectors.shape[:2] else vectors
            ).sum(1)
        return list(np.nan_to_num(vectors, posinf=0, neginf=0))

    def counts(self, answers: Sequence[Any], truths: Sequence[Any]) -> np.ndarray:
        if len(truths) < _FEWEST_VECTORS or len({each.shape for each in (*answers, *truths)}) > 1:
            return np.zeros((0, 2))
        count, nearest = min(_NEAREST, len(truths) // 5), []
        for vectors in np.array(answers, np.float64), np.array(truths, np.float64):
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
            np.fill_diagonal(cosines := vectors @ vectors.T, -np.inf)
            nearest.append(np.argsort(-cosines, 1, kind="stable")[:, :count])
        return np.array([(len({*ours} & {*theirs}), count) for ours, theirs in zip(*nearest, strict=True)])


TASKS: Mapping[str, type[Task]] = {each.name: each for each in (Characters, Words, Boxes, Neighbours)}
