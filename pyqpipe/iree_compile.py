"""Runs `iree-compile`. It is a subprocess, so that its crash is an error message."""

import re
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from qpipe_dialect.errors import Error

_LOG_BYTES = 1 << 22  # its errors come with megabytes of IR
_WORKAROUND = "Try the target cpu:portable, or another recipe for that node, and report the model to pyqpipe."


def _explain(log: str, status: int) -> str:
    unknown = re.search(r"failed to legalize operation 'torch\.operator'.*?name = \"onnx\.(\w+)\"", log, re.S)
    first = re.search(r"^(.*?)error: (.*)$", log, re.M)
    named = re.search(r'loc\((?:callsite\(|fused\[)*"((?:[^"\\]|\\.)*)"', first[1]) if first else None
    node = f" (node {named[1]!r})" if named else ""
    if unknown:
        return f"IREE cannot compile this model's {unknown[1]} op{node}. Replace it in the model, or export without it."
    if "No space left" in log:
        return "iree-compile ran out of disk space. Free some, or point TMPDIR at a larger disk."
    if status == -signal.SIGKILL:
        return "iree-compile was killed, most likely for lack of memory. Free some and try again."
    if first and status > 0:
        return f"iree-compile failed{node}: {first[2][:200].rstrip('. ')}. {_WORKAROUND}"
    how = (signal.strsignal(-status) or f"signal {-status}") if status < 0 else f"exit code {status}"
    return f"iree-compile crashed ({how}). This is a fault in the compiler. {_WORKAROUND}"


def iree_compile(source: Path, output: Path, flags: Sequence[str]) -> None:
    log_path = source.with_suffix(".log")
    try:
        with log_path.open("wb") as log:
            command = [
                find_tool("iree-compile"),
                str(source),
                "-o",
                str(output),
                "--mlir-print-op-on-diagnostic=false",
                *flags,
            ]
            status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode
    except (OSError, ValueError) as error:
        raise Error(f"Cannot run iree-compile: {error}. Reinstall the package iree-base-compiler.") from None
    if status or not output.exists():
        with log_path.open(errors="replace") as text:
            raise Error(_explain(text.read(_LOG_BYTES), status))
