"""What images and sentences share: files that become arrays once the model's inputs are known."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pyqpipe.samples.rows import class_number
from pyqpipe.session.signature import TensorSpec
from pyqpipe.session.usage import NOTHING, Carried
from pyqpipe.support.files import StrPath
from qpipe_dialect.errors import Error

T = TypeVar("T")


@dataclass(frozen=True)
class Prepared(Generic[T]):
    """Samples that are made one at a time, as often as they are asked for. Each has a name for messages."""

    sources: list[tuple[str, T, int | None]]  # with its label
    make: Callable[[T], dict[str, Any]]
    notices: list[str]
    carried: Carried = NOTHING  # what a model needs to prepare others in the same way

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

    def prepare(self, specs: Sequence[TensorSpec], carried: Carried = NOTHING) -> Prepared[Any]:
        """`carried` came with the model, and holds wherever this object says nothing else."""
        raise NotImplementedError


def class_of(name: object, labels: Sequence[str]) -> int | None:
    """The class of that name. ImageNet's names list synonyms, and any that only one class has will do."""

    def folded(text: str) -> str:
        return " ".join(text.casefold().replace("_", " ").split())

    wanted = folded(str(name))
    exact = [at for at, label in enumerate(labels) if folded(label) == wanted]
    found = exact or [at for at, label in enumerate(labels) if wanted in map(folded, label.split(","))]
    return found[0] if len(found) == 1 else None


def classes_of(given: Iterable[object], labels: Sequence[str], notices: list[str]) -> dict[str, int | None]:
    """By the text of each, which is a class's number or its name.

    Numbers are names if all are: a model that was trained on the folders 1, 2 and 10 has them as 1, 10, 2.
    """
    numbers = {text: class_number(text) for text in map(str, given)}
    if any(class_of(text, labels) is None for text in numbers):
        return {text: class_of(text, labels) if number is None else number for text, number in numbers.items()}
    named = {text: class_of(text, labels) for text in numbers}
    if moved := [text for text, number in numbers.items() if number not in (None, named[text])]:
        notices.append(f"The labels are taken as the model's names, so {moved[0]} is its class {named[moved[0]]}.")
    return named


def check_count(name: str, count: object) -> None:
    if count is not None and (not isinstance(count, int) or count < 1):
        raise Error(f"The {name} is {count!r}. Give a whole number of at least 1.")


def spread(items: list[T], limit: int | None) -> list[T]:
    """At most `limit`, evenly spaced, since collections are often sorted by class."""
    return items if limit is None or limit >= len(items) else [items[n * len(items) // limit] for n in range(limit)]
