"""A product of two computed float32 matrices, in tiles that stay in registers. Any of its sizes may be free."""

import numpy as np
from torch_mlir.dialects import llvm

from qpipe_passes.lower.control import branch, fold, for_
from qpipe_passes.lower.cpu.kernel import share
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.expr import (
    INDEX,
    Expr,
    Index,
    ceil_div,
    constant,
    fma,
    index,
    intrinsic,
    minimum,
    product,
    unravel,
    vector_of,
)
from qpipe_passes.lower.native.formulas import Computed, Formula, Load, Moved, Scalar
from qpipe_passes.lower.native.loops import Loops

_HEIGHT = 6


def _loops_of(formula: Formula, number: int | None) -> list[int] | None:
    """Those along the axes of a term, if it is a plain read of float32 whose last axis has one."""
    axes: list[int | None] = list(range(len(formula.extents)))
    while number is not None and isinstance(term := formula.terms[number], Moved):
        number, axes = term.source, [None if axis is None else axes[axis] for axis in term.axes]
    if number is None or not isinstance(load := formula.terms[number], Load) or load.dtype != np.float32:
        return None
    return [axis for axis in axes if axis is not None] if axes and axes[-1] is not None else None


def operands_of(formula: Formula) -> tuple[int, int] | None:
    """The terms of a product whose right operand is contiguous along the result's last axis, which the left lacks."""
    last, column = formula.terms[formula.last], formula.kept - 1
    if not isinstance(last, Computed) or len(formula.extents) != formula.kept + 1 or len(last.operands) != 3:
        return None
    if not last.body.is_product_sum or column < 0 or formula.extents[column] == 1:
        return None
    start = formula.terms[formula.initial or 0]
    if not isinstance(start, Moved) or formula.terms[start.source] != Scalar(0, np.dtype(np.float32)):
        return None
    for left, right in last.operands[:2], last.operands[1::-1]:
        rows, columns = _loops_of(formula, left), _loops_of(formula, right)
        if left is None or right is None or rows is None or not columns:
            return None
        if column not in rows and columns[-1] == column and columns.count(column) == 1:
            return left, right
    return None


class Products(Loops):
    """A short last tile repeats its last row, and masks its last columns."""

    def _address(self, number: int, at: dict[int, Index]) -> Buffer:
        position: list[Index] = [at.get(loop, 0) for loop in range(len(self.extents))]
        while isinstance(term := self.formula.terms[number], Moved):
            number, position = term.source, self._moved(term, position)
        assert isinstance(term, Load)
        return self.inputs[term.input].view(np.float32) + self._offset(position, term.shape)

    def _tile(self, left: int, right: int, rows: list[dict[int, Index]], width: int, columns: Expr | None) -> None:
        """Of so many `columns`, or of the whole width."""
        depth, lanes, zeros = self.formula.kept, self.lanes, constant(0, np.float32, self.lanes)
        masks = {
            at: None if columns is None else vector_of(np.arange(at, at + lanes, dtype=np.int32)) < columns
            for at in range(0, width, lanes)
        }

        def load(source: Buffer, mask: Expr | None) -> Expr:
            if mask is None:
                return source.load(0, lanes)
            return intrinsic("llvm.masked.load", [Expr(source.pointer, INDEX), mask, zeros], np.float32, lanes)

        def advance(step: Expr, totals: list[Expr]) -> list[Expr]:
            start, earlier = self._address(right, rows[0] | {depth: step}), iter(totals)
            vectors = [load(start + at, mask) for at, mask in masks.items()]
            scalars = (self._address(left, at | {depth: step})[0] for at in rows)
            return [fma(scalar, vector, next(earlier)) for scalar in scalars for vector in vectors]

        totals = iter(fold(0, self.extents[depth], 1, [zeros] * (len(rows) * len(masks)), advance))
        for row in rows:
            target = self.result + self._offset([row.get(loop, 0) for loop in range(depth)], self.formula.shape)
            for at, mask in masks.items():
                if mask is None:
                    target[at] = next(totals)
                else:
                    operands = [next(totals).value, (target + at).pointer, mask.value]
                    llvm.call_intrinsic(None, "llvm.masked.store", operands, [], [])

    def emit(self) -> None:
        left, right = operands_of(self.formula) or (0, 0)
        *outer, column = range(self.formula.kept)
        shared = _loops_of(self.formula, right) or []
        row = next((loop for loop in outer[::-1] if loop not in shared and self.extents[loop] != 1), None)
        outer = [loop for loop in outer if loop != row]
        count, length = 1 if row is None else self.extents[row], self.extents[column]
        height = min(count, _HEIGHT) if isinstance(count, int) else _HEIGHT
        width = self.lanes * (2 if self.lanes == 8 else 4)
        if isinstance(length, int):  # Panels of equal width waste the least.
            width = self.lanes * ceil_div(length, self.lanes * ceil_div(length, width))
        units = [*(self.extents[loop] for loop in outer), ceil_div(length, width), ceil_div(count, height)]
        with for_(*share(product(units))) as unit:
            *corner, panel, tile = unravel(unit, units)
            at: dict[int, Index] = {**dict(zip(outer, corner, strict=True)), column: panel * width}
            rows = [at if row is None else at | {row: minimum(tile * height + n, count - 1)} for n in range(height)]
            rest = minimum(index(length) - panel * width, width)
            branch(
                (isinstance(length, int) and length % width == 0) or rest.equals(width),
                lambda: self._tile(left, right, rows, width, None),
                lambda: self._tile(left, right, rows, width, rest.astype(np.int32)),
            )
