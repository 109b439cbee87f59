"""The layers that will run in integers, with the statistics of each channel of their inputs."""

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
from qpipe_passes.graph import defining_op, name_of, producer, users
from qpipe_passes.numerics.channels import Channels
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


def _can_scale(op: onnx_ops.Contraction) -> bool:
    """Whether the op has a weight to itself, whose encoding any values suit."""
    weight = producer(op.weight)
    plan = plan_of(weight) if isinstance(weight, ops.Weight) else None
    return plan is not None and plan.encoding.takes_smoothing and len(list(op.weight.uses)) == 1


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
        """Of static scales, less the steps of recurrent layers, which must stay alike."""
        groups = defaultdict(list)
        for each in (each for steps in self.by_weight() for each in steps if read(each.op, SHARED_RANGE) is None):
            groups[each.input, self.choices.activations_for(node_of(each.op))].append(each)
        for (value, options), group in groups.items():
            if options.needs_statistics and (channels := self._channels(group[0])):
                yield Readers(group, options, self.statistics[str(name_of(value))], channels)

    def can_smooth(self, readers: Readers) -> bool:
        """Whether factors would need no pass over the tensor of their own, and would not keep it from being codes."""
        if not readers.options.equalize or not all(map(_can_scale, readers.ops)):
            return False
        maker = producer(readers.input)
        if maker is None or (chain := self._kernel_ends.get(maker)) is None:
            return not moved_operands(maker)
        if isinstance(chain.op, onnx_ops.Conv) and any(link.step.kind in RESIDUAL_STEPS for link in chain.links):
            return False  # free on our kernels, but ONNX runtimes would then add the shortcut in float
        return set(users(readers.input)) <= set(readers.ops)

    def estimate(self, readers: Readers) -> tuple[Layer, Scaling]:
        """The model of the layer's noise, and its static range with no factors."""
        weights = []
        for each in readers.contractions:
            weight, plan = self.program.array(each.op.weight), _integer_plan(each)
            weights.append(Weights(by_channels(each.op, weight), plan.bits if plan else 8))
        layer = Layer(readers.channels, weights, codes_for(readers.options))
        return layer, layer.plain(*observe(readers.statistics, readers.options))
