"""A compiled model: a .vmfb file, and what it says about itself."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import iree.runtime as rt

from pyqpipe.session.module_files import REMAKE, Memory, Reading, read_attached, read_module
from pyqpipe.session.signature import Signature
from pyqpipe.support.files import StrPath, writing
from qpipe_dialect.errors import Error

FORMAT = 1
ENTRY_POINT = "main"

# IREE's bindings map each status code to one of these.
IREE_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError)

VM = rt.VmInstance()


class Compiled:
    """A .vmfb on disk. `keep` is held as long as this object lives: the temporary folder of the file, say."""

    def __init__(self, path: StrPath, *, keep: object = None, notices: Sequence[str] = ()) -> None:
        self.path = Path(path)
        self.notices = tuple(notices)
        self._keep = keep
        memory, _, self.signature, self.target = load_module(self.path, Reading.DESCRIBE, verify=False)
        self.size = len(memory)

    def attached(self, name: str) -> bytes | None:
        """A file that travels with the model, such as its tokenizer.json."""
        return read_attached(self.path, name)

    def save(self, path: StrPath) -> None:
        with writing(path) as (temporary,):
            shutil.copyfile(self.path, temporary)

    def __repr__(self) -> str:
        return f"<Compiled for {self.target}, {self.size:,} bytes>"


class LoadedModule(NamedTuple):
    """The memory is freed last, and so not by the module's destructor.

    Unmapping lets go of the GIL, and a daemon thread that does so inside C++ while Python exits aborts the process.
    """

    memory: Memory
    module: rt.VmModule
    signature: Signature
    target: str


def load_module(path: Path, reading: Reading, verify: bool) -> LoadedModule:
    """Reads a .vmfb and its metadata. This needs no device, and runs none of its code."""
    memory = read_module(path, reading, verify)
    try:
        # IREE's own `mmap` needs the right to write, and crashes if it is freed while an exception is on its way.
        module = rt.VmModule.wrap_buffer(VM, memory)
    except IREE_ERRORS as error:
        raise Error(f"Cannot load {path}: {iree_reason(error)}. {REMAKE}") from error
    function = module.lookup_function(ENTRY_POINT)
    metadata = function.reflection if function else {}
    if "qpipe.format" not in metadata:
        raise Error(f"{path} is an IREE module, but pyqpipe did not compile it. {REMAKE}")
    if metadata["qpipe.format"] != str(FORMAT):
        raise Error(
            f"{path} has format {metadata['qpipe.format']}, and this pyqpipe reads format {FORMAT}. "
            "Upgrade pyqpipe, or compile the model again."
        )
    try:
        return LoadedModule(memory, module, Signature.from_json(metadata["qpipe.signature"]), metadata["qpipe.target"])
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"{path} has a damaged description of its inputs and outputs. {REMAKE}") from error


def iree_reason(error: Exception) -> str:
    """The cause in an IREE status, which reads `file.c:12: CODE; cause; context` and then a stack trace."""
    text = str(error).strip()
    status = re.search(r"\b([A-Z][A-Z_]{5,}); *(.*?)(?:; while |(?<=; )while |;? *$)", text, re.MULTILINE)
    reason = (status[2] or status[1]) if status else text.partition("\n")[0]
    return reason[:300].rstrip(". ") or type(error).__name__
