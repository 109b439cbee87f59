"""Puts the PTX in a file for CUDA through NVIDIA's assembler, which is what the driver does at load."""

import re
import shutil
import subprocess
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from pyqpipe.compiler.backend import Target
from pyqpipe.session.compiled import Compiled
from qpipe_dialect.errors import Error

INSTALL = "pip install nvidia-cuda-nvcc-cu12"


def find_ptxas() -> str | None:
    wheel = Path(sysconfig.get_path("purelib"), "nvidia/cuda_nvcc/bin")
    return shutil.which("ptxas", path=wheel) or shutil.which("ptxas")


def modules(compiled: Compiled) -> list[bytes]:
    """The PTX texts. IREE keeps small executables inside the module, and large ones beside it."""
    with zipfile.ZipFile(compiled.path) as archive:
        members = [archive.read(name) for name in archive.namelist() if not name.endswith(".bin")]
    return [text for member in members for text in re.findall(rb"\.version \d[^\0]*\}", member)]


def assemble(compiled: Compiled) -> str:
    """Says what was checked. It is an error if ptxas rejects the code."""
    ptxas, architecture, texts = find_ptxas(), Target.of(compiled).architecture, modules(compiled)
    if not ptxas:
        return f"its PTX was not assembled; for that, {INSTALL}"
    if not texts:
        return "it holds no PTX"
    with tempfile.TemporaryDirectory(prefix="pyqpipe-") as folder:
        for text in texts:
            Path(folder, "model.ptx").write_bytes(text)
            command = [ptxas, f"--gpu-name={architecture}", "model.ptx"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            if "not defined for option 'gpu-name'" in result.stderr:
                return f"its PTX was not assembled, since {ptxas} does not know {architecture}"
            if result.returncode:
                cause = result.stderr.strip().partition("\n")[0][:200]
                raise Error(f"ptxas rejects the code for {compiled.target}: {cause}. Report the model to pyqpipe.")
    return f"ptxas assembled its PTX for {architecture}"
