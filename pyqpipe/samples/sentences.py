"""A file of sentences as samples."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.samples.raw import Prepared, RawSamples, check_count, spread
from pyqpipe.samples.sentence_files import read_sentences
from pyqpipe.session.signature import TensorSpec
from pyqpipe.support.extras import require
from pyqpipe.support.files import StrPath
from pyqpipe.support.text import read_text
from qpipe_dialect.errors import Error

MAX_TOKENS = 128

# What a tokenizer can give an input, by a pattern for the input's name. The first that matches counts.
_ROLES = {"types": r"type|segment", "mask": r"mask", "positions": r"position", "ids": r"ids|token|word|^input|^x$|text"}
# What word processors and web pages put in place of plain spaces and punctuation.
_TYPOGRAPHY = str.maketrans("\xa0\u202f\u2018\u2019\u201c\u201d\u2013\u2014", "  ''\"\"--")


@dataclass(frozen=True)
class Sentences(RawSamples):
    """Text with a sentence on each line, or a .csv, .tsv or .jsonl file with a column `sentence` or `text`."""

    tokenizer: StrPath  # a tokenizer.json, or the folder that holds one
    _: KW_ONLY
    max_tokens: int | None = None  # for a model that takes any length
    limit: int | None = None

    def __post_init__(self) -> None:
        check_count("limit", self.limit)
        check_count("greatest number of tokens", self.max_tokens)

    def prepare(self, specs: Sequence[TensorSpec]) -> Prepared[tuple[str, ...]]:
        roles, notices = _roles(specs), list[str]()
        fixed = next((spec.shape[-1] for spec in specs if isinstance(spec.shape[-1], int)), None)
        longest = min(filter(None, (fixed, self.max_tokens)), default=MAX_TOKENS)
        in_batches = any(isinstance(rows, int) and rows > 1 for spec in specs for rows in spec.shape[:-1])
        length = fixed or (longest if in_batches else None)
        tokenizer = _tokenizer(Path(self.tokenizer), longest, pairs=False)
        rows = spread(read_sentences(Path(self.path), notices), self.limit)
        if any(len(texts) == 2 for _, texts, _ in rows):
            tokenizer = _tokenizer(Path(self.tokenizer), longest, pairs=True)
        if length and "mask" not in roles.values():
            notices.append(
                f"The model has no input for a mask, so it sees the padding of sentences to {length} tokens."
            )
        return Prepared(rows, partial(_sample, tokenizer, length, longest, roles, notices), notices)


@dataclass(frozen=True)
class _Tokenizer:
    """It cuts and does not pad. The other fields are what its file says about padding."""

    library: Any
    pad_id: int
    pad_type: int
    pads_left: bool

    def encode(self, texts: tuple[str, ...]) -> Any:
        try:
            # Version 1 of the library takes a pair as one argument.
            is_compiled = type(self.library).__name__ == "CompiledTokenizer"
            return self.library.encode(texts) if len(texts) == 2 and is_compiled else self.library.encode(*texts)
        except Exception as error:  # It raises nothing more specific.
            raise Error(
                f"The tokenizer fails on {texts[0][:40]!r}: {error}. Check that it is the model's own."
            ) from None


def _note_typography(tokenizer: _Tokenizer, texts: tuple[str, ...], ids: list[int], notices: list[str]) -> None:
    """They may be meant, so they stay."""
    notice, plain = (
        "No-break spaces, curly quotes and dashes give other tokens than plain ones",
        tuple(text.translate(_TYPOGRAPHY) for text in texts),
    )
    if plain != texts and not any(each.startswith(notice) for each in notices) and tokenizer.encode(plain).ids != ids:
        notices.append(f"{notice}, as in {texts[0][:40]!r}. They are read as they are.")


def _sample(
    tokenizer: _Tokenizer,
    length: int | None,
    longest: int,
    roles: dict[TensorSpec, str],
    notices: list[str],
    texts: tuple[str, ...],
) -> dict[str, np.ndarray]:
    encoding = tokenizer.encode(texts)
    _note_typography(tokenizer, texts, encoding.ids, notices)
    ids = encoding.ids[:longest] or [tokenizer.pad_id]
    if len(ids) == longest and (notice := f"Sentences were cut to {longest} tokens.") not in notices:
        notices.append(notice)
    spare = (length or len(ids)) - len(ids)
    before, after = (spare, 0) if tokenizer.pads_left else (0, spare)

    def padded(values: Iterable[int], filler: int) -> list[int]:
        return [*[filler] * before, *values, *[filler] * after]

    rows = {
        "ids": padded(ids, tokenizer.pad_id),
        "mask": padded([1] * len(ids), 0),
        "types": padded(encoding.type_ids[:longest] or [0], tokenizer.pad_type),
        "positions": [*[0] * before, *range(len(ids) + after)],  # the first token is at 0, wherever it lies
    }
    return {
        spec.name: np.array(rows[role], bool if role == "mask" else np.int64, ndmin=len(spec.shape))
        for spec, role in roles.items()
    }


def _roles(specs: Sequence[TensorSpec]) -> dict[TensorSpec, str]:
    roles: dict[TensorSpec, str] = {}
    for spec in specs:
        matching = (role for role, pattern in _ROLES.items() if re.search(pattern, spec.name, re.IGNORECASE))
        role = "ids" if len(specs) == 1 else next(matching, None)
        is_whole = role == "mask" or np.dtype(spec.dtype).kind in "iu"
        if role is None or role in roles.values() or len(spec.shape) not in (1, 2) or not is_whole:
            raise Error(
                f"Sentences cannot fill the model's input {spec}. They give input_ids, attention_mask, "
                "token_type_ids and position_ids. Give arrays."
            )
        roles[spec] = role
    if "ids" not in roles.values():
        raise Error("The model has no input for tokens, such as input_ids. Give arrays.")
    return roles


def _tokenizer(path: Path, longest: int, pairs: bool) -> _Tokenizer:
    library = require("tokenizers", "text", "Reading sentences")
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise Error(
            f"There is no tokenizer {file}. Give a tokenizer.json: download the model's, or write one with "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    text = read_text(file)
    try:
        settings = json.loads(text)
        special = {token["content"].lower(): token["id"] for token in settings.get("added_tokens") or ()}
        padding, cut = settings.get("padding") or {}, settings.get("truncation") or {}
        strategy = cut.get("strategy", "LongestFirst") if pairs else "LongestFirst"  # it may name the second
        cut = {"direction": cut.get("direction", "Right"), "max_length": longest, "strategy": strategy, "stride": 0}
        tokenizer = library.Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": cut}))
        return _Tokenizer(
            tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer,
            int(padding.get("pad_id", special.get("[pad]", special.get("<pad>", 0)))),
            int(padding.get("pad_type_id", 0)),
            padding.get("direction", "Right").lower() == "left",
        )
    except Exception as error:  # It raises nothing more specific.
        raise Error(f"{file} is not a tokenizer ({str(error)[:100]}). Give the model's tokenizer.json.") from None
