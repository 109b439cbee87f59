"""What a recipe needs for a model, and gathering that for the passes."""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

from pyqpipe.calibration.executors import in_order
from pyqpipe.calibration.float_check import guard
from pyqpipe.calibration.measurements import Probed
from pyqpipe.calibration.statistics import Calibration, gather_statistics
from pyqpipe.compression import curing
from pyqpipe.model import Model
from pyqpipe.recipe import Recipe
from pyqpipe.samples import Samples
from pyqpipe.samples.reservoir import Reservoir
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes.encodings.base import WeightOptions
from qpipe_passes.graph import node_name
from qpipe_passes.plan.cures import Cures
from qpipe_passes.plan.nodes import computing_ops, plannable_nodes
from qpipe_passes.plan.options import Node
from qpipe_passes.program import Given, Program
from qpipe_passes.weights.gptq import refuse_without_samples


@dataclass(frozen=True)
class Needs:
    recipe: Recipe
    guided: tuple[WeightOptions, ...]  # the options that would have GPTQ round a weight
    statistics: bool
    histograms: bool
    cures: bool  # whether samples would be used to measure the layers' effects

    @staticmethod
    @ir_context()
    def of(recipe: Recipe, program: Program) -> "Needs":
        """Refuses a recipe that does not fit the model."""
        nodes = plannable_nodes(program)
        recipe.check(nodes, [Node(node_name(op), op.op_type) for op in computing_ops(program)])
        weights = (recipe.weights_for(node) for node in nodes if node.weight)
        activations = {recipe.activations_for(node) for node in nodes}
        return Needs(
            recipe,
            tuple(wish for wish in weights if wish.wants_samples),
            any(wish.needs_statistics for wish in activations),
            any(wish.observer != "minmax" for wish in activations),
            # Even with no layer in integers: a saved recipe must repeat the correction of the run that chose so.
            bool(nodes) and any(wish.takes_cures for wish in (recipe.activations, *activations)),
        )

    @property
    def samples(self) -> bool:
        """Whether samples give more than their statistics would."""
        return bool(self.guided) or self.recipe.uses_float16

    def check(self, calibration: Samples | Calibration | None, *, has_statistics: bool) -> None:
        """Refuses now what a pass would refuse after the long work."""
        if not isinstance(calibration, Samples):
            refuse_without_samples(self.guided, has_statistics=has_statistics)
        if self.statistics and calibration is None:
            raise Error(
                "The recipe quantizes activations, and that needs sample inputs. Give about 100 with --calibration."
            )

    def gather(
        self,
        model: Model,
        program: Program,
        calibration: Samples | Calibration | None,
        executor: Executor | None = None,
    ) -> tuple[Given, Cures | None]:
        """`program` is the one that the passes will get."""
        given = partial(Given, self.recipe, mapper=partial(in_order, executor) if executor else map)
        if isinstance(calibration, Calibration) and calibration.effects and self.cures:
            return curing.choose(program, self.recipe, given(calibration.tensors, effects=calibration.effects))
        if not isinstance(calibration, Samples):
            cures = curing.unmeasured("saved statistics hold no samples") if self.cures and calibration else None
            return given(calibration.tensors if calibration else None), cures
        if bool(self.guided) + (self.statistics or self.cures) + self.recipe.uses_float16 > 1:
            calibration.keep()
        if not (self.statistics or self.cures):
            guard(model, calibration)
            return given(None, Probed(calibration)), None
        few = Reservoir(model.signature.inputs, curing.MOST) if self.cures else None
        statistics = gather_statistics(model, calibration, executor, histograms=self.histograms, reservoir=few)
        if few is None:
            return given(statistics.tensors, Probed(calibration)), None
        measurements = Probed(calibration if self.samples else few.samples())
        return curing.cure(program, self.recipe, given(statistics.tensors, measurements), few)
