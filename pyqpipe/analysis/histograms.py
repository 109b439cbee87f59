"""The distributions of a layer's input and weight, beside the ranges that their codes cover."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pyqpipe.analysis.figures import Histogram
from pyqpipe.samples import Batch
from pyqpipe.simulation.opened import Simulation
from pyqpipe.simulation.sites import Site
from qpipe_dialect.context import ir_context
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.program import Program

BINS = 96


def _histogram(
    site: Site, tensor: str, role: str, values: Statistics, kept: tuple[float, float] | None, slack: float = 0.0
) -> Iterator[Histogram]:
    if not values.finite:
        return
    ends = (values.low, values.high, *(kept or ()))
    low, high, total = min(ends), max(ends), int(values.counts.sum())
    if low < high:
        below = values.counts_below(np.linspace(low, high, BINS + 1)[1:-1])
        counts = np.diff([0, *np.rint(below), total]).astype(int)
        inside = np.diff(values.counts_below(np.array(kept) + np.array([-slack, slack])))[0] if kept else total
        yield Histogram(site.node.name, tensor, role, low, high, tuple(counts.tolist()), kept, 1 - inside / total)


def _inputs(
    exact: Program, compressed: Program, sites: Sequence[Site], batches: Sequence[Batch]
) -> dict[str, Statistics]:
    """What each layer quantizes, if it is given the float model's tensors."""
    found: dict[str, Statistics] = defaultdict(Statistics)
    sources = list(dict.fromkeys(name for site in sites if site.quantized for name in site.sources))
    if batches and sources:
        equalized = [site.quantized for site in sites if site.quantized and site.quantized not in sources]
        float_model = Simulation(exact, sources)
        layers = Simulation(compressed, equalized, given=sources) if equalized else None
        for batch in batches:
            tensors = float_model.tensors(batch)
            for name, tensor in (tensors | (layers.tensors(batch, tensors) if layers else {})).items():
                found[name].add(batch.unpadded(tensor))
    return found


@ir_context()
def _weight(exact: Program, compressed: Program, site: Site) -> Iterator[Histogram]:
    before, after = exact.values_by_name().get(str(site.node.weight)), compressed.values_by_name().get(str(site.weight))
    if before is None or after is None:
        return iter(())
    weight, decoded = Statistics(), compressed.array(after)
    weight.add(decoded if site.is_equalized else exact.array(before))
    role = "equalized weight" if site.is_equalized else "weight"
    return _histogram(site, str(site.weight), role, weight, (float(decoded.min()), float(decoded.max())))


def histograms(
    exact: Program, compressed: Program, sites: Sequence[Site], batches: Sequence[Batch]
) -> Iterator[Histogram]:
    inputs = _inputs(exact, compressed, sites, batches)
    for site in sites:
        role = "equalized input" if site.is_equalized else "input"
        if site.quantized and (coding := site.quantization):
            low, high = ((end - coding.zero_point) * coding.scale for end in coding.limits)
            yield from _histogram(site, site.quantized, role, inputs[site.quantized], (low, high), coding.scale / 2)
        elif site.quantized:
            yield from _histogram(site, site.quantized, role, inputs[site.quantized], None)
        if site.weight_noise:
            yield from _weight(exact, compressed, site)
