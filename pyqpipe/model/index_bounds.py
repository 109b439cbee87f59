"""Finds the inputs that index a table. A session checks those before the call, which is quicker than the model can."""

from collections.abc import Iterator

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.program import Program

# These hand on every value of their first operand. A Slice does not, and what it drops may be anything.
_MOVES = (
    *(onnx_ops.Cast, onnx_ops.Expand, onnx_ops.Flatten, onnx_ops.Identity, onnx_ops.Reshape),
    *(onnx_ops.Squeeze, onnx_ops.Tile, onnx_ops.Transpose, onnx_ops.Unsqueeze),
)


def _is_integer(value: ir.Value) -> bool:
    return is_tensor(value) and dtype_of(value).kind in "iu"


def lookups(program: Program, source: ir.Value) -> Iterator[tuple[ir.OpView, bool]]:
    """Each Gather whose indices come from `source`, and whether all the values get there, unchanged, on every call."""
    pending = [(source, True)] if _is_integer(source) else []
    seen = set(pending)
    while pending:
        value, intact = pending.pop()
        for use in value.uses:
            op, position = onnx_ops.view(use.owner), use.operand_number
            if isinstance(op, onnx_ops.Shape | onnx_ops.Size) or (isinstance(op, _MOVES) and position):
                continue
            if position == 1 and isinstance(op, ops.Gather | onnx_ops.Gather):
                yield op, intact and op.parent == program.main
            moved = intact and isinstance(op, (*_MOVES, onnx_ops.Concat))
            found = [(result, moved) for result in op.results if _is_integer(result) and (result, moved) not in seen]
            seen.update(found)
            pending += found


def table_rows(gather: ir.OpView) -> int | None:
    return shape_of(gather.operands[0])[gather.axis if isinstance(gather, onnx_ops.Gather) else 0]


def index_bounds(program: Program, source: ir.Value) -> tuple[int, int] | None:
    """The lowest and highest value that an input may hold. Negative indices count from the table's end."""
    sizes = [table_rows(op) for op, intact in lookups(program, source) if intact]
    rows = min((size for size in sizes if size is not None), default=None)
    return None if rows is None else (-rows, rows - 1)
