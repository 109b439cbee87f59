"""Arrays in .npy and .npz files, read a piece at a time and never unpickled."""

import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from qpipe_dialect.errors import Error

SUFFIXES = (".npy", ".npz")


@dataclass(frozen=True)
class StoredArray:
    """An array that is still on disk: a .npy file, or the `member` of a .npz."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        (whole,) = self.pieces(0)
        return whole

    def pieces(self, axes: int) -> Iterator[np.ndarray]:
        """The subarray at each index of the first `axes` axes.

        It reads rather than maps: mapped pages would count as the process's memory, and a .npz may be compressed.
        """
        with _opened(self.path, self.member) as stream:
            stream.seek(self.offset)
            if self.fortran_order and self.nbytes:
                # Each piece is spread over the whole file.
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(stream, copy)
                    copy.flush()
                    array = np.memmap(copy, self.dtype, "r", shape=self.shape, order="F")
                    for index in np.ndindex(self.shape[:axes]):
                        yield np.array(array[index], order="C")
                return
            shape = self.shape[axes:]
            size = math.prod(shape) * self.dtype.itemsize
            for _ in range(math.prod(self.shape[:axes])):
                yield np.frombuffer(stream.read(size), self.dtype).reshape(shape)


def open_arrays(path: Path) -> StoredArray | dict[str, StoredArray]:
    """The array of a .npy file, or those of a .npz by name. Only their headers are read."""
    with _opened(path, None) as file:
        magic = file.read(len(npy.MAGIC_PREFIX))
        file.seek(0)
        if magic == npy.MAGIC_PREFIX:
            return _read_header(file, path, None, path.stat().st_size)
        if not magic.startswith(b"PK"):
            raise Error(f"{path} is not a .npy or .npz file. Save the arrays with np.save or np.savez.")
        arrays = {}
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if not member.filename.endswith(".npy"):
                    raise Error(f"{path} holds {member.filename!r}, which is no array. Save the arrays with np.savez.")
                with archive.open(member) as stream:
                    arrays[member.filename[:-4]] = _read_header(stream, path, member.filename, member.file_size)
        return arrays


def _read_header(stream: IO[bytes], path: Path, member: str | None, size: int) -> StoredArray:
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(stream)
    if dtype.hasobject:
        raise Error(
            f"{path} holds pickled Python objects, which are unsafe to load. "
            "Save arrays of numbers; if the samples differ in shape, give each its own file in a folder."
        )
    array = StoredArray(path, member, shape, dtype, fortran_order, stream.tell())
    if min(shape, default=0) < 0 or array.offset + array.nbytes > size:
        raise EOFError
    return array


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    """A stream of the file or of its member, with each way that reading it can fail turned into an Error."""
    try:
        if member is None:
            with path.open("rb") as file:
                yield file
        else:
            with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
                yield stream
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}. Check the path and the file.") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        tokenize.TokenError,
        SyntaxError,
        EOFError,
        ValueError,
        RuntimeError,
    ) as error:
        raise Error(f"{path} is truncated or damaged. Copy it again, or save it again.") from error
