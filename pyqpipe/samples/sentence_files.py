"""The sentences in a file, and their labels."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from pyqpipe.samples.label_files import first_column
from pyqpipe.samples.raw import classes_of
from pyqpipe.samples.rows import (
    SURPLUS,
    Row,
    column_name,
    has_header,
    lines_of,
    read_records,
    read_table,
    read_unfenced,
    trimmed,
    without_total,
)
from pyqpipe.session.usage import NOTHING, Usage
from qpipe_dialect.errors import Error

_USUAL_PAIRS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "sentence"), ("question", "context")),
    ("text", "textpair"),
)
_QUERIES = ("query", "passage"), ("query", "document")
_COLUMNS = (*_USUAL_PAIRS, ("sentence",), ("text",), *_QUERIES)
_PAIRS = (*_USUAL_PAIRS, *_QUERIES, ("query", "text"), ("question", "answer"))  # for a model that takes only pairs
_ENOUGH = 50  # lines, to tell labels from texts

Sentence = tuple[str, tuple[str, ...], int | None]  # where it is, its one or two texts, and its label


def _plain(text: str) -> str:
    """macOS stores an accent as a character of its own, which is the same text to all but a tokenizer."""
    return unicodedata.normalize("NFC", trimmed(text))


def read_sentences(path: Path, notices: list[str], usage: Usage = NOTHING.usage) -> list[Sentence]:
    """`usage` is that of the model, which may name its classes, or take no pairs."""
    sentences = _read(path, notices, usage)
    if usage.task == "classes" and len(usage.labels) == 1 and not any(texts[1:] for _, texts, _ in sentences):
        notices.append(f"{path} has no pairs. If the model is a reranker, put a tab between each query and passage.")
    if usage.task == "vectors" and any(len(texts) == 2 for _, texts, _ in sentences):
        notices.append(f"{path} has pairs, and the model encodes one text at a time, so each pair gives two samples.")
        return [(where, (text,), None) for where, texts, _ in sentences for text in texts]
    return sentences


def _read(path: Path, notices: list[str], usage: Usage) -> list[Sentence]:
    suffix, needs_pairs = path.suffix.lower(), bool(usage.text and usage.text.pairs)
    choices = _PAIRS if needs_pairs else _COLUMNS
    known = (*dict.fromkeys(name for names in choices for name in names), "label")
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _from_rows(path, read_records(path), choices, usage.labels, notices)
    if suffix != ".csv":
        lines = lines_of(text := read_unfenced(path))
        first = [column_name(cell) for _, line in lines[:1] for cell in line.split("\t")]
        is_table = len(first) > 1 and any(set(names) <= set(first) for names in choices)  # as a spreadsheet's .txt is
        if not is_table and not (usage.task != "vectors" and usage.text and has_header(text, known, least=2)):
            rows = _cells(path, lines)
            if needs_pairs:
                return [(where, cells, None) for where, cells in rows]
            tabbed = [cells for _, cells in rows if cells[1:]]
            has_columns = usage.task == "classes" and 2 * len(tabbed) > len(rows)
            if has_columns and not _has_labels(tabbed, usage.labels):
                notices.append(f"Each line of {path} has a tab, and is read as a pair of texts.")
                return [(where, cells, None) for where, cells in rows]
            if suffix != ".tsv" and not has_columns:
                if usage.task and lines and (empty := lines[-1][0] - len(lines)):
                    notices.append(f"Skipped {empty} empty line(s) in {path}, so there are fewer samples than lines.")
                return [(f"{path}, line {number}", (_plain(line),), None) for number, line in lines]
    return _from_rows(path, read_table(path, known, notices), choices, usage.labels, notices)


def _cells(path: Path, lines: list[tuple[int, str]]) -> list[tuple[str, tuple[str, ...]]]:
    """Between the tabs. Quotes are text, unless every cell has them."""
    rows = [(f"{path}, line {number}", tuple(map(_plain, line.split("\t")))) for number, line in lines]
    if all(len(cell) > 1 and cell[0] == cell[-1] == '"' for _, cells in rows for cell in cells):
        return [(where, tuple(cell[1:-1].replace('""', '"') for cell in cells)) for where, cells in rows]
    return rows


def _has_labels(rows: list[tuple[str, ...]], names: list[str]) -> bool:
    """Whether a column is mostly classes. One query such as 1984 is still a text."""
    known = classes_of((cell for cells in rows[:_ENOUGH] for cell in cells), names, [])
    columns = zip(*rows[:_ENOUGH], strict=False)
    return any(2 * sum(known[cell] is not None for cell in column) > len(column) for column in columns)


def _from_rows(
    path: Path, rows: list[Row], choices: Sequence[tuple[str, ...]], names: list[str], notices: list[str]
) -> list[Sentence]:
    if not rows:
        return []
    present = list(dict.fromkeys(name for _, row in rows for name in row if name != SURPLUS))
    columns = next((each for each in choices if all(name in present for name in each)), None)
    if columns is None:
        found = ", ".join(repr(name[:30]) for name in present[:5])
        wanted = "columns `query` and `passage`" if choices is _PAIRS else "column `sentence` or `text`"
        raise Error(f"{path} has no {wanted}, only {found}. Name one so in its first line.")
    label = first_column(rows, ("label", "labels")) or "label"
    sentences: list[Sentence] = []
    unlabelled, rows = None, without_total(path, rows, label, notices)
    known = classes_of((row.get(label) for _, row in rows), names, notices)
    for number, row in rows:
        value, where = known[str(row.get(label))], f"{path}, line {number}"
        if not all(isinstance(row.get(name), str) for name in columns):
            raise Error(f"{where}, has no text under `{'` and `'.join(columns)}`. Mend or remove that line.")
        if row.get(SURPLUS) is True and (value is None or present[-1] != label):
            raise Error(f"{where}, has more cells than the header. Put quotes around a text that holds the separator.")
        if value is None and row.get(label) and not any(row[name] for name in columns):  # a row of units, say
            notices.append(f"Skipped {where}, which has neither a text nor a class number.")
            continue
        if value is None and not unlabelled:
            unlabelled = f"line {number} has {str(row.get(label, ''))[:40]!r}"
        sentences.append((where, tuple(_plain(row[name]) for name in columns), value))
    if empty := [where for where, texts, _ in sentences if not any(texts)]:
        notices.append(f"{len(empty)} sample(s) have an empty text, such as {empty[0]}.")
    if not unlabelled:
        return sentences
    if label in present:
        notices.append(f"Ignored the labels in {path}: they must be class numbers, and {unlabelled}.")
    return [(where, texts, None) for where, texts, _ in sentences]
