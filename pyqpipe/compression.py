"""`compress` and `run_passes`: from one model to another."""

from typing import Any

from pyqpipe.calibration import calibration_for
from pyqpipe.files import StrPath
from pyqpipe.loading import Source, load
from pyqpipe.model import Model
from pyqpipe.progress import waiting
from pyqpipe.recipe import Recipe
from pyqpipe.weight_compression import choose_weights, finish, prepare
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes.pipeline import Pipeline, run
from qpipe_passes.plan.activations import plan_activations


def compress(
    model: Source,
    recipe: Recipe | StrPath = "w8a8",
    calibration: Any = None,
    *,
    plan_only: bool = False,
    fake: bool = False,
) -> Model:
    """Applies a preset, a recipe file or a `Recipe`.

    `calibration` is samples, the result of `calibrate`, or a file that it saved. With `plan_only`, the model comes
    back with the plan in its attributes, for the passes of the `rewrite` stage to carry out. With `fake`, weights
    get their compressed values, but are stored as ordinary ones.
    """
    recipe, model = Recipe.of(recipe), load(model)
    with ir_context():
        program = model.program.copy()
    nodes = prepare(program, recipe)
    scales = {recipe.activations_for(node).scales for node in nodes} - {"none"}
    statistics = None
    if "static" in scales:
        if calibration is None:
            raise Error(
                "The recipe quantizes activations, and that needs sample inputs. Give about 100 with --calibration."
            )
        statistics = calibration_for(model, calibration)
        program.notices.extend(statistics.notices)
    elif calibration is not None:
        program.notices.append("the recipe needs no calibration for this model, so the samples were not read")
    with ir_context(), waiting("Compressing"):
        choose_weights(program, recipe)
        if scales:
            plan_activations(program, recipe, statistics.tensors if statistics else {})
        return Model(program if plan_only else finish(run(program, "rewrite"), recipe, fake=fake), model.sources)


def run_passes(model: Source, pipeline: Pipeline) -> Model:
    """Runs a pipeline: text such as "fuse,lower{isa=avx2}", a callable that takes a `Program`, or a list of those."""
    model = load(model)
    return Model(run(model.program, pipeline), model.sources)
