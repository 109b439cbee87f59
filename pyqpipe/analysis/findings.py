"""The result of `analyze`."""

from dataclasses import asdict, dataclass
from typing import Any

from pyqpipe.model.summary import Summary
from pyqpipe.simulation.metrics import EXACT
from pyqpipe.support.files import StrPath, writing
from pyqpipe.support.tables import aligned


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
class Analysis:
    layers: tuple[Layer, ...]  # the worst first
    samples: int
    snr: float | None  # of the whole model's worst output
    histograms: tuple[Histogram, ...]
    summary: Summary
    notices: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "summary": self.summary.to_dict()}

    def save(self, path: StrPath, title: str = "model") -> None:
        """Writes one HTML page that needs no other file."""
        from pyqpipe.analysis.page import page

        with writing(path) as (temporary,):
            temporary.write_text(page(self, title), "utf-8")

    def __str__(self) -> str:
        rows = [["own", "local", "accumulated", "weight", "bytes", "layer", "precision"]]
        for layer in self.layers:
            figures = layer.own_snr, layer.local_snr, layer.accumulated_snr, layer.weight_snr
            rows.append([*map(decibels, figures), f"{layer.bytes:,}", layer.name, layer.precision])
        lines = [
            *aligned(rows),
            "",
            "The figures are signal-to-noise ratios against float in dB, so the lowest is the worst.",
            "  own: of the model's output, if only this layer is compressed",
            "  local: of the layer's result, from the float model's input to it",
            "  accumulated: of the layer's result, in the whole compressed model",
            f"The whole model: {decibels(self.snr)} dB against float, on {self.samples} samples.",
        ]
        return "\n".join([*lines, *(f"Notice: {notice}" for notice in self.notices)])
