"""The statistics that a plan goes by: those that are given, and what earlier passes have made of them."""

from collections import defaultdict
from collections.abc import Mapping

from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_passes.graph import name_of, producer
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.op_table import MASK_VALUE
from qpipe_passes.plan.nodes import plannable_nodes
from qpipe_passes.plan.records import SHARED_RANGE, SMOOTHED_RANGE
from qpipe_passes.program import Program


def is_fake_quantized(value: ir.Value) -> bool:
    return isinstance(producer(value), ops.Dequantize | ops.DynamicDequantize | ops.RoundBlocks)


def why_no_range(statistics: Mapping[str, Statistics], *values: ir.Value) -> str | None:
    for name in (str(name_of(value)) for value in values):
        if (seen := statistics.get(name)) is None:
            return f"the statistics have no range for {name!r}"
        if not seen.finite or max(-seen.low, seen.high) > MASK_VALUE:
            return f"calibration found NaN, infinity or a mask in {name!r}"
    return None


def statistics_of(program: Program, pass_name: str) -> dict[str, Statistics]:
    """By the tensors' names. It is empty if the recipe needs none."""
    choices = program.given.choices_for(pass_name)
    needed = (choices.activations_for(node).needs_statistics for node in plannable_nodes(program))
    if program.given.effects is None and not any(needed):
        return {}
    statistics, shared = dict(program.given.statistics_for(pass_name)), defaultdict(list)
    for op in program.ops():
        if (ends := read(op, SMOOTHED_RANGE)) is not None:
            statistics[str(name_of(op.result))] = Statistics(*ends.tolist())
        if (number := read(op, SHARED_RANGE)) is not None and (name := name_of(op.operands[0])) in statistics:
            shared[number].append(name)
    for names in shared.values():
        whole = Statistics()
        for name in dict.fromkeys(names):
            whole.merge(statistics[name])
        statistics.update(dict.fromkeys(names, whole))
    return statistics
