"""Finds the arrays and the labels in files, folders and Python objects."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.samples.array_files import SUFFIXES, StoredArray, open_arrays
from pyqpipe.samples.label_files import read_in_order
from pyqpipe.session.inputs import as_array, check_names
from pyqpipe.session.signature import TensorSpec
from qpipe_dialect.errors import Error

Array = np.ndarray | StoredArray

LABEL_NAMES = ("labels", "label", "y")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
)
TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")


@dataclass(frozen=True)
class Item:
    """One file, or one element of an iterable: an array for each input, in the model's order."""

    arrays: list[Array]
    labels: np.ndarray | None
    notices: list[str]


def is_raw(path: Path) -> bool:
    """Whether it may hold images or sentences: it is not arrays, or statistics, or a folder of arrays."""
    if path.suffix.lower() in SUFFIXES:
        return False
    if path.is_dir():
        return not any(
            each.suffix.lower() in SUFFIXES and each.stem.lower() not in LABEL_NAMES for each in path.glob("*")
        )
    try:
        with path.open("rb") as file:
            start = file.read(10)
    except OSError:
        return True
    return not (start.startswith((b"\x93NUMPY", b"PK\x03\x04")) or start[7:] == b'\0{"')


def skipped(folder: Path, strays: Sequence[str], wanted: str) -> list[str]:
    shown = ", ".join(strays[:3]) + (f" and {len(strays) - 3} more" if len(strays) > 3 else "")
    return [f"Skipped what is not {wanted} in {folder}: {shown}."] if strays else []


def holds_images(path: Path) -> bool:
    return is_raw(path) and any(
        each.suffix.lower() in IMAGE_SUFFIXES for each in itertools.chain([path], path.rglob("*"))
    )


def list_folder(folder: Path, specs: Sequence[TensorSpec]) -> tuple[list[tuple[str, Any]], Path | None, list[str]]:
    """The folder's contents, each with its path; its file of labels, if it has one; and notices."""
    try:
        entries = sorted(folder.iterdir(), key=natural_order)
    except OSError as error:
        raise Error(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from error
    files, strays, labels = [], [], None
    names = [spec.name for spec in specs]
    for entry in entries:
        suffix = entry.suffix.lower()
        is_labels = entry.stem.lower() in LABEL_NAMES and entry.stem not in names
        if is_labels and suffix in (*SUFFIXES, ".txt") and not labels:
            labels = entry
        elif suffix in SUFFIXES and not entry.name.startswith(".") and not entry.is_dir():
            files.append(entry)
        else:
            strays.append(entry.name)
    if not files:
        raise Error(f"{folder} holds no samples. Put .npy or .npz files in it, or images.")
    notices = skipped(folder, strays, "a sample file")
    if sorted(file.name for file in files) == sorted(f"{name}.npy" for name in names):
        return [(str(folder), {file.stem: open_arrays(file) for file in files})], labels, notices
    return [(str(file), open_arrays(file)) for file in files], labels, notices


def to_item(value: Any, specs: Sequence[TensorSpec]) -> Item:
    """Match a dict, a tuple or a lone array to the model's inputs."""
    names = [spec.name for spec in specs]
    if isinstance(value, Mapping) and value and set(value) == {f"arr_{i}" for i in range(len(value))} - set(names):
        value = tuple(value[f"arr_{i}"] for i in range(len(value)))
    if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], Mapping):
        value = {**value[0], "labels": value[1]}
    if not isinstance(value, Mapping):
        # A DataLoader yields lists of tensors, but a list of numbers is one array.
        several = isinstance(value, tuple) or (isinstance(value, list) and any(_rank(v) for v in value[:1]))
        values = list(value) if several else [value]
        if len(values) - len(names) not in (0, 1):
            raise Error(
                f"Found {len(values)} unnamed array(s) for the model's {len(names)} input(s). "
                f"Give a dict or a .npz file with these names: {', '.join(names)}."
            )
        value = dict(zip([*names, "labels" if "labels" not in names else "label"], values, strict=False))
    label_name = next((name for name in LABEL_NAMES if name in value and name not in names), None)
    others = [name for name in value if name != label_name]
    if not all(name in value for name in names):
        check_names(others, specs)
    notices = [f"Ignored {name!r} in the samples: the model has no such input." for name in others if name not in names]
    labels = _whole_numbers(value[label_name]) if label_name else None
    if label_name and labels is None:
        notices.append(f"Ignored {label_name!r} in the samples: labels must be class numbers.")
    arrays = [value[name] if isinstance(value[name], StoredArray) else as_array(value[name], name) for name in names]
    return Item(arrays, labels, notices)


def read_labels(source: Any) -> np.ndarray:
    """Class numbers from an array, a .npy or .npz file, or text with one on each line."""
    where = "The labels"
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        where = f"The labels in {path}"
        source = open_arrays(path) if path.suffix.lower() in SUFFIXES else read_in_order(path)
        if isinstance(source, dict):
            name = next((name for name in source if name in LABEL_NAMES or len(source) == 1), None)
            if name is None:
                raise Error(f"{path} has no array named 'labels'. Save the labels under that name.")
            source = source[name]
    labels = _whole_numbers(source)
    if labels is None:
        raise Error(f"{where} are not whole numbers. Give the number of each sample's class.")
    return np.atleast_1d(labels)


def _rank(value: Any) -> int:
    return getattr(value, "ndim", 0)


def _whole_numbers(value: Any) -> np.ndarray | None:
    array = value.read() if isinstance(value, StoredArray) else as_array(value, "labels")
    if array.dtype.kind not in "iubf":
        return None
    with np.errstate(invalid="ignore"):
        whole = array.astype(np.int64)
    return whole if (whole == array).all() else None


def natural_order(path: Path) -> tuple[list[int | str], str]:
    """Sorts 2.npy before 10.npy, so that labels given apart line up."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.name))], path.name
