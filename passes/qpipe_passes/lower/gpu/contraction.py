"""What the kernels for matmul and convolution share. A block makes one tile of the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from qpipe_dialect.records import Step
from qpipe_passes.lower import epilogue
from qpipe_passes.lower.expr import Expr, Index, ceil_div, minimum, product, unravel
from qpipe_passes.lower.gpu.block import Block, Buffer, Registers, int32
from qpipe_passes.lower.gpu.kernel import Kernel
from qpipe_passes.lower.gpu.loader import Loader, Patch
from qpipe_passes.lower.gpu.weights import Dense


class Tile(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...


Tiling = TypeVar("Tiling", bound=Tile)
Memory = TypeVar("Memory", bound=Buffer)


@dataclass(frozen=True)
class Plan:
    """How the operands are read."""

    loader: Loader
    weights: Dense
    weight_buffers: int
    zero_point: int  # the code that pads the source


@dataclass(frozen=True)
class ContractionKernel(Kernel, Generic[Tiling]):
    """Its inputs are the source, the packed weights, the run-time zero points and scales if any, and the extras."""

    name = "contraction"

    plan: Plan
    steps: tuple[Step, ...]
    tiling: Tiling

    def grid(self, rows: Index) -> tuple[Index, int, int]:
        plan, tiling = self.plan, self.tiling
        return ceil_div(rows, tiling.rows), plan.loader.groups, ceil_div(plan.weights.columns, tiling.columns)

    def blocks(self, shapes: Sequence[tuple[Index, ...]]) -> Index:
        return product(self.grid(product(shapes[-1][:-1])))


class Thread(Generic[Memory]):
    """A thread's buffers, and where its block's tile lies."""

    def __init__(self, kernel: ContractionKernel[Tiling], block: Block, inputs: list[Memory], result: Memory) -> None:
        self.plan, self.result, self.rows = kernel.plan, result, product(result.shape[:-1])
        self.steps = kernel.steps
        self.source, rest = inputs[0], inputs[1 + self.plan.weight_buffers :]
        self.weights = inputs[1 : 1 + self.plan.weight_buffers]
        self.run_time, self.extras = epilogue.split_operands(self.steps, rest)
        top, self.group, left = unravel(block.number, kernel.grid(self.rows))
        self.top, self.left = top * kernel.tiling.rows, left * kernel.tiling.columns
        self.sums_rows = epilogue.ADD_ROW_SUMS in self.steps

    def patch(self, row: Index) -> Patch:
        """Of a row of the tile. A short last tile repeats its last row."""
        row = minimum(self.top + row, self.rows - 1)
        padding = int32(self.plan.zero_point) if self.plan.zero_point else None
        if self.run_time:
            padding = epilogue.row_parameters(self.run_time[:1], self.result, row)[epilogue.ADD_ROW_ZERO_POINTS]
        return self.plan.loader.patch(self.source, self.result, row, self.group, padding)

    def finished(self, totals: Registers, operands: Sequence[Registers], of_row: dict[Step, Expr]) -> Registers:
        """Adjacent results of one row, from their accumulators and each extra operand's values."""
        return [
            epilogue.apply(total, self.steps, extras, of_row).astype(self.result.dtype)
            for total, *extras in zip(totals, *operands, strict=True)
        ]
