"""What an encoding is, with the options that it is asked for and the plan that it makes of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from torch_mlir import ir

from qpipe_dialect.packing import packed_size
from qpipe_dialect.rules import need
from qpipe_passes.encodings.parts import Encoded, Parts, Readers
from qpipe_passes.numerics import pruning
from qpipe_passes.numerics.gptq import Feedback
from qpipe_passes.numerics.palettes import Grouping, TableFunction

TABLE_GROUP = 16
WOULD_GROW = "its encoding would be no smaller"

ENCODINGS: dict[str, "Encoding"] = {}  # by the name that a recipe gives as `method`


@dataclass(frozen=True)
class PruneOptions:
    method: Literal["magnitude", "threshold", "n:m", "none"] = "none"  # follows from the other keys
    sparsity: Annotated[float, 0, 1] = 0.5  # for `magnitude`: the share that becomes zero
    block_size: Annotated[int, 1, 2**31] = 1  # for `magnitude`: prunes whole runs of this length
    threshold: Annotated[float, 0, 1e30] = 1e-12  # for `threshold`: values of at most this size become zero
    n: Annotated[int, 0, 255] = 2  # for `n:m`: how many of every `m` become zero, the smallest first
    m: Annotated[int, 2, 256] = 4  # for `n:m`: the length of a run
    # the channels along which runs lie. By default `output` for blocks, and `input` for `n:m`
    axis: Literal["input", "output"] | None = None

    @property
    def is_on(self) -> bool:
        return self.method != "none"


@dataclass(frozen=True)
class WeightOptions:
    """What a recipe can ask for. `None` leaves the choice to the plan. Numbers carry their limits."""

    method: str = "none"  # any other key makes it `affine`, or one for tables `palettize`
    # `gptq` and `repair` need samples. With samples and under 8 bits, `auto` is `repair` for `blocks` and `gptq` for
    # the rest. With static activations, it is `repair` at any width
    rounding: Literal["auto", "nearest", "gptq", "repair"] = "auto"
    # 2, 4 or 8; for tables also 1, 3 or 6; for `blocks` 2 to 8; for `nf4` and `mxfp4` only 4; for `fp8` only 8
    bits: Literal[1, 2, 3, 4, 5, 6, 7, 8] = 8
    # what shares a scale or a table. For `affine` it is `channel`, but `block` for embeddings or with a `block_size`.
    # For `nf4`, `blocks` and tables it is `block`, but `tensor` for `unique` and `custom` ones
    granularity: Literal["tensor", "channel", "block"] | None = None
    # input channels that share a scale, by default 32, or 64 for `nf4`; or output channels that share a table, 16
    block_size: Annotated[int, 1, 2**31] | None = None
    symmetric: bool = True  # for affine codes: whether they have no zero point
    signed: bool = True  # for affine codes
    # how a table is made. For `blocks`, `uniform` gives even levels
    table: Literal["kmeans", "uniform", "unique", "custom"] = "kmeans"
    function: TableFunction | None = None  # makes a custom table
    channel_scales: bool = False  # scales each output channel before it is palettized
    vector_size: Annotated[int, 1, 256] = 1  # how many output channels one index stands for
    int8_table: bool = False  # stores tables as int8 with a scale
    # weights of at most this many elements stay as they are: 2048, but 0 for a convolution that can run in integers
    min_size: Annotated[int, 0, 2**63] | None = None
    prune: PruneOptions = PruneOptions()
    spare: Annotated[float, 0, 1] = 0.0  # without samples: by how much 8 bits for a few layers may grow the weights

    @property
    def encoding(self) -> "Encoding":
        return ENCODINGS[self.method]

    @property
    def is_on(self) -> bool:
        return self.encoding.compresses or self.prune.is_on

    @property
    def wants_samples(self) -> bool:
        asked = self.rounding in ("gptq", "repair") or (self.rounding == "auto" and self.bits < 8 * self.vector_size)
        return asked and self.encoding.takes_gptq(self)

    @property
    def repairs(self) -> bool:
        """Whether samples, where they guide its rounding, have it make up for the layers before."""
        asked = self.rounding == "repair" or (self.rounding == "auto" and self.encoding.repairs)
        return asked and self.encoding.takes_gptq(self)

    @property
    def table_group(self) -> int:
        """How many output channels share a table, or 0 for all."""
        whole = self.table in ("unique", "custom") and self.block_size is None
        granularity = self.granularity or ("tensor" if whole else "block")
        return {"tensor": 0, "channel": 1, "block": self.block_size or TABLE_GROUP}[granularity]

    def check(self) -> None:
        """Raises `Error` for a combination that cannot be built."""
        prune = self.prune
        need(prune.method != "n:m" or prune.n < prune.m, "n:m zeroes n of every m values. Give an n under m.")
        self.encoding.check(self)


@dataclass(frozen=True)
class WeightPlan:
    """All that is decided for one weight."""

    method: str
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
    def encoding(self) -> "Encoding":
        return ENCODINGS[self.method]

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.output_axis, self.block[self.output_axis], self.vector_size)

    def is_integer(self, output_axis: int) -> bool:
        """Whether the compressed weight will be integer codes, with one scale for each whole accumulation."""
        in_channels = not any(size for axis, size in enumerate(self.block) if axis != output_axis)
        return in_channels and self.encoding.is_integer(self, output_axis)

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


class Encoding:
    """One way to store a weight. A subclass with a name is registered. Pruning goes with any, so it is none itself."""

    name: ClassVar[str]
    presets: ClassVar[Mapping[str, WeightOptions]]
    widths: ClassVar[tuple[int, ...]]  # the bits that a stored value can have
    keys: ClassVar[frozenset[str]] = frozenset()  # options that choose this encoding where a recipe names none
    compresses: ClassVar[bool] = True
    quantizes: ClassVar[bool] = True  # it stores codes or indices, not floats
    repairs: ClassVar[bool] = False  # the rounding that samples give it is "repair", not "gptq"
    keeps_float16: ClassVar[bool] = False  # a model that was exported in float16 needs no widening for it
    takes_smoothing: ClassVar[bool] = False  # SmoothQuant's estimate of a weight's error holds for it

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ENCODINGS[cls.name] = cls()

    def implied(self, asked: Mapping[str, object]) -> Mapping[str, object]:
        """The options that follow from those that a recipe sets, unless it sets them too."""
        return {}

    def check(self, options: WeightOptions) -> None:
        """Raises `Error` for options that it cannot build."""

    def bits(self, options: WeightOptions) -> int:
        return options.bits if self.quantizes else self.widths[0]

    def takes_gptq(self, options: WeightOptions) -> bool:
        return self.quantizes

    def for_embeddings(self, options: WeightOptions) -> WeightOptions:
        """With few bits, or one scale a row, a table that is also the output layer ruins a language model."""
        return WeightOptions("affine", min_size=options.min_size, prune=options.prune)

    def picks_blocks(self, options: WeightOptions) -> bool:
        """Whether the readers decide between a scale for each channel and one for each block."""
        return False

    def is_slow(self, options: WeightOptions) -> bool:
        """Whether a search should keep the result, rather than encode the weight again."""
        return options.wants_samples and not options.repairs  # a repair depends on the layers before

    def draft(self, options: WeightOptions, readers: Readers) -> WeightPlan:
        """The part of the plan that goes by the weight's shape."""
        return WeightPlan(self.name, self.bits(options), (0,) * len(readers.shape))

    def fit(self, plan: WeightPlan, weight: np.ndarray) -> WeightPlan | str:
        """The part that goes by its values, or why the weight stays as it is."""
        return plan if self.size(plan, weight.shape) < weight.nbytes else WOULD_GROW

    def size(self, plan: WeightPlan, shape: tuple[int, ...]) -> int:
        """The most bytes that the weight takes without a mask."""
        return packed_size(math.prod(shape), plan.bits)

    def is_integer(self, plan: WeightPlan, output_axis: int) -> bool:
        """Whether its values are small integers times a scale."""
        return False

    def noise(self, plan: WeightPlan) -> float | None:
        """The power of its errors as a share of a typical weight's, if a budget may choose among its widths."""
        return None

    def is_lossless(self, plan: WeightPlan) -> bool:
        return False

    def encode(
        self, weight: np.ndarray, plan: WeightPlan, kept: np.ndarray | None, feedback: Feedback | None
    ) -> Encoded:
        """By GPTQ if there is `feedback`, else to the nearest values. It touches no IR, so any process can run it."""
        raise NotImplementedError

    def encode_at_once(
        self, weight: np.ndarray, plan: WeightPlan, options: WeightOptions
    ) -> tuple[WeightPlan, Encoded] | None:
        """While planning, if the options hold something that a plan in the IR cannot."""
        return None

    def decoding_ops(self, parts: Parts, plan: WeightPlan, encoded: Encoded) -> ir.Value:
        """Stores the tensors, and builds the constexpr ops that decode them. Lowering and ONNX export go by those."""
        raise NotImplementedError

    def describe(self, value: ir.Value, inner: Callable[[ir.Value], str]) -> str | None:
        """A few words, if this encoding's ops give `value`. `inner` describes an operand."""
        return None
