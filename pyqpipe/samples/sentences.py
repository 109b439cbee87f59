"""A file of sentences as samples."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from pyqpipe.samples.raw import Prepared, RawSamples, check_count, spread
from pyqpipe.samples.sentence_files import Sentence, read_sentences
from pyqpipe.session.answering.texts import TextInputs, Texts
from pyqpipe.session.signature import TensorSpec
from pyqpipe.session.usage import NOTHING, Carried, TextRules
from pyqpipe.support.files import StrPath
from pyqpipe.support.text import read_text
from qpipe_dialect.errors import Error

MAX_TOKENS = 128

# What word processors and web pages put in place of plain spaces and punctuation.
_TYPOGRAPHY = str.maketrans("\xa0\u202f\u2018\u2019\u201c\u201d\u2013\u2014", "  ''\"\"--")


@dataclass(frozen=True)
class Sentences(RawSamples):
    """Text with a sentence on each line, or a .csv, .tsv or .jsonl file with a column `sentence` or `text`."""

    tokenizer: StrPath | None = None  # a tokenizer.json, or the folder that holds one; by default the model's own
    _: KW_ONLY
    max_tokens: int | None = None  # for a model that takes any length; by default its own, or 128
    limit: int | None = None

    def __post_init__(self) -> None:
        check_count("limit", self.limit)
        check_count("greatest number of tokens", self.max_tokens)

    def prepare(self, specs: Sequence[TensorSpec], carried: Carried = NOTHING) -> Prepared[Texts]:
        name, notices = "The model's tokenizer", list[str]()
        if self.tokenizer is not None:
            file = path / "tokenizer.json" if (path := Path(self.tokenizer)).is_dir() else path
            name, carried = str(file), replace(carried, tokenizer=_read_tokenizer(file))
        if carried.usage.images:
            raise Error(f"{self} is text, and the model takes images. Give a folder of them.")
        if carried.tokenizer is None:
            raise Error(f"{self} is text, and the model has no tokenizer. Give arrays, or add --tokenizer FILE.")
        fixed = next((spec.shape[-1] for spec in specs if spec.shape and isinstance(spec.shape[-1], int)), None)
        rules = carried.usage.text or TextRules(fixed or MAX_TOKENS)
        rules = replace(rules, max_tokens=self.max_tokens or rules.max_tokens)
        inputs = TextInputs(specs, carried.tokenizer, rules, name)
        rows = spread(read_sentences(Path(self.path), notices, carried.usage), self.limit)
        # Many rerankers do not say that they are one, but their samples do.
        if carried.usage.task == "classes" and any(texts[1:] for _, texts, _ in rows):
            rules = replace(rules, pairs=True)
        carried = replace(carried, usage=replace(carried.usage, text=rules))
        return prepare_sentences(rows, inputs, specs, carried, notices)


def prepare_sentences(
    rows: list[Sentence], inputs: TextInputs, specs: Sequence[TensorSpec], carried: Carried, notices: list[str]
) -> Prepared[Texts]:
    in_batches = any(isinstance(size, int) and size > 1 for spec in specs for size in spec.shape[:-1])
    length = inputs.length or (inputs.longest if in_batches else None)
    if length and not inputs.has_mask:
        notices.append(f"The model has no input for a mask, so it sees the padding of sentences to {length} tokens.")
    for where, texts, _ in rows if carried.usage.text and carried.usage.text.pairs else ():
        if len(texts) != 2:
            raise Error(
                f"{where} has {len(texts)} text(s), where a pair is needed. Give two texts on each line, with one "
                "tab between them, or a table with the columns `query` and `passage`."
            )
    return Prepared(rows, partial(_sample, inputs, length, notices), notices, carried)


def _note_typography(inputs: TextInputs, texts: Texts, ids: list[int], notices: list[str]) -> None:
    """They may be meant, so they stay."""
    notice = "No-break spaces, curly quotes and dashes give other tokens than plain ones"
    plain = tuple(text.translate(_TYPOGRAPHY) for text in texts)
    is_new = plain != texts and not any(each.startswith(notice) for each in notices)
    if is_new and inputs.tokenize([plain])[0].ids != ids:
        notices.append(f"{notice}, as in {texts[0][:40]!r}. They are read as they are.")


def _sample(inputs: TextInputs, length: int | None, notices: list[str], texts: Texts) -> dict[str, np.ndarray]:
    [tokens] = inputs.tokenize([texts])
    _note_typography(inputs, texts, tokens.ids, notices)
    if (
        len(tokens.ids) == inputs.longest
        and (notice := f"Sentences were cut to {inputs.longest} tokens.") not in notices
    ):
        notices.append(notice)
    return inputs.arrays([tokens], length)


def _read_tokenizer(file: Path) -> bytes:
    if not file.is_file():
        raise Error(
            f"There is no tokenizer {file}. Give a tokenizer.json: download the model's, or write one with "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    return read_text(file).encode()
