"""Compresses layers in the order of the graph, each on the inputs that the compressed layers before it really give."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from torch_mlir import ir

from qpipe_dialect.attributes import write
from qpipe_dialect.records import BINARY_STEPS, Step, Window
from qpipe_dialect.tensors import shape_of, static_shape
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.encodings.base import WeightOptions, WeightPlan
from qpipe_passes.encodings.parts import Parts
from qpipe_passes.graph import before, is_constant, name_of, producer
from qpipe_passes.numerics.effects import Effect
from qpipe_passes.numerics.gptq import Layout
from qpipe_passes.numerics.hessians import Hessian
from qpipe_passes.numerics.repair import Inputs
from qpipe_passes.numerics.rows import Rows
from qpipe_passes.patterns import Contraction, Link, channel_axis, find_contractions, window_of
from qpipe_passes.plan.nodes import node_of
from qpipe_passes.plan.records import MEANS
from qpipe_passes.program import Measurements, Program
from qpipe_passes.rewrite.insert_pairs import InsertPairs
from qpipe_passes.rewrite.remove_redundant_pairs import RemoveRedundantPairs
from qpipe_passes.weights.compress import substitute
from qpipe_passes.weights.encode import Job, encode_weight
from qpipe_passes.weights.encoding import plan_of
from qpipe_passes.weights.plan import options_for
from qpipe_passes.weights.uses import FloatWeight, Use, float_weights, weight_uses

MOST_SAMPLES = 128  # all of them are held in memory at once
FEW_SAMPLES = 8  # are enough for a Hessian that repairs nothing
LOOKED_UP = 0.05  # what the errors of a tied table cost where it is looked up, as a share of where it multiplies

_IMAGES = 32  # samples, where convolutions are repaired
_WORK, _HELD = 1.3e11, 5e7  # where effects are known: the multiplies of all the samples, and the values in one tensor
_ROWS_FOR_A_STEP, _FEWEST_ROWS, _MOST_ROWS = 4, 2048, 4096  # that are drawn from a layer's input
_DEEPEST_MOVE = 1200  # of drawn rows. Deeper layers get only GPTQ: moving them takes long, and gains little
_FEW_ROWS = 4  # a mean of so many is half chance


@dataclass(frozen=True)
class Layer:
    """The one matmul or convolution that reads a planned weight. A Gather may read it too."""

    contraction: Contraction
    weight: FloatWeight
    is_tied: bool

    @property
    def residual(self) -> Link | None:
        """The sum that the result goes into, if its other operand is known before it."""
        op = self.contraction.op
        link = next((link for link in self.contraction.links if link.step != Step("add")), None)
        if link is None or link.step != Step("add_residual") or op.alpha != 1 or not isinstance(link.extra, ir.Value):
            return None
        maker = producer(link.extra)
        return link if maker is None or (maker.is_before_in_block(op) and not is_constant(link.extra)) else None

    @property
    def is_linear(self) -> bool:
        """Whether no activation follows. Else most of an error's mean can lie where the activation hides it."""
        return all(link.step.kind in BINARY_STEPS for link in self.contraction.links)

    @property
    def window(self) -> Window | None:
        op = self.contraction.op
        return window_of(op, static_shape(op.weight)[2:]) if isinstance(op, onnx_ops.Conv) else None

    @property
    def layout(self) -> Layout:
        axis, rank = self.contraction.output_axis, len(static_shape(self.contraction.weight))
        return Layout((axis, 1 - axis, *range(2, rank)), rank - 1, self.contraction.op.group)

    def by_depth(self, matrix: np.ndarray) -> np.ndarray:
        """From a matmul's weight as it is stored to [depth, column]."""
        return matrix if self.contraction.output_axis else matrix.T


def layers_of(program: Program) -> Iterator[Layer]:
    """In the order of the graph."""
    for each in find_contractions(program):
        weight = producer(each.weight)
        if isinstance(each.op, onnx_ops.ConvTranspose) or each.op.trans_a or is_constant(each.input):
            continue
        if isinstance(weight, FloatWeight) and plan_of(weight):
            uses: list[Use] = weight_uses(each.weight)
            if sum(not use.is_lookup for use in uses) == 1:
                yield Layer(each, weight, len(uses) > 1)


def as_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


@dataclass(frozen=True)
class _Task:
    layer: Layer
    options: WeightOptions
    effect: Effect | None
    corrects_bias: bool


class _Twin:
    """A copy of a program that runs on the samples."""

    def __init__(self, original: Program) -> None:
        self.program = original.copy()
        self.ops = dict(zip(original.ops(), self.program.ops(), strict=True))

    def sources(self, layer: Layer) -> list[ir.Value]:
        """The layer's input, and the tensor that its result is added to."""
        link, found = layer.residual, [self.ops[layer.contraction.op].operands[0]]
        return [*found, self.ops[link.op].operands[int(link.op.operands[1] == link.extra)]] if link else found


class _Repairer:
    def __init__(self, program: Program, measurements: Measurements) -> None:
        self.program, self.measurements = program, measurements
        self.exact, self.own = _Twin(program), _Twin(program)
        for step in InsertPairs(), RemoveRedundantPairs():
            step(self.own.program)

    def compress(self, op: FloatWeight, target: np.ndarray, inputs: tuple[Layout, Hessian] | None) -> ir.Value:
        plan = plan_of(op)
        assert isinstance(plan, WeightPlan)
        [encoded] = self.program.given.mapper(encode_weight, [Job(target, plan, inputs)])
        twin = self.own.ops[op]
        with before(twin):
            parts = Parts("repaired", target.shape, self.own.program.weight)
            twin.result.replace_all_uses_with(plan.encoding.decoding_ops(parts, plan, encoded))
        return substitute(self.program, op, plan, encoded).output

    def tables(self, tasks: Sequence[_Task]) -> None:
        """They come first, since all else follows from them. A tied one goes by the float model's inputs."""
        for layer in (each.layer for each in tasks if each.layer.is_tied):
            [arrays] = self.measurements.stepper(self.exact.program, FEW_SAMPLES).advance(self.exact.sources(layer)[:1])
            if (inputs := Inputs(as_rows(arrays))).are_usable:
                weight = self.program.array(layer.weight.output)
                self.compress(layer.weight, weight, (layer.layout, inputs.hessian(LOOKED_UP)))
        for op in float_weights(self.program):
            if plan_of(op) and op in self.own.ops and any(use.is_lookup for use in weight_uses(op.output)):
                self.compress(op, self.program.array(op.output), None)

    def layers(self, tasks: Sequence[_Task], count: int) -> None:
        float_run, own_run = (self.measurements.stepper(each.program, count) for each in (self.exact, self.own))

        def likeness(task: _Task) -> object:
            layer, is_plain = task.layer, task.effect is None
            return self.own.sources(layer), layer.window, layer.contraction.op.group, is_plain, task.corrects_bias

        groups = [list(group) for _, group in groupby(tasks, likeness)]
        for group in self.measurements.track(groups, "Correcting layers"):
            first = group[0].layer
            own, floats = own_run.advance(self.own.sources(first)), float_run.advance(self.exact.sources(first))
            if [each.shape for each in own[0]] != [each.shape for each in floats[0]] or not all(x.size for x in own[0]):
                continue  # a size that depends on values. Later passes round it
            for task, shift in self._fit(group, own, floats):
                op = task.layer.contraction.op
                spare = len(shape_of(op.result)) - channel_axis(op) - 1
                own_run.shift(self.own.ops[op].result, shift.reshape(-1, *[1] * spare))
                write(op, MEANS, {"input": np.zeros(own[0][0].shape[channel_axis(op)], np.float32), "result": shift})

    def _fit(
        self, tasks: Sequence[_Task], own: list[list[np.ndarray]], floats: list[list[np.ndarray]]
    ) -> Iterator[tuple[_Task, np.ndarray]]:
        """Compresses layers that read the same rows. Gives the shift of each bias that is corrected."""
        first, op = tasks[0], tasks[0].layer.contraction.op
        positions = [each.effect.positions for each in tasks if each.effect and each.effect.positions is not None]
        most = np.clip(_ROWS_FOR_A_STEP * first.layer.contraction.depth, _FEWEST_ROWS, _MOST_ROWS)
        most = most if first.effect or first.layer.window else math.inf
        rows = Rows(own[0], channel_axis(op), first.layer.window, most, np.sum(positions, 0) if positions else None)
        with np.errstate(all="ignore"):
            taken, means = (
                [[measure(arrays, is_result=at > 0) for at, arrays in enumerate(run)] for run in (own, floats)]
                for measure in (
                    rows.of,
                    rows.mean if first.corrects_bias else lambda *_, **__: np.zeros((), np.float32),
                )
            )
            ours, theirs = ([x - mean for x, mean in zip(*run, strict=True)] for run in zip(taken, means, strict=True))
            inputs = Inputs(ours[0], op.group, rows.scales if most < math.inf else None)
            lost = list(map(np.subtract, theirs, ours))
        if not inputs.are_usable or not all(np.isfinite(each).all() for each in lost):
            return  # `gptq` says why not, if it was asked for
        hessian_of = functools.cache(inputs.hessian)
        for task in tasks:
            layout, weight = task.layer.layout, self.program.array(task.layer.weight.output)
            exact = target = layout.arrange(weight, weight.shape)
            is_guided = task.options.rounding != "nearest" and task.options.encoding.takes_gptq(task.options)
            is_cheap = task.options.rounding != "gptq" and task.layer.contraction.depth <= _DEEPEST_MOVE
            if is_guided and (is_cheap or (task.options.repairs and most == math.inf)):
                target = inputs.repaired(exact, *lost)
            hessian = (layout, hessian_of()) if is_guided else None
            rounded = self.compress(task.layer.weight, layout.restore(target, weight.shape), hessian)
            if task.corrects_bias:
                aims = means if task.layer.is_linear else [means[0]] * 2
                pairs = zip(aims, (layout.arrange(self.program.array(rounded), weight.shape), exact), strict=True)
                got, wanted = (
                    (mean[0].reshape(op.group, 1, -1).astype(np.float64) @ matrix).reshape(-1) + sum(mean[1:])
                    for mean, matrix in pairs
                )
                trust = rows.count / (rows.count + _FEW_ROWS)
                yield task, ((wanted - got) * task.layer.contraction.op.alpha * trust).astype(np.float32)


def _task(program: Program, layer: Layer) -> _Task | None:
    choices, effects, plan = program.given.choices_for(Repair.name), program.given.effects, plan_of(layer.weight)
    options, op = options_for(weight_uses(layer.weight.output), choices), layer.contraction.op
    if (
        effect := program.given.corrects
        and effects
        and not layer.is_tied
        and effects.layers.get(str(name_of(op.result)))
    ):
        corrects_bias = choices.activations_for(node_of(op)).correct_bias
        return _Task(layer, options, effect, corrects_bias) if corrects_bias or options.rounding != "nearest" else None
    is_asked = options.repairs and (options.wants_samples or (plan and plan.bits < 8))
    return _Task(layer, options, None, False) if is_asked else None


def _sample_count(program: Program, tasks: Sequence[_Task]) -> int:
    if not (effects := program.given.effects):
        return _IMAGES if any(task.layer.window for task in tasks) else MOST_SAMPLES
    largest = max(max(each.input_size, each.result_size) for each in effects.layers.values()) / effects.samples
    return int(np.clip(min(_WORK / effects.multiplies, _HELD / largest), 2 * FEW_SAMPLES, MOST_SAMPLES - 1))


@dataclass(frozen=True)
class Repair(Pass):
    """It compresses at once. What it cannot take is left to `gptq`."""

    name = "repair"

    def __call__(self, program: Program) -> None:
        program.given.choices_for(self.name)
        if (measurements := program.given.measurements) is None:
            return
        if tasks := [task for layer in layers_of(program) if (task := _task(program, layer))]:
            repairer = _Repairer(program, measurements)
            repairer.tables(tasks)
            repairer.layers([each for each in tasks if not each.layer.is_tied], _sample_count(program, tasks))
