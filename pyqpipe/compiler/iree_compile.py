"""Runs `iree-compile`. It is a subprocess, so that its crash is an error message."""

import re
import signal
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from qpipe_dialect.errors import Error

_LOG_BYTES = 1 << 22  # its errors come with megabytes of IR
_KILLED = -9
_SECONDS, _BYTES_A_SECOND = 600, 2000  # the time limit, which is some hundred times what IR of a size takes
_WORKAROUND = "Try the target cpu:portable, or another recipe for that node, and report the model to pyqpipe."


class CompilerFault(Error):
    """IREE failed on valid IR, so that other IR for the same model may compile."""

    def __init__(self, message: str, cause: str = "", nodes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.cause, self.nodes = cause, nodes


def find_tool(name: str) -> str:
    """IREE's own function for this would load the whole compiler into this process too."""
    return str(metadata.distribution("iree-base-compiler").locate_file(f"iree/compiler/_mlir_libs/{name}"))


def _unescaped(name: str) -> str:
    """MLIR prints a quote, and each byte beyond ASCII, as two hexadecimal digits."""
    raw = re.sub(
        rb"\\([0-9A-F]{2}|\\)", lambda m: m[1] if m[1] == b"\\" else bytes.fromhex(m[1].decode()), name.encode()
    )
    return raw.decode(errors="replace")


def node_in(text: str) -> str | None:
    """The node that the first location in the text names."""
    place = re.search(r'loc\((?:callsite\(|fused\[)*"((?:[^"\\]|\\.)*)"', text)
    return _unescaped(place[1]) if place else None


def _explain(log: str, status: int) -> Error:
    if "No space left" in log:
        return Error("iree-compile ran out of disk space. Free some, or point TMPDIR at a larger disk.")
    if status == _KILLED:
        return Error("iree-compile was killed, most likely for lack of memory. Free some and try again.")
    errors = list(re.finditer(r"^.*?error: (?:loc\(.*?\): )?(.*)$", log, re.M))
    nodes = list(dict.fromkeys(node for error in errors if (node := node_in(error[0]))))
    if errors and status > 0:
        cause, node = errors[0][1][:200].rstrip(". "), f" (node {nodes[0]!r})" if nodes else ""
        return CompilerFault(f"iree-compile failed{node}: {cause}. {_WORKAROUND}", cause, nodes)
    how = (signal.strsignal(-status) or f"signal {-status}") if status < 0 else f"exit code {status}"
    message = f"iree-compile crashed ({how}). This is a fault in the compiler. {_WORKAROUND}"
    return CompilerFault(message, f"it crashed ({how})", nodes)


def iree_compile(source: Path, output: Path, flags: Sequence[str]) -> None:
    log_path = source.with_suffix(".log")
    limit = _SECONDS + sum(each.stat().st_size for each in source.parent.glob("*.mlir")) // _BYTES_A_SECOND
    try:
        with log_path.open("wb") as log:
            command = [find_tool("iree-compile"), str(source), "-o", str(output), "--mlir-print-op-on-diagnostic=false"]
            done = subprocess.run([*command, *flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=limit)
    except subprocess.TimeoutExpired:
        raise Error(
            f"iree-compile did not finish in {limit // 60} minutes. Fix the model's free sizes with --shape."
        ) from None
    except (OSError, metadata.PackageNotFoundError) as error:
        raise Error(f"Cannot run iree-compile: {error}. Reinstall the package iree-base-compiler.") from None
    if done.returncode or not output.exists():
        with log_path.open(errors="replace") as text:
            raise _explain(text.read(_LOG_BYTES), done.returncode)
