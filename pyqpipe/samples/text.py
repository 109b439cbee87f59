"""Running text, cut into windows of a language model's tokens."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

import numpy as np

from pyqpipe.model import Model
from pyqpipe.samples.raw import Prepared, RawSamples, check_count, spread
from pyqpipe.samples.sources import holds_images, is_raw
from pyqpipe.session.generation.text import Tokenizer
from pyqpipe.session.language import LANGUAGE, TOKENIZER, Language
from pyqpipe.session.signature import TensorSpec
from pyqpipe.support.text import read_text
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error

_TABLES = (".csv", ".tsv", ".jsonl")
_CHARACTERS = 32  # for each token that is wanted, at most, are tokenized


@dataclass(frozen=True)
class Text(RawSamples):
    """A plain text file, for a model that came with its tokenizer."""

    _: KW_ONLY
    max_tokens: int = 512  # in a window, if the model takes any length
    limit: int = 32  # windows
    tokenizer: bytes | None = field(default=None, repr=False)  # `for_model` fills it in

    def __post_init__(self) -> None:
        check_count("limit", self.limit)
        check_count("greatest number of tokens", self.max_tokens)

    def prepare(self, specs: Sequence[TensorSpec]) -> Prepared[list[int]]:
        if self.tokenizer is None:
            raise Error(
                f"{self} is text, and the model has no tokenizer. For sentences, add --tokenizer tokenizer.json."
            )
        [spec], tokenizer, text = specs, Tokenizer(self.tokenizer), read_text(Path(self.path))
        length = spec.shape[1] if isinstance(spec.shape[1], int) else self.max_tokens
        # Each window starts as a text does: with the tokens that the tokenizer puts first.
        marked, bare = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
        first = marked[: marked.index(bare[0])] if bare and bare[0] in marked[: length - 1] else []
        size, most = length - len(first), _CHARACTERS * length
        pieces = [text[at : at + most] for at in range(0, len(text), most)] if len(text) > most * self.limit else [text]
        encoded = (tokenizer.encode(piece, add_special_tokens=False) for piece in spread(pieces, self.limit))
        windows = [first + ids[at : at + size] for ids in encoded for at in range(0, len(ids), size)]
        whole = [each for each in windows if len(each) == length]
        if isinstance(spec.shape[1], int) or len(whole) >= self.limit:
            windows = whole
        if not windows or not text.strip():
            raise Error(f"{self} has too little text. Give at least {length} tokens; 50 kB of text or more is best.")
        notices = []
        if len(windows) > self.limit:
            notices.append(f"{self.limit} windows of {length} tokens were taken from {self}. --limit takes more")
        sources = [(f"{self}, window {at}", ids, None) for at, ids in enumerate(spread(windows, self.limit))]
        return Prepared(list(sources), lambda ids: {spec.name: np.array([ids])}, notices)


def for_model(source: object, model: Model) -> object:
    """A text file gets the model's own tokenizer, if it has one. Any other source of samples stays as it is."""
    if isinstance(source, str | os.PathLike) and not isinstance(source, RawSamples):
        path = Path(source)
        if not path.is_file() or not is_raw(path) or holds_images(path) or path.suffix.lower() in _TABLES:
            return source
    elif not isinstance(source, Text):
        return source
    with ir_context():
        tokenizer, language = map(model.program.attached, (TOKENIZER, LANGUAGE))
    if tokenizer is None or language is None:
        return source
    text = source if isinstance(source, Text) else Text(source)
    return replace(text, tokenizer=tokenizer, max_tokens=min(text.max_tokens, Language.from_json(language).longest))
