"""What images and sentences share: files that become arrays once the model's inputs are known."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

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


def check_count(name: str, count: object) -> None:
    if count is not None and (not isinstance(count, int) or count < 1):
        raise Error(f"The {name} is {count!r}. Give a whole number of at least 1.")


def spread(items: list[T], limit: int | None) -> list[T]:
    """At most `limit`, evenly spaced, since collections are often sorted by class."""
    return items if limit is None or limit >= len(items) else [items[n * len(items) // limit] for n in range(limit)]
