"""The weight store: the tensors that `qpipe.weight` ops name, kept outside the IR."""

import hashlib
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from qpipe_dialect.errors import Error

Entry = np.ndarray | Callable[[], np.ndarray]  # a callable reads its tensor only when asked


def digest(arrays: Iterable[np.ndarray]) -> str:
    """Identifies arrays by their types, shapes and bytes."""
    total = hashlib.sha256()
    for array in arrays:
        total.update(f"{array.dtype}{array.shape}".encode())
        total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def _release_mapped(array: np.ndarray) -> None:
    """Hands back the pages of the file that an array is mapped from, or a whole model would stay resident.

    They remain in the system's cache, and come back when they are read.
    """
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if sys.platform != "win32" and isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)


class WeightStore(Mapping[str, np.ndarray]):
    """Entries are read-only and never replaced, so copies of a store share their arrays."""

    def __init__(self, entries: Mapping[str, Entry] | None = None) -> None:
        self._entries = dict(entries or {})

    def __getitem__(self, key: str) -> np.ndarray:
        entry = self._entries[key]
        view = (entry() if callable(entry) else entry).view()
        view.flags.writeable = False
        _release_mapped(view)
        return view

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, name: str, entry: Entry) -> str:
        """Stores a tensor under `name`, or under a variant of it if that is taken, and returns the key."""
        key, count = name, len(self._entries)
        while key in self._entries or key == "__metadata__":  # safetensors reserves that key
            key, count = f"{name}.{count}", count + 1
        self._entries[key] = entry
        return key

    def subset(self, keys: Iterable[str]) -> "WeightStore":
        return WeightStore({key: self._entries[key] for key in keys})

    def save(self, path: Path, label: str) -> None:
        """Writes a safetensors file. It has one entry of metadata, since several are written in no fixed order."""
        try:
            save_file({key: np.require(self[key], requirements="C") for key in self}, path, {"qpipe": label})
        except SafetensorError as error:
            raise OSError(str(error)) from error

    @staticmethod
    def open(path: Path) -> tuple["WeightStore", str]:
        """The store in a safetensors file, and its label."""
        try:
            file = safe_open(path, "numpy")
        except FileNotFoundError:
            raise Error(f"{path} is missing. It holds the weights, and must lie beside its .mlir file.") from None
        except (SafetensorError, OSError) as error:
            raise Error(f"{path} is damaged or truncated ({error}). Copy it or write it again.") from None
        entries = {key: partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118 (not a dict)
        return WeightStore(entries), (file.metadata() or {}).get("qpipe", "")
