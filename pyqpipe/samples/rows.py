"""Rows of text, tables and JSON, as people type them and as spreadsheets save them."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from pyqpipe.support.text import read_text
from qpipe_dialect.errors import Error

Row = tuple[int, dict[str, Any]]  # with its line's number

SURPLUS = "+"  # the key of a row's cells past the last column
_HEADER_WITHIN = 20  # lines
_END = "\ue000"  # a last row, which a quote that is never closed swallows
_QUOTED_CELL = re.compile(r'(?:^|(?<=\t)) *"(?:[^"]|"")*+" *(?=\t|$)', re.MULTILINE)
_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*+")|,(?=\s*[}\]])')  # outside strings
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}(\.[0-9]{0,30})?([eE][+-]?[0-9]{1,2})?")


def trimmed(text: str) -> str:
    """Files that were joined have byte order marks in the middle."""
    return text.strip().strip("\ufeff\u200b").strip()


def column_name(text: str) -> str:
    """`Text Pair` and `text_pair` are one name."""
    return re.sub(r"[\s_\-\ufeff\u200b]|^#", "", unicodedata.normalize("NFKC", text).casefold())


def class_number(label: object) -> int | None:
    """Spreadsheets and NumPy write 12 as 12.0, as 12,0 or as 1.2e+01. But 1,000 could be two numbers."""
    text = trimmed(unicodedata.normalize("NFKC", str(label))).replace("\u2212", "-")
    text = re.sub(r",00?$", "", text)
    number = Decimal(text) if _NUMBER.fullmatch(text) else None
    return int(number) if number is not None and abs(number) < 10**17 and number == int(number) else None


def read_unfenced(path: Path) -> str:
    """The text, without the fence of a block of code that it was copied with. The lines keep their numbers."""
    text = read_text(path)
    fenced = re.fullmatch(r"(\s*)```[\w+-]* *(\n.*\n) *```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def lines_of(text: str) -> list[tuple[int, str]]:
    return [(number, kept) for number, line in enumerate(text.split("\n"), 1) if (kept := trimmed(line))]


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _header(lines: list[str], known: Collection[str]) -> tuple[int, str, int]:
    """The header's place and separator, and how many `known` names it has. Titles and the like may come before it."""

    def fit(choice: tuple[int, str]) -> tuple[int, int, int]:
        cells = _split(lines[choice[0]], choice[1])
        return len({column_name(cell) for cell in cells} & set(known)), -choice[0], len(cells)

    # Spreadsheets in many countries save a .csv with semicolons.
    places = [at for at, line in enumerate(lines[:_HEADER_WITHIN]) if line.strip(" ,;\t")] or [0]
    best = max(itertools.product(places, ",;\t|"), key=fit)
    return *best, fit(best)[0]


def _cells(path: Path, lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    text = "\n".join([*lines[start:], _END])
    # Some files with tabs quote their cells, and in others, such as GLUE's, a quote is only text.
    is_bare = separator == "\t" and '"' in _QUOTED_CELL.sub("", text)
    if len(_split(lines[start], separator)) == 1:
        separator = "\x1f"  # With one column, a comma is text.
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
    )
    number = start + 1
    try:
        for row in reader:
            if row == [_END]:
                return
            if row and row[-1].endswith(_END):
                raise Error(f"{path}, line {number}, opens a quote that nothing closes. Close it, or remove it.")
            if any(cells := list(map(trimmed, row))):
                yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise Error(f"{path}, line {number}, cannot be read: {error}. Mend that line, or close its quote.") from None


def has_header(text: str, known: Collection[str], least: int = 1) -> bool:
    return _header(text.split("\n", _HEADER_WITHIN), known)[2] >= least


def read_table(path: Path, known: Collection[str], notices: list[str], *, unnamed: bool = False) -> list[Row]:
    """The rows by `column_name`. If no line has a `known` name, the first is the header, or with `unnamed`, a row."""
    lines = read_unfenced(path).split("\n")
    start, separator, found = _header(lines, known)
    rows = list(_cells(path, lines, start, separator))
    if unnamed and not found:
        return [(number, {str(at): cell for at, cell in enumerate(cells)}) for number, cells in rows]
    if not rows:
        return []
    if any(line.strip(" ,;\t") and not re.fullmatch(r'"?sep=."?\W*', line) for line in lines[:start]):
        notices.append(f"Skipped what is above the header of {path}, which is line {start + 1}.")
    names = list(map(column_name, rows[0][1]))
    while names and not names[-1]:
        names.pop()
    if twice := [name for name in known if names.count(name) > 1]:
        raise Error(f"{path} has two columns `{twice[0]}`. Rename or remove one.")
    return [
        (number, dict(zip(names, cells, strict=False)) | {SURPLUS: any(cells[len(names) :])})
        for number, cells in rows[1:]
        if len(names) < 2 or list(map(column_name, cells[: len(names)])) != names  # Joined files repeat the header.
    ]


def read_records(path: Path) -> list[Row]:
    """JSON objects: one on each line, or in one array, or spread over lines. A lone string is a text."""
    text, decoder = _LAST_COMMA.sub(r"\1", read_unfenced(path)), json.JSONDecoder()
    between = re.compile(r"(?:[\s,\[\]\ufeff]+|(?://|#).*)*+")
    rows: list[Row] = []
    at, counted, number = 0, 0, 1
    while (gap := between.match(text, at)) and (at := gap.end()) < len(text):
        number, counted = number + text.count("\n", counted, at), at
        try:
            record, at = decoder.raw_decode(text, at)
            record = {"text": record} if isinstance(record, str) else record
            rows.append((number, {column_name(key): value for key, value in record.items()}))
        except (ValueError, AttributeError, RecursionError) as error:
            cause = f" ({error.msg.removesuffix(' at')})" if isinstance(error, json.JSONDecodeError) else ""
            raise Error(
                f'{path}, line {number}, is no JSON object{cause}. Write each line as {{"text": "..."}}.'
            ) from None
    return rows


def without_total(path: Path, rows: list[Row], label: str, notices: list[str]) -> list[Row]:
    """A spreadsheet's last row may be the sum of the labels."""
    if len(rows) > 1 and any(re.fullmatch(r"(?i)(grand )?(totals?|sum):?", str(cell)) for cell in rows[-1][1].values()):
        *numbers, last = (class_number(row.get(label)) for _, row in rows)
        if last == sum(filter(None, numbers)):
            notices.append(f"Skipped the total in {path}, line {rows[-1][0]}.")
            return rows[:-1]
    return rows
