"""Running text, cut into windows of a language model's tokens."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.samples.raw import Prepared, RawSamples, check_count, spread
from pyqpipe.samples.sentences import Sentences
from pyqpipe.session.generation.text import Tokenizer
from pyqpipe.session.signature import TensorSpec
from pyqpipe.session.usage import NOTHING, Carried
from pyqpipe.support.text import read_text
from qpipe_dialect.errors import Error

_TABLES = (".csv", ".tsv", ".jsonl")
_CHARACTERS = 32  # for each token that is wanted, at most, are tokenized


@dataclass(frozen=True)
class Text(RawSamples):
    """A plain text file, for a language model that came with its tokenizer."""

    _: KW_ONLY
    max_tokens: int = 512  # in a window, if the model takes any length
    limit: int = 32  # the most windows that are taken

    def __post_init__(self) -> None:
        check_count("limit", self.limit)
        check_count("greatest number of tokens", self.max_tokens)

    def prepare(self, specs: Sequence[TensorSpec], carried: Carried = NOTHING) -> Prepared[list[int]]:
        if carried.tokenizer is None or carried.language is None:
            raise Error(f"Text is for a language model that came with its tokenizer. Give {self} as Sentences.")
        [spec], tokenizer, text = specs, Tokenizer(carried.tokenizer), read_text(Path(self.path))
        length = spec.shape[1] if isinstance(spec.shape[1], int) else min(self.max_tokens, carried.language.longest)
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
        return Prepared(list(sources), lambda ids: {spec.name: np.array([ids])}, notices, carried)


@dataclass(frozen=True)
class TextFile(RawSamples):
    """Running text or sentences, whichever the model takes."""

    _: KW_ONLY
    max_tokens: int | None = None
    limit: int | None = None

    def prepare(self, specs: Sequence[TensorSpec], carried: Carried = NOTHING) -> Prepared[Any]:
        is_running = carried.language and Path(self.path).suffix.lower() not in _TABLES
        given: Any = {name: value for name in ("max_tokens", "limit") if (value := getattr(self, name)) is not None}
        return (Text if is_running else Sentences)(self.path, **given).prepare(specs, carried)
