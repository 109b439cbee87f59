"""`compress` and `run_passes`: from one model to another."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

from pyqpipe.calibration.executors import check_executor
from pyqpipe.calibration.measurements import Probed
from pyqpipe.calibration.statistics import is_statistics, open_calibration
from pyqpipe.compression import curing, health
from pyqpipe.compression.needs import Needs
from pyqpipe.compression.second_tries import tried
from pyqpipe.loading import Source, load
from pyqpipe.model import Model, header
from pyqpipe.recipe import Recipe
from pyqpipe.samples import Samples
from pyqpipe.support.files import StrPath
from pyqpipe.support.progress import waiting
from pyqpipe.support.sizes import parse_size
from qpipe_dialect.attributes import read
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes.pipeline import STAGES, AnyPass, Pipeline, run
from qpipe_passes.program import Program
from qpipe_passes.weights.budget import SpendBudget
from qpipe_passes.weights.plan import changes_weights


@ir_context()
def prepared(program: Program, recipe: Recipe) -> Program:
    """A copy with the weights that the recipe will see."""
    if not changes_weights(program, recipe):
        return program.copy()
    return run(program, "tie-weights" if recipe.weights.encoding.keeps_float16 else "widen-float16,tie-weights")


def _pipeline(recipe: Recipe, size: int, *, plan_only: bool, fake: bool) -> list[str | AnyPass]:
    plan: list[str | AnyPass] = [
        SpendBudget(size) if isinstance(each, SpendBudget) else each for each in STAGES["plan"]
    ]
    if plan_only:
        return plan
    return [*plan, "rewrite", *["plan-float16,compute-float16"] * recipe.uses_float16, *["decompress-weights"] * fake]


def compress(
    model: Source,
    recipe: Recipe | StrPath = "w8a8",
    calibration: object = None,
    *,
    plan_only: bool = False,
    fake: bool = False,
    check: bool = True,
    executor: Executor | None = None,
    max_size: int | str | None = None,
) -> Model:
    """Applies a preset, a recipe file or a `Recipe`.

    `calibration` is samples, the result of `calibrate`, or a file that it saved. With `plan_only`, the model comes
    back with the plan in its attributes, for the passes of the `rewrite` stage to carry out. With `fake`, weights
    get their compressed values, but are stored as ordinary ones. With `check`, the result is tried on the first few
    samples, and gets a notice and a warning if it is ruined. An `executor` takes the shards of calibration and the
    work on each weight, and gives the same bytes. `max_size`, in bytes or as "92MB", is what the compiled file may
    have: each weight of a recipe such as "w4a8" then gets the bits that keep the model closest to float.
    """
    check_executor(executor)
    recipe, model = Recipe.of(recipe), load(model)
    with ir_context():
        size = 0 if max_size is None else parse_size(max_size, read(model.program.module, header.SOURCE_BYTES, 0))
    if size and fake:
        raise Error("With fake, weights are stored as floats, and fit in no max_size. Leave one out.")
    program = prepared(model.program, recipe)
    needs, check = Needs.of(recipe, program), check and not plan_only and not is_statistics(calibration)
    if calibration is not None and not (needs.statistics or needs.samples or needs.cures or check or size):
        program.notices.append("the recipe needs no calibration for this model, so the samples were not read")
        calibration = None
    has_statistics = is_statistics(calibration)  # if they are not needed, they may be another model's
    opened = None if has_statistics and not (needs.statistics or needs.cures) else open_calibration(model, calibration)
    needs.check(opened, has_statistics=has_statistics)
    if check and isinstance(opened, Samples):
        opened.keep(health.MOST)
    given, cures = needs.gather(model, program, opened, executor)
    if not (size or isinstance(opened, Samples)) and (spared := curing.without_samples(program, recipe)):
        given, cures = replace(given, choices=recipe.with_cures(spared)), spared
    build = partial(run, program, _pipeline(recipe, size, plan_only=plan_only, fake=fake))
    with waiting("Compressing"):
        if cures and given.effects and isinstance(given.measurements, Probed) and not plan_only:
            result, cures, is_healthy = tried(program, recipe, given, cures, build, given.measurements.samples)
        else:
            result, is_healthy = build(given), False
    if opened:
        result.notices += [notice for notice in opened.notices if notice not in result.notices]
    if check and isinstance(opened, Samples) and not is_healthy:
        result.notices += health.check(model.program, result, recipe.with_cures(cures), opened)
    return Model(result, model.sources, cures=cures)


def run_passes(
    model: Source, pipeline: Pipeline, *, recipe: Recipe | StrPath | None = None, calibration: object = None
) -> Model:
    """Runs a pipeline: text such as "fuse,lower{isa=avx2}", a callable that takes a `Program`, or a list of those.

    The passes that plan need a `recipe`, and a `calibration` as `compress` does.
    """
    model = load(model)
    if recipe is None:
        if calibration is not None:
            raise Error("--calibration is of no use without a recipe. Add --recipe w8a8.")
        return Model(run(model.program, pipeline), model.sources)
    needs = Needs.of(Recipe.of(recipe), model.program)
    if isinstance(opened := open_calibration(model, calibration), Samples):
        opened.keep()  # any number of passes may read them
    given, cures = needs.gather(model, model.program, opened)
    program = run(model.program, pipeline, given)
    program.notices += [notice for notice in (opened.notices if opened else ()) if notice not in program.notices]
    return Model(program, model.sources, cures=cures)
