"""`compress` and `run_passes`: from one model to another."""

from concurrent.futures import Executor
from functools import partial
from typing import Any

from pyqpipe.calibration.executors import check_executor, in_order
from pyqpipe.calibration.statistics import calibration_for, has_samples
from pyqpipe.compression import health
from pyqpipe.compression.weight_compression import (
    checked_calibration,
    choose_weights,
    finish,
    guide_weights,
    prepare,
    reads_samples,
)
from pyqpipe.loading import Source, load
from pyqpipe.model import Model
from pyqpipe.recipe import Recipe
from pyqpipe.support.files import StrPath
from pyqpipe.support.progress import waiting
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes.pipeline import Pipeline, run
from qpipe_passes.plan.activations import plan_activations
from qpipe_passes.plan.layers import plan_layers
from qpipe_passes.weights.compress import Mapper, compress_planned
from qpipe_passes.weights.uses import float_weights


def compress(
    model: Source,
    recipe: Recipe | StrPath = "w8a8",
    calibration: Any = None,
    *,
    plan_only: bool = False,
    fake: bool = False,
    check: bool = True,
    executor: Executor | None = None,
) -> Model:
    """Applies a preset, a recipe file or a `Recipe`.

    `calibration` is samples, the result of `calibrate`, or a file that it saved. With `plan_only`, the model comes
    back with the plan in its attributes, for the passes of the `rewrite` stage to carry out. With `fake`, weights
    get their compressed values, but are stored as ordinary ones. With `check`, the result is tried on the first few
    samples, and gets a notice and a warning if it is ruined. An `executor` takes the shards of calibration and the
    work on each weight, and gives the same bytes.
    """
    check_executor(executor)
    mapper: Mapper = partial(in_order, executor) if executor else map
    recipe, model = Recipe.of(recipe), load(model)
    with ir_context():
        program = model.program.copy()
    nodes = prepare(program, recipe)
    check = check and not plan_only and has_samples(calibration)
    calibration, trial = health.set_aside(calibration)
    calibration = checked_calibration(recipe, nodes, calibration)
    wishes, statistics = {recipe.activations_for(node) for node in nodes}, None
    if any(wish.needs_statistics for wish in wishes):
        if calibration is None:
            raise Error(
                "The recipe quantizes activations, and that needs sample inputs. Give about 100 with --calibration."
            )
        histograms = any(wish.observer != "minmax" for wish in wishes)
        statistics = calibration_for(model, calibration, executor, histograms=histograms)
        program.notices.extend(statistics.notices)
    elif calibration is not None and not check and not reads_samples(recipe, nodes):
        program.notices.append("the recipe needs no calibration for this model, so the samples were not read")
    with ir_context(), waiting("Compressing"):
        choose_weights(program, recipe)
        ranges = plan_layers(program, recipe, statistics.tensors) if statistics else {}
        guide_weights(program, recipe, calibration, mapper)
        if any(wish.scales != "none" for wish in wishes):
            plan_activations(program, recipe, ranges)
        if not plan_only:
            if executor:  # ahead of the pass that would do it here
                compress_planned(program, float_weights(program), mapper=mapper)
                program.sweep()
            program = finish(run(program, "rewrite"), recipe, calibration, fake=fake)
    if check:
        program.notices += health.check(model.program, program, recipe, trial)
    return Model(program, model.sources)


def run_passes(model: Source, pipeline: Pipeline) -> Model:
    """Runs a pipeline: text such as "fuse,lower{isa=avx2}", a callable that takes a `Program`, or a list of those."""
    model = load(model)
    return Model(run(model.program, pipeline), model.sources)
