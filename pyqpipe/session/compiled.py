"""A compiled model: a .vmfb file, and what it says about itself."""

import functools
import re
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import iree.runtime as rt

from pyqpipe.session.signature import Signature
from pyqpipe.support.files import StrPath, writing
from qpipe_dialect.errors import Error

FORMAT = 1
ENTRY_POINT = "main"

# IREE's bindings map each status code to one of these.
IREE_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError)

_REMAKE = "Make it with `pyqpipe compile`."


class Compiled:
    """A .vmfb on disk. `keep` is held as long as this object lives: the temporary folder of the file, say."""

    def __init__(self, path: StrPath, *, keep: object = None, notices: Sequence[str] = ()) -> None:
        self.path = Path(path)
        self.notices = tuple(notices)
        self._keep = keep
        _, self.signature, self.target = map_module(self.path)
        self.size = self.path.stat().st_size

    def save(self, path: StrPath) -> None:
        with writing(path) as (temporary,):
            shutil.copyfile(self.path, temporary)

    def __repr__(self) -> str:
        return f"<Compiled for {self.target}, {self.size:,} bytes>"


class MappedModule(NamedTuple):
    module: rt.VmModule
    signature: Signature
    target: str


@functools.cache
def vm_instance() -> rt.VmInstance:
    return rt.VmInstance()


def map_module(path: Path) -> MappedModule:
    """Map a .vmfb into memory and read its metadata. This needs no device, and runs none of its code."""
    _check_archive(path)
    try:
        module = rt.VmModule.mmap(vm_instance(), str(path))
    except (OSError, *IREE_ERRORS) as error:
        raise Error(f"Cannot load {path}: {iree_reason(error)}. {_REMAKE}") from error
    function = module.lookup_function(ENTRY_POINT)
    metadata = function.reflection if function else {}
    if "qpipe.format" not in metadata:
        raise Error(f"{path} is an IREE module, but pyqpipe did not compile it. {_REMAKE}")
    if metadata["qpipe.format"] != str(FORMAT):
        raise Error(
            f"{path} has format {metadata['qpipe.format']}, and this pyqpipe reads format {FORMAT}. "
            "Upgrade pyqpipe, or compile the model again."
        )
    try:
        return MappedModule(module, Signature.from_json(metadata["qpipe.signature"]), metadata["qpipe.target"])
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"{path} has a damaged description of its inputs and outputs. {_REMAKE}") from error


def iree_reason(error: Exception) -> str:
    """The cause in an IREE status, which reads `file.c:12: CODE; cause; context` and then a stack trace."""
    text = str(error).strip()
    status = re.search(r"\b([A-Z][A-Z_]{5,}); *([^;\n]*)", text)
    reason = (status[2] or status[1]) if status else text.partition("\n")[0]
    return reason[:300].rstrip(". ") or type(error).__name__


def _check_archive(path: Path) -> None:
    """IREE trusts the offsets and the machine code in a file, so a damaged one could crash the process.

    A .vmfb is also a zip archive. Its directory comes last, which shows truncation, and has checksums. Those of
    the weights are left alone, so that loading does not read them.
    """
    try:
        with path.open("rb") as file:
            head = file.read(64)
            if not head:
                raise Error(f"{path} is empty. {_REMAKE}")
            if not head.startswith(b"PK") or (len(head) == 64 and b"module.fb" not in head):
                raise Error(f"{path} is not a compiled model (.vmfb). {_REMAKE}")
            try:
                with zipfile.ZipFile(file) as archive:
                    for member in archive.infolist():
                        if not member.filename.endswith(".bin"):
                            with archive.open(member) as stream:
                                while stream.read(1 << 20):
                                    pass
            except (zipfile.BadZipFile, EOFError, OSError, ValueError, RuntimeError) as error:
                raise Error(f"{path} is truncated or damaged. Copy it again, or compile the model again.") from error
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Give the path of a .vmfb file.") from error
