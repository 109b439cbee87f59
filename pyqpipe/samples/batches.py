"""Samples for calibration and validation, checked and grouped into batches that fit the model."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from pyqpipe.samples.array_files import open_arrays
from pyqpipe.samples.layout import Column, find_columns, has_batch_axis
from pyqpipe.samples.preparing import prepared
from pyqpipe.samples.raw import Prepared, RawSamples, spread
from pyqpipe.samples.sources import list_folder, read_labels, to_item
from pyqpipe.session.inputs import convert
from pyqpipe.session.signature import Signature, TensorSpec
from qpipe_dialect.errors import Error

# The most rows in a batch of a model that takes any number. Probes return many activations, so memory grows with it.
MAX_DYNAMIC_ROWS = 8

# Up to this size, all values are checked at once, rather than after a long compile.
_SCAN_BYTES = 256 << 20


@dataclass(frozen=True)
class Batch:
    """The inputs of one call. Its first `count` rows are samples, and `padding` more repeat them to fill it.

    If the model has no batch axis, the whole call is one sample.
    """

    inputs: dict[str, np.ndarray]
    count: int
    labels: np.ndarray | None = None
    padding: int = 0

    def unpadded(self, tensor: np.ndarray) -> np.ndarray:
        """A tensor computed from this batch, without the rows of the padding if it has the batch axis."""
        return tensor[: self.count] if self.padding and tensor.shape[:1] == (self.count + self.padding,) else tensor


class _Part(NamedTuple):
    """The samples of one file, or of one element of an iterable."""

    where: str
    columns: list[Column]
    size: int
    labels: np.ndarray | None


class _Sample(NamedTuple):
    arrays: list[np.ndarray]
    label: np.ndarray | None
    ends_part: bool


class Taker(Protocol):
    """A model, compiled or not, or a session."""

    @property
    def signature(self) -> Signature: ...

    def attached(self, name: str) -> bytes | None: ...


def read_samples(
    source: Any,
    model: Taker | Sequence[TensorSpec],
    *,
    labels: Any = None,
    like: Taker | None = None,
    most: int | None = None,
) -> "Samples":
    """Open `source` as samples for a model, or for its inputs alone.

    `source` is an iterable of dicts, tuples or arrays; one dict or array with samples along the first axis; or the
    path of a .npz file, a .npy file or a folder of them; or texts or images, which are prepared as the model says, or
    else as the model that it is `like` does. `labels` is an array or a path, and beats any that lie beside the inputs.
    Of more texts or images than `most`, so many are taken.
    """
    inputs = model if isinstance(model, Sequence) else model.signature.inputs
    takers = [each for each in (model, like) if each and not isinstance(each, Sequence)]
    if not inputs:
        raise Error("The model has no inputs, so it cannot take samples.")
    notices: list[str] = []
    name = "The data"
    items: Iterable[tuple[str, Any]]
    if labels is not None and isinstance(source, RawSamples) and getattr(source, "limit", None):
        raise Error("Labels that are given apart do not line up with a limit. Leave the limit out.")
    raw = prepared(source, inputs, lambda name: next(filter(None, (each.attached(name) for each in takers)), None))
    if raw is not None:
        if most and len(raw) > most:
            raw.notices.append(f"{most} of the {len(raw):,} samples were taken, evenly spaced. --limit takes more.")
            raw = replace(raw, sources=spread(raw.sources, most))
        name, items, notices = str(source) if isinstance(source, str | os.PathLike) else name, raw, raw.notices
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        name = str(path)
        if os.path.isdir(path):
            items, labels_file, notices = list_folder(path, inputs)
            labels = labels_file if labels is None else labels
        else:
            items = [(name, open_arrays(path))]
    elif isinstance(source, Mapping) or hasattr(source, "__array__") or _is_one_tuple(source, inputs):
        items = [("The samples", source)]
    elif isinstance(source, Sequence):
        items = list(_Numbered(source))
    elif isinstance(source, Iterable) or hasattr(source, "__getitem__"):
        items = _Numbered(source)
    else:
        raise Error(f"Cannot read samples from {type(source).__name__}. Give a path, arrays, or an iterable of dicts.")
    return Samples(name, items, inputs, None if labels is None else read_labels(labels), notices)


class Samples:
    """An iterable of `Batch`es, made by `read_samples`. If its source is an iterator, only what is kept repeats."""

    def __init__(
        self,
        name: str,
        items: Iterable[tuple[str, Any]],
        specs: Sequence[TensorSpec],
        labels: np.ndarray | None,
        notices: list[str],
    ) -> None:
        self.notices = notices
        self.total: int | None = None
        self.prepared = items if isinstance(items, Prepared) else None  # the texts or images, if they are such
        self._name, self._items, self._specs, self._labels = name, items, specs, labels
        self._batched = has_batch_axis(specs)
        self._kept: list[Batch] = []
        self._unread = self._batches() if isinstance(items, _Numbered) and items.is_one_shot else None
        self._is_all_kept = False
        if isinstance(items, Prepared):
            self.total = len(items)
            self._labels = None if labels is None else _one_for_each(labels, self.total)
        if not isinstance(items, list):
            # The first item shows most mistakes. It is kept, as the source may not give it twice.
            parts = self._parts()
            self._begun: Iterator[_Part] | None = itertools.chain([next(parts)], parts)
            return
        self._begun = None
        known = list(self._parts())
        self.total = sum(part.size for part in known)
        if labels is not None:
            self._labels = _one_for_each(labels, self.total)
        if sum(column.array.nbytes for part in known for column in part.columns) <= _SCAN_BYTES:
            for _ in self._samples(known):
                pass

    def keep(self, count: float = math.inf) -> None:
        """Holds an iterator's first `count` samples in memory, so that they can be read again."""
        while self._unread and not self._is_all_kept and sum(batch.count for batch in self._kept) < count:
            batches = list(itertools.islice(self._unread, None if count == math.inf else 1))
            self._kept += batches
            self._is_all_kept = count == math.inf or not batches

    def __iter__(self) -> Iterator[Batch]:
        yield from self._kept
        if not self._is_all_kept:
            unread, self._unread = self._unread, None
            yield from unread or self._batches()

    def _batches(self) -> Iterator[Batch]:
        parts, self._begun = self._begun or self._parts(), None
        first = self._specs[0].shape[0] if self._batched else 1
        fixed = first if isinstance(first, int) else None
        group: list[_Sample] = []
        for sample in self._samples(parts):
            if group and [a.shape for a in sample.arrays] != [a.shape for a in group[0].arrays]:
                yield self._batch(group, fixed)
                group = []
            group.append(sample)
            if len(group) == (fixed or MAX_DYNAMIC_ROWS) or (sample.ends_part and not fixed):
                yield self._batch(group, fixed)
                group = []
        if group:
            yield self._batch(group, fixed)

    def _parts(self) -> Iterator[_Part]:
        """Each item that holds samples, with its names, shapes and types checked."""
        labelled = None
        for where, value in self._items:
            with _located(where):
                item = to_item(value, self._specs)
                self.notices += [notice for notice in item.notices if notice not in self.notices]
                columns, size = find_columns(item.arrays, self._specs, self._batched)
                if not size:
                    continue
                labels = None if item.labels is None or self._labels is not None else _one_for_each(item.labels, size)
                if labelled not in (None, labels is not None):
                    raise Error("Only some of the samples have labels. Give labels for all, or for none.")
                labelled = labels is not None
            yield _Part(where, columns, size, labels)
        if labelled is None:
            raise Error(f"{self._name} holds no samples. Give at least one; about 100 are enough to calibrate.")

    def _samples(self, parts: Iterable[_Part]) -> Iterator[_Sample]:
        """Each sample in the model's types, with its values checked."""
        seen = 0
        for part in parts:
            labels = part.labels if self._labels is None else self._labels[seen : seen + part.size]
            seen += part.size
            if labels is not None and len(labels) < part.size:
                raise Error(f"There are only {seen - part.size + len(labels)} labels. Give one for each sample.")
            for index, arrays in zip(range(part.size), zip(*part.columns, strict=False), strict=False):
                with _located(f"{part.where}, sample {index}"):
                    checked = [_finite(convert(a, s), s) for a, s in zip(arrays, self._specs, strict=True)]
                yield _Sample(checked, None if labels is None else labels[index], index == part.size - 1)
        if self._labels is not None:
            _one_for_each(self._labels, seen)

    def _batch(self, group: list[_Sample], rows: int | None) -> Batch:
        filled = list(itertools.islice(itertools.cycle(group), rows or len(group)))
        inputs = {
            spec.name: np.stack([sample.arrays[i] for sample in filled]) if self._batched else group[0].arrays[i].copy()
            for i, spec in enumerate(self._specs)
        }
        labels = [sample.label for sample in group if sample.label is not None]
        if len({label.shape for label in labels}) > 1:
            raise Error("The labels differ in shape from sample to sample. Give one class number for each.")
        return Batch(inputs, len(group), np.stack(labels) if labels else None, len(filled) - len(group))


class _Numbered:
    """The elements of an iterable, each with a name for messages."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source
        self.is_one_shot, self._spent = isinstance(source, Iterator), False

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self._spent:
            raise Error("The samples come from an iterator, and are needed twice. Give a list or a path.")
        self._spent = self.is_one_shot
        return ((f"Item {index} of the samples", value) for index, value in enumerate(self._source))


def _is_one_tuple(source: Any, specs: Sequence[TensorSpec]) -> bool:
    """Lone arrays cannot be the items of a model with several inputs, so they are its columns."""
    return isinstance(source, tuple | list) and len(specs) > 1 and bool(source) and hasattr(source[0], "__array__")


def _one_for_each(labels: np.ndarray, count: int) -> np.ndarray:
    """`labels` with the samples along their first axis. A sample may have several, such as one for each token."""
    if labels.size == count:
        return labels.reshape(count)
    if labels.shape[:1] == (count,):
        return labels
    raise Error(f"There are {len(np.atleast_1d(labels))} labels for {count} samples. Give one for each sample.")


def _finite(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        found = "NaN" if np.isnan(array).any() else "infinity"
        raise Error(f"Input {spec.name!r} holds {found}. Remove that sample, or mend the preprocessing.")
    return array


@contextmanager
def _located(where: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{where}: {error}") from None
