"""The layers that will run in integers, with the statistics of each channel of their inputs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.records import RESIDUAL_STEPS
from qpipe_passes import onnx_ops
from qpipe_passes.channel_weights import by_channels, input_axis
from qpipe_passes.encodings.base import WeightPlan
from qpipe_passes.graph import defining_op, name_of, only_user, producer, users
from qpipe_passes.numerics.channels import Channels
from qpipe_passes.numerics.cures import Tensor
from qpipe_passes.numerics.effects import Effect
from qpipe_passes.numerics.equalization import Layer, Scaling, Weights
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.op_table import moved_operands
from qpipe_passes.patterns import Contraction
from qpipe_passes.plan.demand import Candidates
from qpipe_passes.plan.nodes import node_of
from qpipe_passes.plan.options import ActivationOptions
from qpipe_passes.plan.ranges import is_fake_quantized, statistics_of, why_no_range
from qpipe_passes.plan.records import SHARED_RANGE
from qpipe_passes.plan.sharing import codes_for, observe
from qpipe_passes.program import Program
from qpipe_passes.weights.encoding import plan_of


@dataclass(frozen=True)
class Readers:
    """The contractions that read one input with the same options. They share its codes, so they are tuned together."""

    contractions: list[Contraction]
    options: ActivationOptions
    statistics: Statistics  # of the input
    channels: Channels

    @property
    def input(self) -> ir.Value:
        return self.contractions[0].input

    @property
    def ops(self) -> list[onnx_ops.Contraction]:
        return [each.op for each in self.contractions]


def _integer_plan(contraction: Contraction) -> WeightPlan | None:
    plan = plan_of(defining_op(contraction.weight))
    return plan if plan and plan.is_integer(contraction.output_axis) else None


def stored_weight(op: onnx_ops.Contraction) -> ir.Value:
    """The op's second operand, or the matrix that it is the transpose of."""
    turn = producer(op.weight)
    return turn.input if isinstance(turn, onnx_ops.Transpose) and turn.order == (1, 0) else op.weight


def owns_weight(op: onnx_ops.Contraction) -> bool:
    """Whether the op has a weight to itself, whose encoding any values suit."""
    weight = producer(stored := stored_weight(op))
    plan = plan_of(weight) if isinstance(weight, ops.Weight) else None
    is_alone = len(list(op.weight.uses)) == len(list(stored.uses)) == 1
    return plan is not None and plan.encoding.takes_smoothing and is_alone


class Layers:
    def __init__(self, program: Program, pass_name: str) -> None:
        self.program, self.choices = program, program.given.choices_for(pass_name)
        self.statistics = statistics_of(program, pass_name)
        self.contractions: list[Contraction] = []  # with an integer weight, and an input whose channels were measured
        if self.statistics:
            candidates = Candidates(program)
            chains = (*candidates.multiplying.values(), *candidates.connecting.values())
            self._kernel_ends = {chain.last: chain for chain in chains}
            found = (each for each in chains if isinstance(each, Contraction))
            self.contractions = [each for each in found if _integer_plan(each) and self._channels(each)]

    def _channels(self, contraction: Contraction) -> Channels | None:
        if is_fake_quantized(contraction.input) or why_no_range(self.statistics, contraction.input):
            return None
        channels = self.statistics[str(name_of(contraction.input))].channels
        return channels if channels and channels.count and channels.axis == input_axis(contraction.op) else None

    def by_weight(self) -> list[list[Contraction]]:
        uses = defaultdict(list)
        for each in self.contractions:
            uses[each.weight].append(each)
        return list(uses.values())

    def readers(self) -> Iterator[Readers]:
        """Of static scales, and of run-time ones where effects are known. A recurrent layer's steps are left out."""
        groups = defaultdict(list)
        for each in (each for steps in self.by_weight() for each in steps if read(each.op, SHARED_RANGE) is None):
            groups[each.input, self.choices.activations_for(node_of(each.op))].append(each)
        for (value, options), group in groups.items():
            is_measured = options.is_in_rows and self.program.given.effects is not None
            if (options.needs_statistics or is_measured) and (channels := self._channels(group[0])):
                yield Readers(group, options, self.statistics[str(name_of(value))], channels)

    def can_scale(self, readers: Readers) -> bool:
        return readers.options.equalize and readers.options.bits == 8 and all(map(owns_weight, readers.ops))

    def scaled_value(self, readers: Readers) -> ir.Value:
        """Where factors are applied: above the max pools that lead from a layer only to these."""
        value = readers.input
        while isinstance(pool := producer(value), onnx_ops.MaxPool) and len(pool.results) == 1:
            if only_user(pool.input) is None or not set(users(readers.input)) <= set(readers.ops):
                break
            value = pool.input
        return value if producer(value) in self._kernel_ends else readers.input

    def floats_for_each_code(self, readers: Readers) -> int:
        """That run-time scales would pass over, and static codes would not: none if those take a pass of their own."""
        maker = producer(readers.input)
        if isinstance(maker, onnx_ops.MaxPool):
            return 1 + math.prod(maker.strides)
        return (
            maker in self._kernel_ends or bool(moved_operands(maker)) or isinstance(maker, onnx_ops.LayerNormalization)
        )

    def can_smooth(self, readers: Readers) -> bool:
        """Whether factors would need no pass over the tensor of their own, and would not keep it from being codes."""
        if not self.can_scale(readers):
            return False
        if readers.options.channel_scales or not readers.options.needs_statistics:
            return True
        maker = producer(self.scaled_value(readers))
        if maker is None or (chain := self._kernel_ends.get(maker)) is None:
            return not moved_operands(maker)
        if isinstance(chain.op, onnx_ops.Conv) and any(link.step.kind in RESIDUAL_STEPS for link in chain.links):
            return False  # free on our kernels, but ONNX runtimes would then add the shortcut in float
        return set(users(readers.input)) <= set(readers.ops)

    def _weights(self, contraction: Contraction) -> Weights:
        weight, plan = self.program.array(contraction.op.weight), _integer_plan(contraction)
        return Weights(by_channels(contraction.op, weight), plan.bits if plan else 8)

    def estimate(self, readers: Readers) -> tuple[Layer, Scaling]:
        """The model of the layer's own noise, and its static range with no factors."""
        layer = Layer(readers.channels, list(map(self._weights, readers.contractions)), codes_for(readers.options))
        return layer, layer.plain(*observe(readers.statistics, readers.options))

    def effects_of(self, readers: Readers) -> list[Effect]:
        """Of each reader, or none unless all were measured."""
        known = effects.layers if (effects := self.program.given.effects) else {}
        found = [known[name] for op in readers.ops if (name := str(name_of(op.result))) in known]
        return found if len(found) == len(readers.ops) else []

    def measured(self, readers: Readers) -> Tensor | None:
        """The model of the noise that the layer leaves at the outputs."""
        if not (effects := self.effects_of(readers)):
            return None
        is_rounded = any(self.choices.weights_for(node_of(op)).rounding == "nearest" for op in readers.ops)
        options = readers.options if readers.options.needs_statistics else ActivationOptions()
        return Tensor(
            readers.channels,
            list(zip(effects, map(self._weights, readers.contractions), strict=True)),
            codes_for(options),
            *observe(readers.statistics, options),
            not is_rounded
            and all(owns_weight(op) and not isinstance(op, onnx_ops.ConvTranspose) for op in readers.ops),
        )
