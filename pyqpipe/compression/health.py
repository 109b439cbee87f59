"""A quick look, after compressing, for a recipe that has ruined the model."""

import math
import warnings
from itertools import starmap
from typing import NamedTuple

from pyqpipe.model import header
from pyqpipe.model.summary import multiplies
from pyqpipe.recipe import Recipe
from pyqpipe.samples import Batch, Samples
from pyqpipe.simulation.errors import affordable, first_batches, layer_errors
from pyqpipe.simulation.metrics import MIN_AGREEMENT, MIN_SNR, Closeness, Comparison
from pyqpipe.simulation.opened import Arrays, Simulation
from pyqpipe.simulation.sites import Site, find_sites
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes.program import Program

_FEWEST, MOST = 8, 32  # samples
_WORK = 1.5e11  # multiplies, which take a few seconds
_ANSWER_BYTES = 1 << 26
_SIGMAS, _CLEARLY_RUINED = 2.3, 0.6
_LARGEST = 1 << 30  # bytes of weights; the simulation holds them all in float32
_NAMED = 3


class Look(NamedTuple):
    snr: float  # of the worst output
    symptom: str | None  # of a ruined model


class Trial:
    """The float model's answers on the first few samples: as many as take a few seconds, and fit in memory."""

    @ir_context()
    def __init__(self, exact: Program, samples: Samples) -> None:
        count = _WORK / max(sum(map(multiplies, exact.all_ops())), 1)
        self.batches = first_batches(samples, int(min(MOST, max(_FEWEST, count))))
        self._features = {spec.name for spec in header.signature_of(exact).outputs if spec.features}
        model, self._answers, size = Simulation(exact), list[Arrays](), 0
        for batch in self.batches:
            self._answers.append(model.answer(batch))
            if (size := size + sum(array.nbytes for array in self._answers[-1].values())) > _ANSWER_BYTES:
                break

    def _symptom(self, name: str, each: Closeness) -> str | None:
        if each.snr < MIN_SNR:
            return f"the output {name} has a signal-to-noise ratio of {each.snr:.1f} dB against float"
        # Logits with a large common offset keep their ratio when all else is lost. Few samples must not raise an alarm.
        least = MIN_AGREEMENT.get(self._answers[0][name].ndim, 0) / 100 * (name not in self._features)
        chance = _SIGMAS * math.sqrt(each.tops * least * (1 - least))
        if each.same_top < min(least * each.tops - chance, _CLEARLY_RUINED * each.tops):
            return f"the output {name} has float's top-1 answer on only {each.same_top} of {each.tops}"
        return None

    def look_at(self, compressed: Program) -> Look:
        model, outputs = Simulation(compressed), Comparison()
        for batch, expected in zip(self.batches, self._answers, strict=False):
            outputs.add(model.answer(batch), expected)
        return Look(outputs.snr, next(filter(None, starmap(self._symptom, outputs.outputs.items())), None))


def is_too_large(program: Program) -> bool:
    return sum(array.nbytes for array in program.store.values()) > _LARGEST


def _advice(site: Site, recipe: Recipe) -> str:
    weights = recipe.weights_for(site.node)
    if weights.prune.is_on:
        return "prune less"
    if weights.bits < 8 and weights.rounding == "nearest":
        return 'set rounding = "gptq", or give those layers 8 bits'
    if weights.bits < 8:
        return "give those layers 8 bits"
    if site.scales == "static":
        return 'give those layers activations = "dynamic" or "none"'
    return "leave those layers in float"


def _diagnosis(exact: Program, compressed: Program, recipe: Recipe, batches: list[Batch]) -> str:
    sites = find_sites(exact, compressed)
    own = layer_errors(exact, compressed, sites, first_batches(batches, affordable(sites, 4, 16) // 2), follow=True).own
    worst = sorted(sites, key=lambda site: own[site.result].snr)[:_NAMED]
    worst = [site for site in worst if own[site.result].snr < own[worst[0].result].snr + 20]
    search = "let `compress --target-snr 25` choose each layer's precision"
    if not worst:
        return "Compress less of it"
    named = ", ".join(f"{site.node.name} ({own[site.result].snr:.1f} dB)" for site in worst)
    return (
        f"The worst layers, each by itself: {named}. Next, {_advice(worst[0], recipe)} in an [[override]], or {search}"
    )


def check(exact: Program, compressed: Program, recipe: Recipe, samples: Samples) -> list[str]:
    """Notices. A healthy model gets none."""
    if is_too_large(exact):
        return ["a model of over 1 GiB is not tried on the samples. Validate it"]
    try:
        if not (symptom := (trial := Trial(exact, samples)).look_at(compressed).symptom):
            return []
        notice = f"this recipe has ruined the model: {symptom}. {_diagnosis(exact, compressed, recipe, trial.batches)}"
    except Error as error:
        return [f"the result was not tried on the samples: {error}"]
    warnings.warn(notice, stacklevel=3)
    return [notice]
