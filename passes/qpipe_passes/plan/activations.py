"""Chooses which activations are rounded, and with which parameters.

Only what buys speed is rounded: the input of each contraction that can run in integers, and a contraction's result
where it is on its way to such an input.
"""

from collections.abc import Mapping
from typing import Any

from torch_mlir import ir

from qpipe_dialect.attributes import write
from qpipe_dialect.tensors import is_float32
from qpipe_dialect.verifiers import MAX_INTEGER_DEPTH, has_integer_codes
from qpipe_passes.dynamic import separable_axes
from qpipe_passes.graph import SKIP, is_constant, is_output, kind, name_of, producer
from qpipe_passes.numerics import observers
from qpipe_passes.numerics.affine import Codes, activation_parameters
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.op_table import CLAMPS, CONTRACTIONS, passes_through
from qpipe_passes.patterns import Contraction, find_contractions, why_not_fused
from qpipe_passes.plan.nodes import node_of
from qpipe_passes.plan.options import ActivationOptions, Choices
from qpipe_passes.plan.records import COVERED, DYNAMIC, GROUPS, OPERANDS, RESULT, Groups
from qpipe_passes.program import Program
from qpipe_passes.weights.encoding import WeightPlan

_MASK_VALUE = 1e30  # anything larger stands for infinity


def _own_result(contraction: Contraction) -> Any:
    """The op whose result a runtime without fused epilogues would round."""
    first = contraction.links[0].op if contraction.links else None
    return first if kind(first) in CLAMPS else contraction.op


def observed_tensors(program: Program) -> list[str]:
    """The tensors whose statistics any recipe may need."""
    values = []
    for contraction in find_contractions(program):
        values += [contraction.input, contraction.last.result]
        if kind(contraction.op) == "Conv":
            values.append(_own_result(contraction).result)
    names = (name_of(value) for value in values if is_float32(value) and not is_constant(value))
    return list(dict.fromkeys(name for name in names if name))


def _why_not_integer(contraction: Contraction) -> str | None:
    if is_constant(contraction.input):
        return "its input is constant"
    if contraction.depth > MAX_INTEGER_DEPTH:
        return f"its sums of {contraction.depth} products could overflow int32"
    if has_integer_codes(contraction.weight, contraction.output_axis):
        return None
    plan = WeightPlan.of(producer(contraction.weight))
    if plan is None:
        return "its weight is not quantized"
    if any(size for axis, size in enumerate(plan.block) if axis != contraction.output_axis):
        return "its weight has a scale for each block, and integer sums need one for each channel"
    return None


class _Planner:
    def __init__(self, program: Program, statistics: Mapping[str, Statistics]) -> None:
        self.program, self.statistics = program, statistics
        self.groups = Groups(program)
        self.known: dict[tuple[str, ActivationOptions], str] = {}
        self.rounded: dict[ir.Value, tuple[str, ActivationOptions]] = {}

    def why_no_range(self, value: ir.Value) -> str | None:
        name = str(name_of(value))
        if name not in self.statistics:
            return f"the statistics have no range for {name!r}"
        statistics = self.statistics[name]
        if not statistics.finite or max(-statistics.low, statistics.high) > _MASK_VALUE:
            return f"calibration found NaN, infinity or a mask in {name!r}"
        return None

    def group(self, value: ir.Value, options: ActivationOptions) -> str:
        """The group that a value is already rounded by, or else one from its own statistics."""
        if value in self.rounded and self.rounded[value][1] == options:
            return self.rounded[value][0]
        tensor = name = str(name_of(value))
        if (tensor, options) not in self.known:
            while name in self.groups:
                name += "'"
            statistics = self.statistics[tensor]
            codes = Codes(8, options.symmetric if options.signed is None else options.signed, options.symmetric)
            match options.observer:
                case "minmax":
                    low, high = observers.minmax(statistics)
                case "percentile":
                    low, high = observers.percentile(statistics, options.percentile)
                case "mse":
                    low, high = observers.mse(statistics, codes)
            self.known[tensor, options], self.groups[name] = name, activation_parameters(low, high, codes)
        return self.known[tensor, options]

    def round_result(self, op: Any, group: str, options: ActivationOptions) -> None:
        self.rounded[op.result] = group, options
        write(op, RESULT, group)

    def place(self, integer: dict[Contraction, ActivationOptions]) -> None:
        # What is wanted as codes, and with which options: each input, and what only moves on the way there.
        wanted = {contraction.input: options for contraction, options in integer.items()}
        ends = {contraction.last: contraction for contraction in integer}
        for op in reversed(self.program.ops()):
            if passes_through(op) and op.result in wanted:
                wanted.setdefault(op.operands[0], wanted[op.result])
            elif op in ends and op.result in wanted and kind(ends[op].op) == "Conv":
                # A shortcut that ends in codes anyway travels as codes, at a quarter of the memory traffic.
                for link in ends[op].links:
                    if link.step.kind == "add_residual":
                        wanted.setdefault(link.extra, wanted[op.result])

        for op in self.program.ops():
            if len(op.results) != 1 or op.result not in wanted or is_output(op.result):
                continue
            options = wanted[op.result]
            if op in ends and not self.why_no_range(op.result):
                self.round_result(op, self.group(op.result, options), options)
            elif passes_through(op) and op.operands[0] in self.rounded:
                self.round_result(op, *self.rounded[op.operands[0]])

        for contraction, options in integer.items():
            op, own = contraction.op, _own_result(contraction)
            write(op, OPERANDS, [self.group(contraction.input, options), *[None] * (len(op.operands) - 1)])
            unrounded = kind(op) == "Conv" and own.result not in self.rounded and not is_output(own.result)
            if unrounded and not self.why_no_range(own.result):
                write(own, COVERED, self.group(own.result, options))
        write(self.program.main, GROUPS, self.groups or None)


def plan_activations(program: Program, choices: Choices, statistics: Mapping[str, Statistics]) -> None:
    """Runs after `plan_weights`, since integer sums need quantized weights."""
    planner, integer = _Planner(program, statistics), {}
    contractions = {contraction.op: contraction for contraction in find_contractions(program)}
    for op in program.all_ops():
        if kind(op) not in CONTRACTIONS or kind(producer(op.operands[0])).endswith("dequantize"):
            continue
        contraction = contractions.get(op)
        options = choices.activations_for(node_of(op))
        if options.scales == "none":
            reason: str | None = "the recipe leaves it alone"
        elif contraction is None:
            reason = why_not_fused(op) or "it is inside an If or a Loop"
        elif options.scales == "dynamic":
            if not (reason := _why_not_integer(contraction)):
                write(op, DYNAMIC, separable_axes(op))
        elif not (reason := _why_not_integer(contraction) or planner.why_no_range(contraction.input)):
            integer[contraction] = options
        write(op, SKIP, reason)
    planner.place(integer)
