"""Builds the models that a search tries, without doing the same work twice."""

from dataclasses import replace as replace_fields

from torch_mlir import ir

from pyqpipe.calibration.statistics import Calibration, gather_statistics
from pyqpipe.compression import compress, curing
from pyqpipe.compression.compressing import prepared
from pyqpipe.compression.needs import Needs
from pyqpipe.model import Model
from pyqpipe.recipe import Recipe
from pyqpipe.samples import Samples
from pyqpipe.samples.reservoir import Reservoir
from qpipe_dialect import ops
from qpipe_dialect.context import ir_context
from qpipe_passes.encodings.base import WeightOptions
from qpipe_passes.graph import before, name_of, replace
from qpipe_passes.numerics.effects import Effects
from qpipe_passes.program import Program
from qpipe_passes.weights.plan import options_for
from qpipe_passes.weights.uses import FloatWeight, float_weights, weight_uses


def _copied(value: ir.Value, source: Program, program: Program) -> ir.Value:
    """A compressed weight of another program, at the insertion point."""
    operands = [_copied(operand, source, program) for operand in value.owner.operands]
    op = value.owner.clone()
    for position, operand in enumerate(operands):
        op.operands[position] = operand
    if isinstance(op, ops.Weight):
        op.key = program.store.add(op.key, source.store[op.key])
    return op.result


def _slow_weights(program: Program, recipe: Recipe) -> dict[FloatWeight, tuple[str | None, WeightOptions]]:
    """Those that take long to compress, and whose result depends on nothing but their own options."""
    found = {}
    for op in float_weights(program):
        uses = weight_uses(op.output)
        if uses and not any(recipe.activations_for(use.node).needs_statistics for use in uses):
            options = options_for(uses, recipe)
            if options.encoding.is_slow(options):
                found[op] = name_of(op.output), options
    return found


class Builder:
    """Compresses one model by many recipes, from the same samples."""

    def __init__(self, model: Model, samples: Samples) -> None:
        self._model, self._samples = model, samples
        self._statistics: Calibration | None = None
        self._weights: dict[tuple[str | None, WeightOptions], Program] = {}
        self._last: tuple[Recipe, Model] | None = None

    @ir_context()
    def _start(self, recipe: Recipe) -> tuple[Program, Samples | Calibration]:
        """The float model with the weights that are known, and the calibration that the rest needs."""
        program = prepared(self._model.program, recipe)
        needs = Needs.of(recipe, program)
        for op, key in _slow_weights(program, recipe).items():
            if source := self._weights.get(key):
                with before(op):
                    replace(op.output, _copied(source.values_by_name()[str(key[0])], source, program))
        program.sweep()
        if needs.samples or not (needs.statistics or needs.cures):
            return program, self._samples
        if self._statistics is None:  # trials do without sequential correction, which takes long and only helps
            few = Reservoir(self._model.signature.inputs, curing.MOST)
            statistics = gather_statistics(self._model, self._samples, reservoir=few)
            effects = curing.effects_of(program, few) if needs.cures else None
            self._statistics = replace_fields(statistics, effects=effects if isinstance(effects, Effects) else None)
        return program, self._statistics

    def build(self, recipe: Recipe) -> Model:
        if not self._last or self._last[0] != recipe:
            program, calibration = self._start(recipe)
            small = compress(Model(program), recipe, calibration, check=False)
            with ir_context():
                for op, key in _slow_weights(small.program, recipe).items():
                    if key[0] and isinstance(op, ops.CONSTEXPR):
                        self._weights.setdefault(key, small.program)
            self._last = recipe, small
        return self._last[1]
