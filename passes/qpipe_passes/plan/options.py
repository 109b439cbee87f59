"""What a recipe can ask for. `None` in a field leaves the choice to the plan. Numbers carry their limits."""

from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

from qpipe_passes.encodings.base import WeightOptions


@dataclass(frozen=True)
class ActivationOptions:
    # `auto` is static, with cures where that would hurt. `blocks` has a run-time scale for each of the weight's blocks.
    # Any other key makes it `static`
    scales: Literal["auto", "static", "dynamic", "blocks", "none"] = "none"
    observer: Literal["minmax", "percentile", "entropy", "mse"] = "minmax"  # how a static range is found
    percentile: Annotated[float, 50, 100] = 99.999  # for the observer of that name
    symmetric: bool = False  # whether a range is centred on 0
    signed: bool | None = None  # int8 if symmetric, else uint8
    products: bool = False  # also quantize products of two computed tensors, such as attention's
    equalize: bool = True  # moves an input's outlier channels into the weights
    correct_bias: bool = True  # restores the mean of each layer's result
    bits: Literal[8, 16] = 8  # of static codes
    channel_scales: bool = False  # equalize also where that takes a pass over the tensor
    least_snr: Annotated[float, 0, 100] = 27.0  # dB at the outputs, for which `auto` spends time
    slowdown: Annotated[float, 0, 100] = 1.25  # the most that it spends, as a share of the time without cures

    @property
    def takes_cures(self) -> bool:
        return self.scales == "auto" or (self.needs_statistics and (self.equalize or self.correct_bias))

    @property
    def is_in_blocks(self) -> bool:
        return self.scales == "blocks"

    @property
    def is_in_rows(self) -> bool:
        """Whether one scale covers each whole accumulation, as the int8 kernels need."""
        return self.needs_statistics or self.scales == "dynamic"

    @property
    def needs_statistics(self) -> bool:
        return self.scales in ("auto", "static")

    @property
    def fake_quantization(self) -> "ActivationOptions":
        """Only what decides a static range and its codes, so that nothing else keeps two tensors from sharing them."""
        return ActivationOptions("static", self.observer, self.percentile, self.symmetric, self.signed, bits=self.bits)

    rounding = fake_quantization  # the released name


@dataclass(frozen=True)
class Node:
    """A node as a recipe sees it, with the name of the weight in question."""

    name: str
    op_type: str
    weight: str | None = None
    shape: tuple[int, ...] = ()  # of the weight, as it is stored
    former: tuple[str, ...] = ()  # the names that PyTorch's exporter gave the two


class Choices(Protocol):
    """A recipe, as passes see it."""

    @property
    def weights(self) -> WeightOptions: ...

    def compute_for(self, node: Node) -> str: ...

    def weights_for(self, node: Node) -> WeightOptions: ...

    def activations_for(self, node: Node) -> ActivationOptions: ...
