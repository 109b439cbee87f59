"""Brings a .vmfb file into memory, and checks it. IREE trusts its offsets and its machine code."""

import enum
import errno
import gzip
import io
import mmap
import os
import stat
import sys
import weakref
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from pyqpipe.session.lifetimes import this_process
from qpipe_dialect.errors import Error

REMAKE = "Make it with `pyqpipe compile`."

_CHUNK = 1 << 20
_PROGRAM, _WEIGHTS = "module.fb", ".bin"


class Reading(enum.Enum):
    COPY = enum.auto()  # nothing that happens to the file afterwards matters
    MAP = enum.auto()  # all processes share its pages
    DESCRIBE = enum.auto()  # only what describes the model, which cannot run


class Memory(mmap.mmap):
    def has_changed(self) -> bool:
        return False


class MappedFile(Memory):
    """It shows whatever is written to the file, and reading past a new end kills the process."""

    _descriptor: int
    _loaded: tuple[int, int]

    def __new__(cls, file: IO[bytes], size: int) -> "MappedFile":
        self = super().__new__(cls, file.fileno(), size, access=mmap.ACCESS_READ)
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._loaded = self._state()
        return self

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def has_changed(self) -> bool:
        return self._state() != self._loaded


class _Cursor(io.RawIOBase):
    """Reads memory as a file. A map's own position would be shared between threads."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._at = memory, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, len(self._memory))[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._memory[self._at : None if size < 0 else self._at + size]
        self._at += len(data)
        return data


class _Archive(zipfile.ZipFile):
    def __del__(self) -> None:
        """The file is the caller's to close, and ZipFile's own finalizer fails if Ctrl-C cut its `__init__` short."""


_copies: "weakref.WeakValueDictionary[str, Memory]" = weakref.WeakValueDictionary()


def read_module(path: Path, reading: Reading, verify: bool) -> Memory:
    """`verify` extends the check from the code to the weights."""
    try:
        with _open(path) as file:
            _check_head(file, path)
            size = max(os.fstat(file.fileno()).st_size, 1)
            if reading is Reading.DESCRIBE:
                return _copy(file, size, _check(file, path, verify))
            if reading is Reading.MAP:
                memory: Memory = MappedFile(file, size)
            else:
                memory = this_process().reading.take(lambda: _shared_copy(file, size, path))
            _check(cast(IO[bytes], _Cursor(memory)), path, verify)  # what will run, since the file may be changing
            return memory
    except ValueError:  # It changed its size while it was read.
        raise _damaged(path) from None
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise Error(f"There is not enough memory for {path}. Free some, or open it with mapped=True.") from None
        raise Error(f"Cannot read {path}: {error.strerror}. Give the path of a .vmfb file.") from None


def read_attached(source: Memory | Path, name: str) -> bytes | None:
    """A file that travels with the model."""
    try:
        file = _open(source) if isinstance(source, Path) else cast(IO[bytes], _Cursor(source))
        with file, _Archive(file) as archive:
            return gzip.decompress(archive.read(part)) if (part := f"{name}.gz") in archive.namelist() else None
    except (OSError, zipfile.BadZipFile) as error:
        raise Error(f"The model's {name} cannot be read ({error}). Check that its file is still whole.") from None


def _open(path: Path) -> IO[bytes]:
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # opening a pipe would wait for a writer
        raise Error(f"{path} is not a regular file. Give the path of a .vmfb file.")
    return path.open("rb")


def _blank(size: int) -> Memory:
    """Pages that are aligned as IREE needs, and that forked children share for as long as they live."""
    if sys.platform == "win32":
        return Memory(-1, size)
    else:
        memory = Memory(-1, size, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            with suppress(OSError):  # Large pages speed up reading all weights for one row, where the system has them.
                memory.madvise(mmap.MADV_HUGEPAGE)
        return memory


def _copy(file: IO[bytes], size: int, wanted: int) -> Memory:
    memory = _blank(size)
    file.seek(0)
    for start in range(0, wanted, _CHUNK):
        memory.write(file.read(min(_CHUNK, wanted - start)))
    return memory


def _shared_copy(file: IO[bytes], size: int, path: Path) -> Memory:
    """Sessions of one file share a copy. Its bytes decide, since its date may be too coarse to show a change."""
    key = os.path.realpath(path)
    known = _copies.get(key)
    file.seek(0)
    starts = range(0, size, _CHUNK)
    if known is None or len(known) != size or any(file.read(_CHUNK) != known[at : at + _CHUNK] for at in starts):
        known = _copies[key] = _copy(file, size, size)
    return known


def _damaged(path: Path, part: str = "") -> Error:
    cause = f"is damaged: the checksum of its {part} is wrong" if part else "is truncated or damaged"
    return Error(f"{path} {cause}. Copy it again, or compile the model again.")


def _check_head(file: IO[bytes], path: Path) -> None:
    file.seek(0)
    head = file.read(64)
    if not head:
        raise Error(f"{path} is empty. {REMAKE}")
    if not head.startswith(b"PK") or (len(head) == 64 and _PROGRAM.encode() not in head):
        raise Error(f"{path} is not a compiled model (.vmfb). {REMAKE}")


def _check(file: IO[bytes], path: Path, weights: bool) -> int:
    """A .vmfb is also a zip archive. Its directory comes last, which shows truncation, and has each part's CRC-32.

    The result is where the first part ends, which holds the program and its description.
    """
    part = ""
    try:
        with _Archive(file) as archive:
            program, *others = archive.infolist()
            if (program.filename, program.header_offset) != (_PROGRAM, 0):
                raise zipfile.BadZipFile
            for member in program, *others:
                if weights or not member.filename.endswith(_WEIGHTS):
                    with archive.open(member) as stream:
                        part = "weights" if member.filename.endswith(_WEIGHTS) else ""
                        while stream.read(_CHUNK):
                            pass
                    part = ""
            return others[0].header_offset if others else archive.start_dir
    except Exception:  # A damaged directory can send `zipfile` to any of its decoders, each with its own errors.
        raise _damaged(path, part) from None
