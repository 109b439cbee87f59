"""Tells texts and images from arrays, and prepares them as the model asks."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pyqpipe.samples.images import Images
from pyqpipe.samples.raw import Prepared, RawSamples
from pyqpipe.samples.sentences import prepare_sentences
from pyqpipe.samples.sources import TEXT_SUFFIXES, holds_images, is_raw
from pyqpipe.samples.text import TextFile
from pyqpipe.session.answering.batching import as_texts
from pyqpipe.session.answering.images import ImageInputs
from pyqpipe.session.answering.texts import TextInputs
from pyqpipe.session.signature import TensorSpec
from pyqpipe.session.usage import Attached, Carried


def _from_list(items: Sequence[Any], specs: Sequence[TensorSpec], carried: Carried) -> Prepared[Any] | None:
    names, usage, notices = [f"Item {at} of the samples" for at in range(len(items))], carried.usage, list[str]()
    if usage.text and carried.tokenizer and all(texts := list(map(as_texts, items))):
        rows: Any = [(name, each, None) for name, each in zip(names, texts, strict=True)]
        return prepare_sentences(rows, TextInputs(specs, carried.tokenizer, usage.text), specs, carried, notices)
    if usage.images:
        rows = [(name, each, None) for name, each in zip(names, items, strict=True)]
        return Prepared(rows, partial(ImageInputs(specs, usage.images).arrays, notices=notices), notices, carried)
    return None


def _is_text_or_image(item: Any) -> bool:
    return isinstance(item, os.PathLike) or as_texts(item) is not None or hasattr(item, "getbands")


def prepared(source: Any, specs: Sequence[TensorSpec], attached: Attached) -> Prepared[Any] | None:
    """None if the source holds arrays."""
    if isinstance(source, RawSamples):
        return source.prepare(specs, Carried.of(attached))
    if isinstance(source, list | tuple) and source and _is_text_or_image(source[0]):
        return _from_list(source, specs, Carried.of(attached))
    if not isinstance(source, str | os.PathLike) or not is_raw(path := Path(source)):
        return None
    carried = Carried.of(attached)
    if holds_images(path):
        return Images(path).prepare(specs, carried)
    is_text = path.suffix.lower() in TEXT_SUFFIXES or (carried.tokenizer and path.is_file())
    return TextFile(path).prepare(specs, carried) if is_text else None
