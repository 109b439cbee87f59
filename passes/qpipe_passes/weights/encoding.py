"""The plan for one weight, as it stands in the IR."""

import math
from dataclasses import dataclass, fields

import numpy as np
from torch_mlir import ir

from qpipe_dialect.attributes import read, write
from qpipe_dialect.blocks import block_counts
from qpipe_dialect.errors import Error
from qpipe_dialect.packing import packed_size
from qpipe_dialect.rules import whole_numbers
from qpipe_dialect.tensors import shape_of
from qpipe_passes.graph import node_name
from qpipe_passes.numerics import pruning
from qpipe_passes.numerics.palettes import TABLE_BITS, Grouping

ENCODING = "qpipe.encoding"  # on a weight: a WeightPlan, less the entries that have their default
NOISE = "qpipe.noise"  # on a compressed weight: the power of its error, as a share of its own


@dataclass(frozen=True)
class WeightPlan:
    method: str  # "none" only prunes
    bits: int
    block: tuple[int, ...]  # the values that share a scale, or a table
    symmetric: bool = True
    signed: bool = True
    table: str = "kmeans"
    output_axis: int = 0
    channel_scales: bool = False
    vector_size: int = 1
    int8_table: bool = False
    prune: str = "none"
    prune_level: float = 0.0  # the sparsity, the threshold, or n
    prune_run: int = 1  # the size of a block, or m
    prune_axis: int = 0

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.output_axis, self.block[self.output_axis], self.vector_size)

    @property
    def channel_block(self) -> tuple[int, ...]:
        """The block of a table's channel scales."""
        return tuple(int(axis == self.output_axis) for axis in range(len(self.block)))

    def is_integer(self, output_axis: int) -> bool:
        """Whether the compressed weight will be in integer form."""
        if self.method == "palettize":
            if not self.int8_table or (self.channel_scales and self.output_axis != output_axis):
                return False
        elif self.method != "affine":
            return False
        return not any(size for axis, size in enumerate(self.block) if axis != output_axis)

    def kept(self, weight: np.ndarray) -> np.ndarray | None:
        """The mask of what pruning leaves."""
        match self.prune:
            case "threshold":
                return pruning.by_threshold(weight, self.prune_level)
            case "magnitude":
                return pruning.by_magnitude(weight, self.prune_level, self.prune_axis, self.prune_run)
            case "n:m":
                return pruning.n_of_m(weight, int(self.prune_level), self.prune_run, self.prune_axis)
        return None

    def dense_bytes(self, shape: tuple[int, ...]) -> int:
        """At most what the weight takes without a mask."""
        size, blocks = math.prod(shape), math.prod(block_counts(shape, self.block))
        if self.method == "affine":
            zero_points = 0 if self.symmetric and self.signed else packed_size(blocks, self.bits)
            return packed_size(size, self.bits) + 4 * blocks + zero_points
        if self.method != "palettize":
            return packed_size(size, self.bits)
        channels, entries = shape[self.output_axis], 2**self.bits * self.vector_size
        indices = packed_size(size // channels * -(-channels // self.vector_size), self.bits)
        return indices + blocks * (entries + 4 if self.int8_table else 4 * entries) + 4 * channels * self.channel_scales

    def attach(self, op: ir.OpView) -> None:
        entries = ((field, getattr(self, field.name)) for field in fields(self))
        write(op, ENCODING, {field.name: value for field, value in entries if value != field.default})

    def _fits(self, rank: int) -> bool:
        widths = {"affine": (2, 4, 8), "palettize": TABLE_BITS, "float16": (16,), "none": (32,)}
        return (
            self.bits in widths.get(self.method, ())
            and whole_numbers(self.block, rank, 0)
            and whole_numbers((self.vector_size, self.prune_run), 2, 1)
            and {self.output_axis, self.prune_axis} <= set(range(rank))
            and self.table in ("kmeans", "uniform", "unique")
            and self.prune in ("none", "threshold", "magnitude", "n:m")
        )

    @staticmethod
    def of(op: ir.OpView) -> "WeightPlan | None":
        if (entries := read(op, ENCODING)) is None:
            return None
        try:
            if (plan := WeightPlan(**entries))._fits(len(shape_of(op.result))):
                return plan
        except TypeError:
            pass
        raise Error(f"{node_name(op)}: {ENCODING} is no valid plan for this weight. Plan it again with --plan-only.")
