"""Tries a cured model on a few samples, since estimates can be wrong, and builds it otherwise if it falls short."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pyqpipe.compression import curing, health
from pyqpipe.recipe import Recipe
from pyqpipe.samples import Samples
from qpipe_dialect.errors import Error
from qpipe_passes.plan.cures import Cures
from qpipe_passes.program import Given, Program

_SHORT = 1.5  # dB under the recipe's least, from which on it is worth the time
_CLEAR = 1.0  # dB that a second try must gain


class Tried(NamedTuple):
    program: Program
    cures: Cures
    is_healthy: bool

    @property
    def snr(self) -> float:
        return self.cures.measured or 0.0


def _remarked(cures: Cures, remark: str) -> Cures:
    return replace(cures, remark="; ".join(filter(None, (cures.remark, remark))))


def tried(
    exact: Program, recipe: Recipe, given: Given, cures: Cures, build: Callable[[Given], Program], samples: Samples
) -> Tried:
    """A recipe that names the cures takes the same steps, so it gives the same model."""
    first, least = build(given), recipe.activations.least_snr - _SHORT

    def looked_at(program: Program, cures: Cures) -> Tried:
        look = trial.look_at(program)
        return Tried(program, replace(cures, measured=look.snr), not look.symptom)

    def with_or_without_correction(program: Program, given: Given, cures: Cures) -> Tried:
        if (corrected := looked_at(program, cures)).snr >= least:
            return corrected
        left_out = _remarked(cures, "sequential correction was left out, since it did harm")
        plain = looked_at(build(replace(given, corrects=False)), left_out)
        return plain if plain.snr > corrected.snr + _CLEAR else corrected

    try:
        if health.is_too_large(exact):
            return Tried(first, cures, False)
        trial = health.Trial(exact, samples)
        best = with_or_without_correction(first, given, cures)
    except Error:  # `health.check` says why
        return Tried(first, cures, False)
    if best.snr < least and cures.after is not None and cures.after > best.snr:
        given, more = curing.choose(exact, recipe, given, margin=cures.after - best.snr)
        if {*more.chosen} - {*cures.chosen}:
            second = with_or_without_correction(build(given), given, more)
            best = second if second.snr > best.snr + _CLEAR else best
    if best.snr < least and recipe.activations.scales == "auto":
        short = f"that is under least_snr = {recipe.activations.least_snr:g}. For more, raise slowdown, or use w8a16"
        best = best._replace(cures=_remarked(best.cures, short))
    return best
