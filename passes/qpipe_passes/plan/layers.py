"""Decides, from the statistics of each channel, what keeps a layer accurate: factors, run-time scales, a new bias.

It runs between the plans for weights and for activations. Equalization changes the weights that are then rounded, so it
is carried out at once, and leaves a model that computes the same in float.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_dialect.records import RESIDUAL_STEPS
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import shape_of
from qpipe_passes.channel_weights import by_channels, has_outputs_first, input_axis, mean_result
from qpipe_passes.dynamic import separable_axes
from qpipe_passes.encodings.base import WeightPlan
from qpipe_passes.graph import kind, name_of, onnx_attribute, onnx_op, producer, set_name, users
from qpipe_passes.numerics.channels import Channels
from qpipe_passes.numerics.equalization import Layer, Scaling, Weights
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.op_table import moved_operands
from qpipe_passes.patterns import Contraction
from qpipe_passes.plan.activations import is_rounded, why_no_range
from qpipe_passes.plan.demand import Candidates
from qpipe_passes.plan.nodes import node_of
from qpipe_passes.plan.options import ActivationOptions, Choices
from qpipe_passes.plan.records import DYNAMIC, MEANS
from qpipe_passes.plan.sharing import codes_for, observe
from qpipe_passes.program import Program
from qpipe_passes.weights.encoding import plan_of

# Run-time scales cost a pass over floats. They are for a layer that is noisier than this, and that they help this much.
_POOR_DB, _LEAST_GAIN_DB = 20, 6
_RECURRENT_USES = 16  # of one weight


def _decibels(signal: float, noise: float) -> float:
    return 10 * math.log10(max(signal, 1e-300) / max(noise, 1e-300))


def _integer_plan(contraction: Contraction) -> WeightPlan | None:
    plan = plan_of(producer(contraction.weight))
    return plan if plan and plan.is_integer(contraction.output_axis) else None


def _can_scale(op: Any) -> bool:
    """Whether the op has a weight to itself, whose encoding any values suit."""
    weight = producer(op.operands[1])
    plan = plan_of(weight) if isinstance(weight, ops.Weight) else None
    return plan is not None and plan.encoding.takes_smoothing and len(list(weight.result.uses)) == 1


def _scaled(store: WeightStore, key: str, factors: np.ndarray) -> np.ndarray:
    weight = store[key]
    return (weight.reshape(len(factors), -1, weight.shape[1], weight[0, 0].size) * factors).reshape(weight.shape)


def _scale_weight(program: Program, op: Any, factors: np.ndarray) -> None:
    """The store computes the new weight when it is read, so that the model is not held twice."""
    weight, groups = producer(op.operands[1]), onnx_attribute(op, "group", 1)
    lined_up = factors.reshape((groups, 1, -1, 1) if has_outputs_first(op) else (groups, -1, 1, 1))
    key = read(weight, "key")
    write(weight, "key", program.store.add(f"{key}.equalized", partial(_scaled, program.store, key, lined_up)))


class _Tuner:
    def __init__(self, program: Program, statistics: Mapping[str, Statistics]) -> None:
        self.program, self.statistics, self.candidates = program, dict(statistics), Candidates(program)
        chains = (*self.candidates.multiplying.values(), *self.candidates.connecting.values())
        self.kernel_ends, self.names = {chain.last: chain for chain in chains}, set(program.values_by_name())

    def channels(self, contraction: Contraction) -> Channels | None:
        if is_rounded(contraction.input) or why_no_range(self.statistics, contraction.input):
            return None
        channels = self.statistics[str(name_of(contraction.input))].channels
        return channels if channels and channels.count and channels.axis == input_axis(contraction.op) else None

    def is_free_to_scale(self, value: ir.Value, readers: list[Any]) -> bool:
        """Whether factors would need no pass over the tensor of their own, and would not keep it from being codes."""
        maker = producer(value)
        if (chain := self.kernel_ends.get(maker)) is None:
            return not moved_operands(maker)
        if kind(chain.op) == "Conv" and any(link.step.kind in RESIDUAL_STEPS for link in chain.links):
            return False  # free on our kernels, but ONNX runtimes would then add the shortcut in float
        return set(users(value)) <= set(readers)

    def equalize(self, value: ir.Value, readers: list[Any], scaling: Scaling, axis: int) -> None:
        name = f"{name_of(value)}.equalized"
        while name in self.names:
            name += "'"
        self.names.add(name)
        reciprocals = (1 / scaling.factors).reshape(-1, *(1,) * (len(shape_of(value)) - axis - 1))
        with ir.InsertionPoint(readers[0]), ir.Location.name(name):
            scaled = onnx_op("Mul", [value, self.program.weight(f"{name}.factors", reciprocals)], value.type)
        set_name(scaled, name)
        self.statistics[name] = Statistics(scaling.low, scaling.high)
        for op in readers:
            op.operands[0] = scaled
            _scale_weight(self.program, op, scaling.factors)

    def share_range(self, steps: list[Contraction]) -> None:
        """With one range and no bias of their own, the steps of a recurrent layer share a kernel and its constants."""
        names, whole = [str(name_of(each.input)) for each in steps], Statistics()
        for name in dict.fromkeys(names):
            whole.merge(self.statistics[name])
        self.statistics.update(dict.fromkeys(names, whole))

    def tune(self, readers: list[Contraction], options: ActivationOptions, channels: Channels) -> None:
        value, nodes, means = readers[0].input, [each.op for each in readers], channels.mean
        weights = []
        for each in readers:
            weight, plan = self.program.array(each.op.operands[1]), _integer_plan(each)
            weights.append(Weights(by_channels(each.op, weight), plan.bits if plan else 8))
            if options.correct_bias:
                write(each.op, MEANS, {"input": means, "result": mean_result(each.op, weight, means)})
        layer = Layer(channels, weights, codes_for(options))
        best = plain = layer.plain(*observe(self.statistics[str(name_of(value))], options))
        if options.equalize and all(map(_can_scale, nodes)) and self.is_free_to_scale(value, nodes):
            best = layer.equalized(plain)
        static = _decibels(layer.signal, best.noise)
        if options.scales == "auto" and layer.signal and static < _POOR_DB:
            dynamic = _decibels(layer.signal, layer.noise_with_run_time_scales())
            if dynamic > static + _LEAST_GAIN_DB:
                for op in nodes:
                    write(op, DYNAMIC, separable_axes(op))
                    self.program.notice(op, f"takes run-time scales: about {dynamic:.0f} dB, for {static:.0f} with one")
                return
        if best is not plain:
            self.equalize(value, nodes, best, channels.axis)
            for op in nodes if options.correct_bias else ():
                write(op, MEANS, {**read(op, MEANS), "input": means / best.factors})


def plan_layers(program: Program, choices: Choices, statistics: Mapping[str, Statistics]) -> dict[str, Statistics]:
    """Returns the statistics, with the ranges of the tensors that it adds. Readers of one input keep sharing codes."""
    tuner, readers = _Tuner(program, statistics), defaultdict(list)
    uses: defaultdict[ir.Value, list[Contraction]] = defaultdict(list)
    for each in tuner.candidates.multiplying.values():
        if isinstance(each, Contraction) and _integer_plan(each) and tuner.channels(each):
            uses[each.weight].append(each)
    for steps in uses.values():
        if len(steps) >= _RECURRENT_USES:
            tuner.share_range(steps)
            continue
        for each in steps:
            readers[each.input, choices.activations_for(node_of(each.op))].append(each)
    for (_, options), group in readers.items():
        wanted = options.equalize or options.correct_bias or options.scales == "auto"
        if options.needs_statistics and wanted and (channels := tuner.channels(group[0])):
            tuner.tune(group, options, channels)
    return tuner.statistics
