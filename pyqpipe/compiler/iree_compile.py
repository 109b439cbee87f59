"""Runs `iree-compile`. It is a subprocess, so that its crash is an error message."""

import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from qpipe_dialect.errors import Error

_LOG_BYTES = 1 << 22  # its errors come with megabytes of IR
_WORKAROUND = "Try the target cpu:portable, or another recipe for that node, and report the model to pyqpipe."


def _explain(log: str, status: int, op_types: Mapping[str, str]) -> str:
    first = re.search(r"^.*?error: (?:loc\(.*?\): )?(.*)$", log, re.M)
    named = re.search(r'loc\((?:callsite\(|fused\[)*"((?:[^"\\]|\\.)*)"', first[0]) if first else None
    node = f" (node {named[1]!r})" if named else ""
    if first and named and named[1] in op_types and status > 0:
        cause = "" if "failed to legalize" in first[1] else f": {first[1][:150].rstrip('. ')}"
        remedy = "Replace it in the model, or export without it."
        return f"IREE cannot compile this model's {op_types[named[1]]} op{node}{cause}. {remedy}"
    if "No space left" in log:
        return "iree-compile ran out of disk space. Free some, or point TMPDIR at a larger disk."
    if status == -signal.SIGKILL:
        return "iree-compile was killed, most likely for lack of memory. Free some and try again."
    if first and status > 0:
        return f"iree-compile failed{node}: {first[1][:200].rstrip('. ')}. {_WORKAROUND}"
    how = (signal.strsignal(-status) or f"signal {-status}") if status < 0 else f"exit code {status}"
    return f"iree-compile crashed ({how}). This is a fault in the compiler. {_WORKAROUND}"


def iree_compile(source: Path, output: Path, flags: Sequence[str], op_types: Mapping[str, str] | None = None) -> None:
    """`op_types` has the ONNX type of each node that is left to IREE, for the message if one fails."""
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
            raise Error(_explain(text.read(_LOG_BYTES), status, op_types or {}))
