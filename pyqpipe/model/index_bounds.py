"""Finds the inputs that index a table. Compiled code does not stop at a bad index, so callers are checked instead."""

from collections.abc import Iterator
from typing import Any

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of
from qpipe_passes.graph import kind, onnx_attribute
from qpipe_passes.program import Program

# These hand on every value of their first operand. A Slice does not, and what it drops may be anything.
_MOVES = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze"}


def _is_integer(value: ir.Value) -> bool:
    return is_tensor(value) and dtype_of(value).kind in "iu"


def lookups(program: Program, source: ir.Value) -> Iterator[tuple[Any, bool]]:
    """Each Gather whose indices come from `source`, and whether all the values get there, unchanged, on every call."""
    pending = [(source, True)] if _is_integer(source) else []
    seen = set(pending)
    while pending:
        value, intact = pending.pop()
        for use in value.uses:
            op, position = use.owner, use.operand_number
            if kind(op) in ("Shape", "Size") or (kind(op) in _MOVES and position):
                continue
            if position == 1 and (isinstance(op, ops.Gather) or kind(op) == "Gather"):
                yield op, intact and op.parent == program.main
            moved = intact and (kind(op) in _MOVES or kind(op) == "Concat")
            found = [(result, moved) for result in op.results if _is_integer(result) and (result, moved) not in seen]
            seen.update(found)
            pending += found


def index_bounds(program: Program, source: ir.Value) -> tuple[int, int] | None:
    """The lowest and highest value that an input may hold. Negative indices count from the table's end."""
    sizes = [
        shape_of(op.operands[0])[onnx_attribute(op, "axis", 0)] for op, intact in lookups(program, source) if intact
    ]
    rows = min((size for size in sizes if size is not None), default=None)
    return None if rows is None else (-rows, rows - 1)
