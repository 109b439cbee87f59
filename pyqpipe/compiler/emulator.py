"""Runs a file for Arm on another Linux machine: IREE's own `iree-run-module`, under qemu-user."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np

from pyqpipe.session.compiled import ENTRY_POINT, Compiled, iree_reason
from pyqpipe.session.inputs import check_inputs
from qpipe_dialect.errors import Error

QEMU = "qemu-aarch64"
_LIBRARIES = Path("/usr/aarch64-linux-gnu")
_RUNTIME = Path(sys.prefix, "aarch64")
_TOOL = _RUNTIME / "iree/_runtime_libs/iree-run-module"


def what_to_install() -> str | None:
    steps = []
    if not shutil.which(QEMU) or not (_LIBRARIES / "lib/libstdc++.so.6").exists():
        steps.append("apt-get install qemu-user libc6-arm64-cross libgcc-s1-arm64-cross libstdc++6-arm64-cross")
    if not _TOOL.exists():
        steps.append(
            f"pip install --no-deps --only-binary :all: --platform manylinux_2_28_aarch64 --target {_RUNTIME} "
            f"iree-base-runtime=={version('iree-base-runtime')}"
        )
    return " && ".join(steps) or None


class Emulator:
    """Runs like a `Session`, with a process for each call. `processor` is qemu's name for the one to emulate."""

    def __init__(self, compiled: Compiled, processor: str = "neoverse-n1") -> None:
        self._compiled, self._processor = compiled, processor

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        signature = self._compiled.signature
        command = [QEMU, "-cpu", self._processor, "-L", str(_LIBRARIES), str(_TOOL), "--device=local-sync"]
        command += [f"--module={self._compiled.path.resolve()}", f"--function={ENTRY_POINT}"]
        with tempfile.TemporaryDirectory(prefix="pyqpipe-") as folder:
            for number, array in enumerate(check_inputs(inputs, signature.inputs)):
                np.save(Path(folder, f"in{number}.npy"), array)
                command.append(f"--input=@in{number}.npy")
            command += [f"--output=@out{number}.npy" for number in range(len(signature.outputs))]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            if result.returncode:
                reason = iree_reason(RuntimeError(result.stderr))
                raise Error(f"The file for {self._compiled.target} failed under {QEMU}: {reason}.")
            return {
                spec.name: np.load(Path(folder, f"out{number}.npy")).astype(spec.dtype)
                for number, spec in enumerate(signature.outputs)
            }
