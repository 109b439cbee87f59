"""Draws each contestant's speed on each model, relative to ONNX Runtime's best int8."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt

_COLOURS = ("#1b7f5c", "#5b7fb5", "#9aa3ad", "#d0d4d9")

# For each number of threads, model and contestant: the milliseconds.
Results = Mapping[int, Mapping[str, Mapping[str, float]]]


def draw(path: Path, results: Results, baseline: str, processor: str) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "pyqpipe", "font.family": "sans-serif", "font.size": 9}
    count = len(next(iter(results.values())))
    figure, [panels] = plt.subplots(
        1, len(results), figsize=(9, 1.1 + count), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (threads, models) in zip(panels, results.items(), strict=True):
        bars = {}
        for row, contestants in enumerate(models.values()):
            for place, ((name, ms), colour) in enumerate(zip(contestants.items(), _COLOURS, strict=False)):
                bars[name] = panel.barh(
                    row + 0.21 * (place - (len(contestants) - 1) / 2), contestants[baseline] / ms, 0.19, color=colour
                )
                panel.bar_label(bars[name], [f"{ms:.1f} ms"], padding=3, fontsize=8)
        panel.set_yticks(range(count), list(models))
        panel.set(title=f"{threads} thread{'s' * (threads > 1)}", xlabel=f"times as fast as {baseline}", xmargin=0.35)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    figure.suptitle(f"Batch 1 on {processor}", fontsize=9)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
