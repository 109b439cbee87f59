"""What an analysis measured, as plain records for its table and its page."""

from dataclasses import dataclass

from pyqpipe.model.summary import Summary
from pyqpipe.simulation.metrics import EXACT


def decibels(snr: float | None) -> str:
    return "-" if snr is None else "exact" if snr >= EXACT else f"{snr:.1f}"


@dataclass(frozen=True)
class Histogram:
    """Of a layer's float input or weight, in equal bins from `low` to `high`."""

    layer: str
    tensor: str
    role: str  # "input" or "weight", with "equalized" in front if channels were scaled
    low: float
    high: float
    counts: tuple[int, ...]
    kept: tuple[float, float] | None  # the range that its codes cover, unless that is set at run time
    clipped: float  # the share of the values outside it


@dataclass(frozen=True)
class Layer:
    """Errors are signal-to-noise ratios against float, in dB. Without samples, only that of the weight is known."""

    name: str
    op_type: str
    position: int  # in the graph's order
    precision: str
    bytes_before: int
    bytes: int
    weight_snr: float | None
    own_snr: float | None = None  # of the model's worst output, if only this layer is compressed
    local_snr: float | None = None  # of the layer's result, from the float model's input
    accumulated_snr: float | None = None  # of the layer's result, in the whole compressed model


@dataclass(frozen=True)
class Figures:
    layers: tuple[Layer, ...]  # the worst first
    samples: int
    snr: float | None  # of the whole model's worst output
    histograms: tuple[Histogram, ...]
    summary: Summary
    notices: tuple[str, ...] = ()
