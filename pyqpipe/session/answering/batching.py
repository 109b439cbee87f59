"""Runs a model on any number of texts or images."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyqpipe.session.answering.images import ImageInputs
from pyqpipe.session.answering.texts import TextInputs, Texts, Tokens
from pyqpipe.session.answering.workers import Workers
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.session import Session
from pyqpipe.session.usage import Carried
from pyqpipe.support.files import StrPath
from qpipe_dialect.errors import Error

_TEXTS, _IMAGES = 1 << 14, 128  # that are taken from the inputs at once, which bounds the memory
_TOKENS = 512  # in a call, for each thread: enough to share the reading of weights, and still in the core's cache
_PADDING = 32  # tokens in a call, which cost about what one more call does
_GPU = 16  # a call there takes so many times a core's work


class Row(NamedTuple):
    """The output for one input. That of a text has no padding."""

    values: np.ndarray
    ids: Sequence[int] = ()


def as_texts(item: Any) -> Texts | None:
    """A text or a pair of them, or None for anything else."""
    item = item.tolist() if isinstance(item, np.ndarray) and item.dtype.kind in "UO" else item
    texts = tuple(item) if isinstance(item, tuple | list) else (item,)
    return texts if len(texts) in (1, 2) and all(isinstance(each, str) for each in texts) else None


def by_length(lengths: Sequence[int], most_tokens: int, most_rows: int, padding: int) -> Iterator[list[int]]:
    """The places of the texts in each call. Of `padding` tokens, a call has at most so many."""
    call: list[int] = []
    spare = 0
    for place in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if call:
            spare += (longest := lengths[call[0]]) - lengths[place]
            if spare > padding or len(call) == most_rows or (len(call) + 1) * longest > most_tokens:
                yield call
                call, spare = [], 0
        call.append(place)
    if call:
        yield call


class Batcher:
    def __init__(self, model: StrPath | Compiled, threads: int | None) -> None:
        self.session = Session(model, threads)
        self._workers = Workers(self.session)
        carried, specs = Carried.of(self.session.attached), self.session.signature.inputs
        self.usage, self.name = carried.usage, str(model.path if isinstance(model, Compiled) else model)
        self.texts = self.images = None
        if carried.usage.text and carried.tokenizer:
            self.texts = TextInputs(specs, carried.tokenizer, carried.usage.text)
        elif carried.usage.images:
            self.images = ImageInputs(specs, carried.usage.images)
        else:
            other = "Generator" if carried.language else "Session, or build it from its checkpoint"
            raise Error(f"{self.name} has no rules for encoding or classifying texts or images. Run it in a {other}.")
        first = specs[0].shape[0] if len(specs[0].shape) in (2, 4) else 1
        self._fixed_rows = first if isinstance(first, int) else None

    def listed(self, inputs: Any) -> tuple[Iterable[Any], bool]:
        """The inputs, and whether there was just one, outside a list."""
        is_picture = self.images and isinstance(inputs, np.ndarray) and inputs.dtype.kind in "iuf" and inputs.ndim < 4
        if isinstance(inputs, str | bytes | os.PathLike | Mapping) or is_picture or not isinstance(inputs, Iterable):
            return [inputs], True
        if self.usage.text and self.usage.text.pairs and isinstance(inputs, tuple | list) and len(inputs) == 2:
            return ([inputs], True) if as_texts(inputs) else (inputs, False)
        return inputs, False

    def rows(self, inputs: Iterable[Any], output: str, prompt: str | None = None) -> Iterator[Row]:
        """In the order of the inputs."""
        numbered, size = enumerate(inputs), _TEXTS if self.texts else _IMAGES
        while chunk := list(itertools.islice(numbered, size)):
            if self.texts:
                tokens = self.texts.tokenize([self._checked(*each) for each in chunk], prompt)
                most = self.texts.longest
                full = (number for (number, _), each in zip(chunk, tokens, strict=True) if len(each.ids) == most)
                if self.usage.task == "tags" and (first := next(full, None)) is not None:
                    notice = f"Input {first} fills the model's {most} tokens, and any more get no tags. Split it."
                    warnings.warn(notice, stacklevel=3)
                yield from self._text_rows(self.texts, tokens, output)
            elif self.images:
                yield from self._image_rows(self.images, [item for _, item in chunk], output)

    def _checked(self, number: int, item: Any) -> Texts:
        if (texts := as_texts(item)) is None:
            raise Error(f"Input {number} is {repr(item)[:40]}. This model takes a text, or a pair of texts.")
        if len(texts) == 1 and self.usage.text and self.usage.text.pairs:
            raise Error(f"Input {number} is one text, and this model judges pairs. Give [(first, second), ...].")
        return texts

    def _filled(self, rows: list[Any]) -> list[Any]:
        return rows + rows[-1:] * ((self._fixed_rows or 0) - len(rows))

    def _output(self, session: Session, arrays: dict[str, np.ndarray], output: str) -> np.ndarray:
        values = session.run(arrays)[output]
        return values if len(session.signature.inputs[0].shape) in (2, 4) else values[None]

    def _calls(self, texts: TextInputs, lengths: list[int]) -> list[list[int]]:
        padding = _PADDING if texts.has_mask and self.usage.text and self.usage.text.pads else 0
        if self._fixed_rows:
            return list(by_length(lengths, self._fixed_rows * max(lengths), self._fixed_rows, padding))
        if self._workers.can_share(len(calls := list(by_length(lengths, _TOKENS, len(lengths), padding)))):
            return calls
        cores = self.session.threads if self._workers.on_cpu else _GPU
        return list(by_length(lengths, cores * _TOKENS, len(lengths), cores * padding))

    def _text_rows(self, texts: TextInputs, tokens: list[Tokens], output: str) -> list[Row]:
        def run(session: Session, call: list[int]) -> np.ndarray:
            return self._output(session, texts.arrays(self._filled([tokens[place] for place in call])), output)

        calls, rows = self._calls(texts, [texts.length or len(each.ids) for each in tokens]), {}
        for call, values in zip(calls, self._workers.map(run, calls), strict=True):
            for place, own in zip(call, values, strict=False):
                kept = texts.places(tokens[place], len(own)) if self.usage.task == "tags" else slice(None)
                rows[place] = Row(own[kept], tokens[place].ids)
        return [rows[place] for place in range(len(tokens))]

    def _image_rows(self, images: ImageInputs, items: list[Any], output: str) -> list[Row]:
        name, notices, size = images.spec.name, list[str](), self._fixed_rows or (1 if self._workers.on_cpu else _GPU)

        def run(session: Session, group: list[Any]) -> np.ndarray:
            pixels = self._filled([images.arrays(item, notices)[name] for item in group])
            return self._output(session, {name: np.concatenate(pixels)}, output)[: len(group)]

        results = self._workers.map(run, [items[start : start + size] for start in range(0, len(items), size)])
        for notice in notices:
            warnings.warn(notice, stacklevel=2)
        return [Row(row) for values in results for row in values]
