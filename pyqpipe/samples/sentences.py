"""A file of sentences as samples."""

import json
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.samples.raw import Prepared, RawSamples, check_count, class_number, read_table, read_text, spread
from pyqpipe.session.signature import TensorSpec
from pyqpipe.support.extras import require
from pyqpipe.support.files import StrPath
from qpipe_dialect.errors import Error

MAX_TOKENS = 128

# What a tokenizer can give an input, by a pattern for the input's name. The first that matches counts.
_ROLES = {"types": r"type|segment", "mask": r"mask", "positions": r"position", "ids": r"ids|token|word|^input|^x$|text"}
_COLUMNS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "context")),
    *(("text", "text_pair"), ("sentence",), ("text",)),
)
_Row = tuple[str, tuple[str, ...], int | None]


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
        rows = spread(_read_rows(Path(self.path), notices), self.limit)
        tokenizer, padding = _tokenizer(Path(self.tokenizer), longest)
        if length and "mask" not in roles.values():
            notices.append(
                f"The model has no input for a mask, so it sees the padding of sentences to {length} tokens."
            )
        return Prepared(rows, partial(_sample, tokenizer, padding, length, longest, roles, notices), notices)


def _sample(
    tokenizer: Any,
    padding: int,
    length: int | None,
    longest: int,
    roles: dict[TensorSpec, str],
    notices: list[str],
    texts: tuple[str, ...],
) -> dict[str, np.ndarray]:
    try:
        # Version 1 of the library takes a pair as one argument.
        is_compiled = type(tokenizer).__name__ == "CompiledTokenizer"
        encoding = tokenizer.encode(texts) if len(texts) == 2 and is_compiled else tokenizer.encode(*texts)
    except Exception as error:  # It raises nothing more specific.
        raise Error(f"The tokenizer fails on {texts[0][:40]!r}: {error}. Check that it is the model's own.") from None
    ids = encoding.ids[:longest] or [padding]
    if len(ids) == longest and (notice := f"Sentences were cut to {longest} tokens.") not in notices:
        notices.append(notice)
    spare = [0] * ((length or len(ids)) - len(ids))
    rows = {
        "ids": ids + [padding] * len(spare),
        "mask": [1] * len(ids) + spare,
        "types": (encoding.type_ids[:longest] or [0]) + spare,
        "positions": range(len(ids) + len(spare)),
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


def _tokenizer(path: Path, longest: int) -> tuple[Any, int]:
    """A tokenizer that cuts and does not pad, and its token for padding."""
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
        padding = (settings.get("padding") or {}).get("pad_id", special.get("[pad]", special.get("<pad>", 0)))
        cut = {"direction": "Right", "max_length": longest, "strategy": "LongestFirst", "stride": 0}
        tokenizer = library.Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": cut}))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer, int(padding)
    except Exception as error:  # It raises nothing more specific.
        raise Error(f"{file} is not a tokenizer ({str(error)[:100]}). Give the model's tokenizer.json.") from None


def _json_rows(path: Path) -> list[tuple[int, dict[str, Any]]]:
    rows = []
    for number, line in _lines(path):
        try:
            rows.append((number, {key.lower(): value for key, value in json.loads(line).items()}))
        except (ValueError, AttributeError, RecursionError):
            raise Error(f'{path}, line {number}, is no JSON object. Write each line as {{"text": "..."}}.') from None
    return rows


def _lines(path: Path) -> list[tuple[int, str]]:
    lines = re.split(r"\r\n|\n|\r", read_text(path))
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def _read_rows(path: Path, notices: list[str]) -> list[_Row]:
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".jsonl"):
        return [(f"{path}, line {number}", (line,), None) for number, line in _lines(path)]
    table = _json_rows(path) if suffix == ".jsonl" else read_table(path)
    first = table[0][1] if table else {"text": ""}
    columns = next((names for names in _COLUMNS if all(name in first for name in names)), None)
    if columns is None:
        found = ", ".join(repr(name[:30]) for name in list(first)[:5])
        raise Error(f"{path} has no column `sentence` or `text`, only {found}. Name one so in its first line.")
    labels = [class_number(row.get("label")) for _, row in table]
    if None in labels:
        notices += [f"Ignored the labels in {path}: they must be class numbers."] if "label" in first else []
        labels = [None] * len(table)
    rows: list[_Row] = []
    for (number, row), label in zip(table, labels, strict=True):
        if not all(isinstance(row.get(name), str) for name in columns):
            raise Error(f"{path}, line {number}, has no text for {' and '.join(columns)}. Mend or remove that line.")
        rows.append((f"{path}, line {number}", tuple(row[name] for name in columns), label))
    return rows
