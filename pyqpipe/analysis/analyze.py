"""`analyze`: ranks the layers by the error that a recipe gives them."""

import math
import numbers
from collections import defaultdict
from collections.abc import Sequence

from pyqpipe.analysis.findings import Analysis, Layer
from pyqpipe.analysis.histograms import histograms
from pyqpipe.calibration.statistics import is_statistics
from pyqpipe.compression import compress
from pyqpipe.loading import Source, load
from pyqpipe.model import Model, header
from pyqpipe.recipe import Recipe
from pyqpipe.samples import Batch, Samples, read_samples
from pyqpipe.simulation.errors import affordable, first_batches, layer_errors
from pyqpipe.simulation.metrics import Closeness, Comparison
from pyqpipe.simulation.opened import Simulation
from pyqpipe.simulation.sites import Site, find_sites
from pyqpipe.support.files import StrPath
from qpipe_dialect.attributes import read
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes.program import Program

_PLOTTED = 4  # layers


def _whole(
    exact: Program, compressed: Program, sites: Sequence[Site], batches: Sequence[Batch]
) -> tuple[float, dict[str, Closeness]]:
    """The SNR of the worst output, and the accumulated error at each layer."""
    results = [site.result for site in sites]
    ours, theirs = Simulation(compressed, results), Simulation(exact, results)
    outputs, layers = Comparison(), defaultdict[str, Closeness](Closeness)
    for batch in batches:
        outputs.add(ours.answer(batch), theirs.answer(batch))
        actual, expected = (each.tensors(batch) if results else {} for each in (ours, theirs))
        for name in results:
            layers[name].add(batch.unpadded(actual[name]), batch.unpadded(expected[name]))
    return outputs.snr, layers


def describe(model: Model, small: Model, data: Samples | None, samples: int | None = None) -> Analysis:
    """Of a compressed model and its original. With no `data`, it has the sizes and the weights' errors."""
    exact = model.program
    sites, batches, notices = find_sites(exact, small.program), [], []
    if data is not None:
        batches, notices = first_batches(data, samples or affordable(sites)), data.notices
    figures: dict[str, tuple[float, ...]] = defaultdict(tuple)
    snr = None
    if batches:
        errors = layer_errors(exact, small.program, sites, batches, follow=True)
        snr, accumulated = _whole(exact, small.program, sites, batches)
        figures = {name: (errors.own[name].snr, errors.local[name].snr, accumulated[name].snr) for name in accumulated}
    layers = {
        site: Layer(
            site.node.name,
            site.node.op_type,
            position,
            site.precision,
            site.bytes_before,
            site.bytes,
            -10 * math.log10(site.weight_noise) if site.weight_noise else None,
            *figures[site.result],
        )
        for position, site in enumerate(sites)
    }
    sites.sort(key=lambda site: (figures[site.result], -site.weight_noise))
    plots = tuple(histograms(exact, small.program, sites[:_PLOTTED], batches))
    count = sum(batch.count for batch in batches)
    return Analysis(tuple(layers[site] for site in sites), count, snr, plots, small.summary(), tuple(notices))


@ir_context()
def _source(model: Model) -> str:
    return str(read(model.program.module, header.SOURCE))


def analyze(
    model: Source,
    recipe: Recipe | StrPath | None = None,
    calibration: object = None,
    *,
    data: object = None,
    reference: Source | None = None,
    samples: int | None = None,
) -> Analysis:
    """Measures each layer's own error and the accumulated error.

    A float `model` is first compressed by `recipe`, or "w8a8". A compressed one needs its float `reference`.
    It measures on the first `samples` of `data`, or else of `calibration`: by default 4 to 32, by the model's size.
    """
    if samples is not None and not (isinstance(samples, numbers.Integral) and samples > 0):
        raise Error(f"The number of samples must be at least 1, not {samples!r}. Leave it out for the default.")
    if data is None and (calibration is None or is_statistics(calibration)):
        raise Error("Measuring errors needs sample inputs, and statistics hold none. Give some with --data.")
    model = load(model)
    measured = read_samples(calibration if data is None else data, model)
    if data is None:
        measured.keep()
        calibration = measured
    if reference is None:
        if any(site.weight_noise for site in find_sites(model.program, model.program)):
            raise Error("The model is compressed already. Give the float model that it was made from with --reference.")
        return describe(model, compress(model, recipe or "w8a8", calibration, check=False), measured, samples)
    if recipe is not None:
        raise Error("With a reference, the model is taken as it is. Leave out the recipe or the reference.")
    if _source(reference := load(reference)) != _source(model):
        raise Error("The model was not made from this reference. Give the float model that `compress` read.")
    return describe(reference, model, measured, samples)
