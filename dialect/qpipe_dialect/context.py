"""The MLIR context that all models share."""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from torch_mlir import ir
from torch_mlir.dialects import torch

from qpipe_dialect import ops  # noqa: F401 (defining the ops adds them to the dialect)
from qpipe_dialect.attributes import Qpipe

_LOCK = threading.RLock()
# The bindings search the disk for a dialect's module at every touch of one of its ops, until they find one.
_WITHOUT_MODULES = ("qpipe", "torch_c", "flow", "hal", "stream", "util")


def _identity_hash(op: ir.Operation) -> int:
    results = op.results
    return hash(results[0] if len(results) else op.operation.name)


@functools.cache
def _context() -> ir.Context:
    # The bindings compare ops by identity but hash their content, so a set would lose an op when a pass changes it.
    ir._OperationBase.__hash__ = _identity_hash  # type: ignore[method-assign, assignment]
    for name in _WITHOUT_MODULES:
        sys.modules.setdefault(module := f"torch_mlir.dialects.{name}", ModuleType(module))
    context = ir.Context()
    context.enable_multithreading(False)  # verifiers are Python, and other threads would wait for the GIL for ever
    context.allow_unregistered_dialects = True  # lowering emits IREE's own ops, which these bindings lack
    with context, ir.Location.unknown():
        torch.register_dialect(context)
        context.load_all_available_dialects()
        Qpipe.load()
    return context


@contextmanager
def ir_context() -> Iterator[ir.Context]:
    """Enters the context, one thread at a time. All work on IR happens inside it. Also a decorator."""
    with _LOCK, _context() as context, ir.Location.unknown():
        yield context


def first_diagnostic(error: ir.MLIRError) -> str:
    """One line from an MLIR error, without its dump of IR."""
    lines = [line.removeprefix("error: ") for line in str(error).splitlines() if line.startswith("error: ")]
    return (lines[0] if lines else str(error).splitlines()[0])[:300]
