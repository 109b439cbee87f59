"""What images and sentences share: files that become arrays once the model's inputs are known."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pyqpipe.session.signature import TensorSpec
from pyqpipe.support.files import StrPath
from qpipe_dialect.errors import Error

T = TypeVar("T")


@dataclass(frozen=True)
class Prepared(Generic[T]):
    """Samples that are made one at a time, as often as they are asked for. Each has a name for messages."""

    sources: list[tuple[str, T, int | None]]  # with its label
    make: Callable[[T], dict[str, Any]]
    notices: list[str]

    def __len__(self) -> int:
        return len(self.sources)

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for where, source, label in self.sources:
            yield where, self.make(source) | ({} if label is None else {"labels": label})


@dataclass(frozen=True)
class RawSamples:
    """It stands wherever the path of samples can."""

    path: StrPath

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return os.fspath(self.path)

    def prepare(self, specs: Sequence[TensorSpec]) -> Prepared[Any]:
        raise NotImplementedError


def check_count(name: str, count: object) -> None:
    if count is not None and (not isinstance(count, int) or count < 1):
        raise Error(f"The {name} is {count!r}. Give a whole number of at least 1.")


def spread(items: list[T], limit: int | None) -> list[T]:
    """At most `limit`, evenly spaced, since collections are often sorted by class."""
    return items if limit is None or limit >= len(items) else [items[n * len(items) // limit] for n in range(limit)]


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise Error(f"{path} is not UTF-8 text. Save it in that encoding.") from None


def read_table(path: Path) -> list[tuple[int, dict[str, Any]]]:
    """The rows of a .csv or .tsv file, with their line numbers, by the header's names in lower case."""
    text = read_text(path)
    # Spreadsheets in many countries save a .csv with semicolons.
    form: dict[str, Any] = {"delimiter": max(",;\t", key=text.partition("\n")[0].count)}
    if path.suffix.lower() == ".tsv":
        form = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
    reader = csv.reader(io.StringIO(text, newline=""), **form)
    try:
        names = [name.strip().lower() for name in next(reader, [])]
        return [(reader.line_num, dict(zip(names, row, strict=False))) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise Error(f"{path}, line {reader.line_num}, cannot be read: {error}. Mend that line.") from None


def class_number(label: object) -> int | None:
    text = re.sub(r"\.0*$", "", str(label).strip())  # a column with gaps is often saved as floats
    return int(text) if text.isascii() and text.removeprefix("-").isdigit() and len(text) < 18 else None
