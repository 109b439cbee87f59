"""What a recipe can ask for weights. `None` leaves the choice to the plan. Numbers carry their limits."""

from dataclasses import dataclass
from typing import Annotated, Literal

from qpipe_dialect.rules import need
from qpipe_passes.numerics.palettes import TableFunction

MIN_SIZE = 2048
AFFINE_BLOCK, TABLE_GROUP = 32, 16


@dataclass(frozen=True)
class PruneOptions:
    method: Literal["magnitude", "threshold", "n:m", "none"] = "none"
    sparsity: Annotated[float, 0, 1] = 0.5
    block_size: Annotated[int, 1, 2**31] = 1
    threshold: Annotated[float, 0, 1e30] = 1e-12
    n: Annotated[int, 0, 255] = 2  # how many of every m become zero
    m: Annotated[int, 2, 256] = 4
    axis: Literal["input", "output"] | None = None  # output channels for blocks, input channels for n:m


@dataclass(frozen=True)
class WeightOptions:
    method: Literal["affine", "palettize", "float16", "none"] = "none"
    rounding: Literal["auto", "nearest", "gptq"] = "auto"
    bits: Literal[1, 2, 3, 4, 6, 8] = 8
    granularity: Literal["tensor", "channel", "block"] | None = None
    block_size: Annotated[int, 1, 2**31] | None = None  # AFFINE_BLOCK values, or TABLE_GROUP output channels
    symmetric: bool = True
    signed: bool = True
    table: Literal["kmeans", "uniform", "unique", "custom"] = "kmeans"
    function: TableFunction | None = None
    channel_scales: bool = False
    vector_size: Annotated[int, 1, 256] = 1
    int8_table: bool = False
    min_size: Annotated[int, 0, 2**63] | None = None  # MIN_SIZE, but 0 for a convolution that can run in integers
    prune: PruneOptions = PruneOptions()

    @property
    def is_on(self) -> bool:
        return self.method != "none" or self.prune.method != "none"

    @property
    def wants_samples(self) -> bool:
        rounds = self.method == "affine" or (self.method == "palettize" and self.table in ("kmeans", "uniform"))
        return rounds and (self.rounding == "gptq" or (self.rounding == "auto" and self.bits < 8 * self.vector_size))

    @property
    def table_group(self) -> int:
        """How many output channels share a table, or 0 for all."""
        whole = self.table in ("unique", "custom") and self.block_size is None
        granularity = self.granularity or ("tensor" if whole else "block")
        return {"tensor": 0, "channel": 1, "block": self.block_size or TABLE_GROUP}[granularity]

    def check(self) -> None:
        """Raises `Error` for a combination that cannot be built."""
        prune, vectors = self.prune, self.vector_size > 1
        need(prune.method != "n:m" or prune.n < prune.m, "n:m zeroes n of every m values. Give an n under m.")
        if self.method == "affine":
            need(
                self.bits in (2, 4, 8), f'affine codes have 2, 4 or 8 bits. For {self.bits}, use method = "palettize".'
            )
        if self.method != "palettize":
            return
        need(self.table != "custom" or self.function, 'table = "custom" needs a function. Give one through the API.')
        need(self.table != "uniform" or not vectors, 'a uniform table cannot hold vectors. Use table = "kmeans".')
        need(self.table_group % self.vector_size == 0, "vector_size must divide a table's channels (block_size).")
        if self.table in ("unique", "custom"):
            exact = not (self.channel_scales or self.int8_table)
            need(exact, f"a {self.table} table is stored as it is. Leave out channel_scales and int8_table.")
            need(self.rounding != "gptq", f'a {self.table} table rounds nothing. Leave out rounding = "gptq".')
        if prune.method != "none":
            need(self.table != "custom" and not vectors, "custom and vector tables cannot be pruned. Leave one out.")
            need(self.bits > 1, "pruning takes a table entry for 0. Give 2 bits or more.")
