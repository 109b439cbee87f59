"""Measures the error of each layer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pyqpipe.samples import Batch
from pyqpipe.simulation.metrics import EXACT, Closeness, Comparison
from pyqpipe.simulation.opened import Simulation
from pyqpipe.simulation.sites import Site
from pyqpipe.support.progress import count_up
from qpipe_passes.program import Program

_WORK = 2e12  # multiplies, which take a minute or so


@dataclass
class Errors:
    """By the name of each layer's result."""

    local: dict[str, Closeness] = field(default_factory=lambda: defaultdict(Closeness))
    own: dict[str, Comparison] = field(default_factory=lambda: defaultdict(Comparison))


def affordable(sites: Sequence[Site], least: int = 4, most: int = 32) -> int:
    """How many samples to follow each layer's error on. It goes by no clock, so that results repeat."""
    return int(min(most, max(least, _WORK / max(len(sites) * sum(site.multiplies for site in sites), 1))))


def layer_errors(
    exact: Program, compressed: Program, sites: Sequence[Site], batches: Sequence[Batch], *, follow: bool
) -> Errors:
    """Gives each compressed layer the float model's input, and compares its result with the float model's.

    With `follow`, each difference is then added to the float model by itself, and followed to the outputs.
    """
    errors, results = Errors(), [site.result for site in sites]
    if not sites:
        return errors
    sources = list(dict.fromkeys(name for site in sites for name in site.sources))
    float_model = Simulation(exact, [*sources, *results], disturbed=results if follow else ())
    layers = Simulation(compressed, results, given=sources)
    with count_up("Measuring each layer", len(batches) * len(sites)) as advance:
        for batch in batches:
            tensors = float_model.tensors(batch)
            computed, expected = layers.tensors(batch, tensors), float_model.answer(batch) if follow else {}
            for name in results:
                errors.local[name].add(batch.unpadded(computed[name]), batch.unpadded(tensors[name]))
                if follow:
                    matters = errors.local[name].snr < EXACT
                    actual = float_model.answer(batch, {name: computed[name] - tensors[name]}) if matters else expected
                    errors.own[name].add(actual, expected)
                advance()
    return errors


def first_batches(batches: Iterable[Batch], count: int) -> list[Batch]:
    """As many as hold `count` samples."""
    taken = []
    for batch in batches:
        taken.append(batch)
        if (count := count - batch.count) <= 0:
            break
    return taken
