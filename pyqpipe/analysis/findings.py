"""The result of `analyze`."""

from dataclasses import asdict, dataclass
from typing import Any

from pyqpipe.analysis.figures import Figures, Histogram, Layer, decibels
from pyqpipe.analysis.page import page
from pyqpipe.support.files import StrPath, writing
from pyqpipe.support.tables import aligned

__all__ = ["Analysis", "Histogram", "Layer"]


@dataclass(frozen=True)
class Analysis(Figures):
    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "summary": self.summary.to_dict()}

    def save(self, path: StrPath, title: str = "model") -> None:
        """Writes one HTML page that needs no other file."""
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
