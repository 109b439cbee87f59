"""What a recipe can ask for. `None` in a field leaves the choice to the plan. Numbers carry their limits."""

from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

from qpipe_passes.encodings.base import WeightOptions


@dataclass(frozen=True)
class ActivationOptions:
    # auto: static, but dynamic where that would hurt. blocks: a run-time scale for each of the weight's blocks
    scales: Literal["auto", "static", "dynamic", "blocks", "none"] = "none"
    observer: Literal["minmax", "percentile", "entropy", "mse"] = "minmax"
    percentile: Annotated[float, 50, 100] = 99.999
    symmetric: bool = False
    signed: bool | None = None  # int8 if symmetric, else uint8
    products: bool = False  # also quantize products of two computed tensors, such as attention's
    equalize: bool = True
    correct_bias: bool = True

    @property
    def needs_statistics(self) -> bool:
        return self.scales in ("auto", "static")

    @property
    def fake_quantization(self) -> "ActivationOptions":
        """Only what decides a static range and its codes, so that nothing else keeps two tensors from sharing them."""
        return ActivationOptions("static", self.observer, self.percentile, self.symmetric, self.signed)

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
