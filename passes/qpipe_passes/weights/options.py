"""What a recipe can ask for weights. `None` leaves the choice to the plan. Numbers carry their limits."""

from dataclasses import dataclass
from typing import Annotated, Literal

MIN_SIZE = 2048


@dataclass(frozen=True)
class WeightOptions:
    method: Literal["affine", "none"] = "none"
    bits: Literal[2, 4, 8] = 8
    granularity: Literal["tensor", "channel", "block"] | None = None  # blocks for embedding tables, else channels
    block_size: Annotated[int, 1, 2**31] = 32
    symmetric: bool = True
    signed: bool = True
    min_size: Annotated[int, 0, 2**63] | None = None  # MIN_SIZE, but 0 for a convolution that can run in integers
