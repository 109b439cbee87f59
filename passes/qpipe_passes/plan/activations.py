"""Chooses which activations are quantized, and with which parameters.

Only what buys speed is quantized: the input of each contraction that can run in integers, and a result where it is on
its way from one such op to another.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_dialect.verifiers import MAX_INTEGER_DEPTH
from qpipe_dialect.weight_ops import integer_form
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.dynamic import separable_axes
from qpipe_passes.graph import SKIP, defining_op, is_constant, is_output, name_of, producer, users
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.op_table import moved_operands
from qpipe_passes.patterns import Chain, Contraction, is_product, why_not_batched, why_not_fused
from qpipe_passes.plan.demand import Candidates, coded_operands, own_result
from qpipe_passes.plan.nodes import node_of, plannable_nodes
from qpipe_passes.plan.options import ActivationOptions, Choices
from qpipe_passes.plan.ranges import is_fake_quantized, statistics_of, why_no_range
from qpipe_passes.plan.records import (
    BLOCKS,
    COVERED_BY,
    DYNAMIC,
    GROUPS,
    OPERANDS,
    RESULT,
    SHARED_RANGE,
    SMOOTHED_RANGE,
    SPARE,
    Groups,
)
from qpipe_passes.plan.sharing import Share
from qpipe_passes.program import Program
from qpipe_passes.weights.encoding import plan_of


def _why_not_quantized(contraction: Contraction, choices: Choices) -> str | None:
    """Where the recipe itself chose weights that allow no integer accumulator, the input is quantized all the same."""
    weight = contraction.weight
    if is_constant(contraction.input):
        return "its input is constant"
    if contraction.depth > MAX_INTEGER_DEPTH:
        return f"its accumulator of {contraction.depth} products could overflow int32"
    if integer_form(weight, contraction.output_axis):
        return None
    plan = plan_of(defining_op(weight))
    if plan is None and not isinstance(producer(weight), ops.CONSTEXPR):
        return "its weight is not quantized"
    if plan and plan.is_integer(contraction.output_axis):
        return None
    asked = choices.weights_for(node_of(contraction.op))
    if asked.encoding.picks_blocks(asked) and any(isinstance(user, onnx_ops.Gather) for user in users(weight)):
        return "its weight is also an embedding table in blocks, and integer kernels need one scale for each channel"
    return None


def _why_no_product(op: onnx_ops.Contraction, options: ActivationOptions) -> str | None:
    if not options.products:
        return (
            "both operands are computed at run time, as in attention, where float is faster and more exact on CPUs "
            "(set `products = true` to quantize them)"
        )
    if options.bits > 8:
        return "16-bit codes need a constant weight"
    return why_not_batched(op) if options.needs_statistics else "run-time scales need a constant weight"


def _why_no_blocks(contraction: Contraction) -> str | None:
    if isinstance(contraction.op, onnx_ops.Convolution) or contraction.op.trans_a:
        return "scales in blocks are for the rows of a matmul"
    return "its input is constant" if is_constant(contraction.input) else None


class _Planner:
    def __init__(self, program: Program, statistics: Mapping[str, Statistics]) -> None:
        self.program, self.statistics, self.candidates = program, statistics, Candidates(program)
        self.own: dict[tuple[ir.Value, ActivationOptions], Share] = {}
        self.quantized: dict[ir.Value, Share] = {}  # the values that are quantized for all their users
        self.origins: dict[ir.Value, str | None] = {}  # the tensor where each of those was quantized
        self.marks: list[tuple[ir.OpView, str, list[Share]]] = []  # written last, when no more groups are joined

    def why_no_range(self, *values: ir.Value) -> str | None:
        return why_no_range(self.statistics, *values)

    def why_not(self, op: onnx_ops.Contraction, options: ActivationOptions, choices: Choices) -> str | None:
        chain = self.candidates.multiplying.get(op)
        if options.scales == "none":
            return "the recipe leaves it alone"
        if reason := _why_no_product(op, options) if is_product(op) else why_not_fused(op):
            return reason
        if chain is None:
            return "it is inside an If or a Loop, where activations stay float"
        if isinstance(chain, Contraction) and options.is_in_blocks:
            return _why_no_blocks(chain)
        if isinstance(chain, Contraction) and (reason := _why_not_quantized(chain, choices)):
            return reason
        return self.why_no_range(*coded_operands(chain)) if options.needs_statistics else None

    def share(self, value: ir.Value, options: ActivationOptions) -> Share:
        """The group that a value is already quantized by, or else one from its own statistics."""
        if value in self.quantized and self.quantized[value].options == options:
            return self.quantized[value]
        return self.own.setdefault((value, options), Share([str(name_of(value))], options))

    def quantize_result(self, op: ir.OpView, share: Share) -> None:
        self.quantized[op.result], self.origins[op.result] = share, name_of(op.result)
        self.marks.append((op, RESULT, [share]))

    def end_chain(self, chain: Chain, options: ActivationOptions) -> None:
        """One fake quantization at the end stands for those between the ops of one kernel."""
        self.quantize_result(chain.last, self.share(chain.last.result, options))
        for op in [chain.op, *(link.op for link in chain.links)][:-1]:
            write(op, COVERED_BY, name_of(chain.last.result))

    def pass_on(self, op: ir.OpView) -> None:
        """An op that only moves quantized values has results that are quantized already."""
        source = op.operands[0]
        if len(op.results) == 1:  # the pair changes nothing, but tells ONNX runtimes to move codes
            self.quantize_result(op, self.quantized[source])
        for result in op.results:
            self.quantized[result], self.origins[result] = self.quantized[source], self.origins[source]
        write(op, COVERED_BY, self.origins[source])

    def concatenate(self, op: ir.OpView, options: ActivationOptions) -> None:
        """Each operand keeps its own quantize, but all share parameters, so that the Concat only copies codes."""
        shares = [share for value in op.operands if (share := self.quantized.get(value)) and share.options == options]
        if not shares:
            return
        if len(shares) < len(op.operands):  # the result's range covers constants and inputs too
            shares.append(self.share(op.result, options))
        for other in shares[1:]:
            shares[0].join(other)
        self.marks.append((op, OPERANDS, [shares[0]] * len(op.operands)))
        self.quantize_result(op, shares[0])

    def place(self, integer: Mapping[Chain, ActivationOptions], finer: Iterable[ir.Value]) -> None:
        """The `finer` values have a reader that must not get them as static bytes."""
        wanted = self.candidates.demand({chain: each for chain, each in integer.items() if each.bits == 8})
        pending = list(finer)
        while pending:
            wanted.pop(value := pending.pop(), None)
            pending += moved_operands(producer(value))
        ends = {chain.last: chain for chain in (*integer, *self.candidates.connecting.values())}
        for op in self.program.ops():
            results = [result for result in op.results if result in wanted]
            if not results or any(map(is_output, results)):
                continue
            if not isinstance(op, onnx_ops.Concat) and moved_operands(op):
                if op.operands[0] in self.quantized:
                    self.pass_on(op)
            elif self.why_no_range(*results):
                continue
            elif isinstance(op, onnx_ops.Concat):
                self.concatenate(op, wanted[op.result])
            elif (chain := ends.get(op)) and (chain in integer or self.quantized.keys() & coded_operands(chain)):
                self.end_chain(chain, wanted[op.result])

        for chain, options in integer.items():
            self.marks.append((chain.op, OPERANDS, [self.share(value, options) for value in coded_operands(chain)]))
            own = own_result(chain)
            in_float = (
                isinstance(chain.op, onnx_ops.Conv) and own.result not in self.quantized and not is_output(own.result)
            )
            if in_float and options.bits == 8 and not self.why_no_range(own.result):
                self.marks.append((own, SPARE, [self.share(own.result, options)]))

    def record(self) -> None:
        groups, names = Groups(self.program), {}
        for op, attribute, shares in self.marks:
            for root in (share.root for share in shares if share.root not in names):
                name = root.tensors[0]
                while name in groups:
                    name += "'"
                names[root], groups[name] = name, root.quantization(self.statistics)
            named = [names[share.root] for share in shares]
            write(
                op, attribute, named + [None] * (len(op.operands) - len(named)) if attribute == OPERANDS else named[0]
            )
        write(self.program.main, GROUPS, groups or None)


@dataclass(frozen=True)
class PlanActivations(Pass):
    """It runs after `plan-weights`, since integer accumulators need quantized weights."""

    name = "plan-activations"

    def __call__(self, program: Program) -> None:
        choices = program.given.choices_for(self.name)
        if all(choices.activations_for(node).scales == "none" for node in plannable_nodes(program)):
            return
        planner, integer = _Planner(program, statistics_of(program, self.name)), {}
        finer = []
        for op in program.all_ops():
            for attribute in SHARED_RANGE, SMOOTHED_RANGE:  # from here on, the groups say it all
                write(op, attribute, None)
            if not isinstance(op, onnx_ops.Contraction) or is_fake_quantized(op.input):
                continue
            options = choices.activations_for(node_of(op))
            write(op, SKIP, reason := planner.why_not(op, options, choices))
            is_dynamic = options.scales == "dynamic" or read(op, DYNAMIC) is not None
            write(op, DYNAMIC, separable_axes(op) if is_dynamic and reason is None else None)
            write(op, BLOCKS, (options.is_in_blocks and reason is None) or None)
            if reason is None and not is_dynamic and not options.is_in_blocks:
                integer[planner.candidates.multiplying[op]] = options.fake_quantization
            if options.scales == "none" or (reason is None and (is_dynamic or options.bits > 8)):
                finer.append(op.input)
        planner.place(integer, finer)
        planner.record()
