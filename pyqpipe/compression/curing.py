"""Measures each layer's effect on the outputs, and adds the cures that are worth their price to the recipe."""

import math
from dataclasses import replace

from pyqpipe.calibration.effects import measure_effects
from pyqpipe.model import header
from pyqpipe.recipe import Recipe
from pyqpipe.samples.made_up import made_up
from pyqpipe.samples.reservoir import Reservoir
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_dialect.tensors import static_shape
from qpipe_passes.graph import kind
from qpipe_passes.numerics.effects import Effects
from qpipe_passes.pipeline import AnyPass, run
from qpipe_passes.plan.cures import Cures, choose_cures
from qpipe_passes.program import Given, Program
from qpipe_passes.weights.raise_bits import raise_bits
from qpipe_passes.weights.uses import float_weights

FEWEST, MOST = 8, 64  # samples
_MADE_UP = 6
_SMALLEST, _LARGEST = 400_000, 1 << 30  # bytes of float weights, between which made-up inputs are worth their time


def unmeasured(reason: str) -> Cures:
    return Cures(remark=f"the layers' effects on the outputs were not measured, since {reason}")


@ir_context()
def effects_of(program: Program, reservoir: Reservoir) -> Effects | str:
    """Or why they cannot be measured."""
    if len(reservoir) < FEWEST:
        return f"that takes {FEWEST} different samples"
    if any(kind(op).startswith("Random") for op in program.all_ops()):
        return "the model draws random numbers"
    try:
        effects = measure_effects(program, reservoir.samples())
    except Error as error:
        return str(error).rstrip(".")
    return effects if effects.layers else "no layer that could take a cure moves them"


def cure(program: Program, recipe: Recipe, given: Given, reservoir: Reservoir) -> tuple[Given, Cures]:
    """What the passes get then holds the effects, and a recipe with the cures."""
    if isinstance(effects := effects_of(program, reservoir), str):
        return given, unmeasured(effects)
    return choose(program, recipe, replace(given, effects=effects))


def choose(program: Program, recipe: Recipe, given: Given, margin: float = 0) -> tuple[Given, Cures]:
    """From effects that are `given`. The estimates are taken to be `margin` dB too high."""
    found: list[Cures] = []
    passes: list[str | AnyPass] = ["plan-weights", lambda planned: found.append(choose_cures(planned, margin))]
    run(program, passes, replace(given, choices=recipe))
    guessed = ", ".join(given.effects.guessed) if given.effects else ""
    cures = replace(found[0], remark=guessed and f"the effect through {guessed} is a guess")
    return replace(given, choices=recipe.with_cures(cures)), cures


@ir_context()
def without_samples(program: Program, recipe: Recipe) -> Cures | None:
    """Gives 8 bits to the layers that need them most, by made-up inputs. None if the recipe does not ask for that."""
    options = recipe.weights
    if not (options.spare and options.wants_samples and options.rounding == "auto") or options.prune.is_on:
        return None
    size = sum(4 * math.prod(static_shape(op.output)) for op in float_weights(program))
    if size < _SMALLEST:
        return None
    if size > _LARGEST:
        return unmeasured("there are no samples, and the model has over 1 GiB")
    if isinstance(batches := made_up(header.signature_of(program).inputs, _MADE_UP), str):
        return unmeasured(f"there are no samples, and {batches}")
    try:
        effects = measure_effects(program, batches)
    except Error as error:
        return unmeasured(f"there are no samples, and made-up inputs failed: {str(error).rstrip('.')}")
    rounded = run(program, "plan-weights,compress-weights", Given(recipe))
    return replace(raise_bits(program, rounded, recipe, effects), remark="the inputs of those runs were made up")
