"""Compresses the weights of matmuls in the order of the graph. Each repairs what it can of the errors before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from torch_mlir import ir

from qpipe_dialect.records import Step
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.encodings.base import WeightPlan
from qpipe_passes.graph import is_constant, producer
from qpipe_passes.numerics.gptq import Layout
from qpipe_passes.numerics.hessians import Hessian
from qpipe_passes.numerics.repair import Inputs
from qpipe_passes.patterns import Contraction, find_contractions
from qpipe_passes.program import Measurements, Program
from qpipe_passes.weights.compress import compress_planned, substitute
from qpipe_passes.weights.encode import Job, encode_weight
from qpipe_passes.weights.encoding import plan_of
from qpipe_passes.weights.plan import options_for
from qpipe_passes.weights.uses import FloatWeight, Use, float_weights, weight_uses

MOST_SAMPLES = 128  # all of them are held in memory at once
FEW_SAMPLES = 8  # are enough for a Hessian that repairs nothing
LOOKED_UP = 0.05  # what the errors of a tied table cost where it is looked up, as a share of where it multiplies


@dataclass(frozen=True)
class Layer:
    """The one matmul that reads a planned weight. A Gather may read it too."""

    contraction: Contraction
    weight: FloatWeight
    is_tied: bool

    @property
    def residual(self) -> list[ir.Value]:
        """The tensor that the result is added to, if that is known before it."""
        op = self.contraction.op
        link = next((link for link in self.contraction.links if link.step != Step("add")), None)
        if link is None or link.step != Step("add_residual") or op.alpha != 1 or not isinstance(link.extra, ir.Value):
            return []
        maker = producer(link.extra)
        return [link.extra] if maker is None or maker.is_before_in_block(op) else []

    def by_depth(self, matrix: np.ndarray) -> np.ndarray:
        """From the weight as it is stored to [depth, column], and back."""
        return matrix if self.contraction.output_axis else matrix.T


def layers_of(program: Program) -> Iterator[Layer]:
    """In the order of the graph."""
    for each in find_contractions(program):
        weight = producer(each.weight)
        if isinstance(each.op, onnx_ops.Convolution) or each.op.trans_a or is_constant(each.input):
            continue
        if isinstance(weight, FloatWeight) and plan_of(weight):
            uses: list[Use] = weight_uses(each.weight)
            if sum(not use.is_lookup for use in uses) == 1:
                yield Layer(each, weight, len(uses) > 1)


def as_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


def _round(program: Program, layer: Layer, target: np.ndarray, hessian: Hessian) -> None:
    axis, plan = layer.contraction.output_axis, plan_of(layer.weight)
    assert isinstance(plan, WeightPlan)
    substitute(program, layer.weight, plan, encode_weight(Job(target, plan, (Layout((axis, 1 - axis)), hessian))))


def _values(program: Program) -> list[ir.Value]:
    return [*program.body.arguments, *(result for op in program.ops() for result in op.results)]


def _repair(program: Program, measurements: Measurements, layers: Sequence[Layer]) -> None:
    exact = program.copy()
    twins = dict(zip(_values(program), _values(exact), strict=True))
    # Embedding tables come first, since all else follows from them. A tied one goes by the float model's inputs.
    for layer in (each for each in layers if each.is_tied):
        [arrays] = measurements.stepper(exact, FEW_SAMPLES).advance([twins[layer.contraction.input]])
        if (inputs := Inputs(as_rows(arrays))).are_usable:
            _round(program, layer, program.array(layer.weight.output), inputs.hessian(LOOKED_UP))
    tables = [op for op in float_weights(program) if any(use.is_lookup for use in weight_uses(op.output))]
    compress_planned(program, tables)

    float_run, own_run = (measurements.stepper(each, MOST_SAMPLES) for each in (exact, program))
    tracked = measurements.track([each for each in layers if not each.is_tied], "Repairing layers")
    for wanted, group in groupby(tracked, lambda layer: [layer.contraction.input, *layer.residual]):
        own = [as_rows(arrays) for arrays in own_run.advance(wanted)]
        floats = map(as_rows, float_run.advance([twins[value] for value in wanted]))
        inputs, lost = Inputs(own[0]), list(map(np.subtract, floats, own))
        for layer in group if inputs.are_usable else ():  # or else `gptq` says why not
            target = inputs.repaired(layer.by_depth(program.array(layer.weight.output)), *lost)
            _round(program, layer, layer.by_depth(target), inputs.hessian())


@dataclass(frozen=True)
class Repair(Pass):
    """It compresses at once. What it cannot take is left to `gptq`."""

    name = "repair"

    def __call__(self, program: Program) -> None:
        choices, layers = program.given.choices_for(self.name), []
        if (measurements := program.given.measurements) is None:
            return
        for layer in layers_of(program):
            options, plan = options_for(weight_uses(layer.weight.output), choices), plan_of(layer.weight)
            if options.repairs and (options.wants_samples or (plan and plan.bits < 8)):
                layers.append(layer)
        if layers:
            _repair(program, measurements, layers)
