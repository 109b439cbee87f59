"""The plan for one weight, as it stands in the IR."""

from dataclasses import fields

from torch_mlir import ir

from qpipe_dialect.attributes import read, write
from qpipe_dialect.errors import Error
from qpipe_dialect.rules import whole_numbers
from qpipe_dialect.tensors import shape_of
from qpipe_passes.encodings.base import ENCODINGS, WeightPlan
from qpipe_passes.graph import node_name

ENCODING = "qpipe.encoding"  # on a weight: a WeightPlan, less the entries that have their default
NOISE = "qpipe.noise"  # on a compressed weight: the power of its error, as a share of its own


def attach(plan: WeightPlan, op: ir.OpView) -> None:
    entries = ((field, getattr(plan, field.name)) for field in fields(plan))
    write(op, ENCODING, {field.name: value for field, value in entries if value != field.default})


def _fits(plan: WeightPlan, rank: int) -> bool:
    return (
        plan.method in ENCODINGS
        and plan.bits in plan.encoding.widths
        and whole_numbers(plan.block, rank, 0)
        and whole_numbers((plan.vector_size, plan.prune_run), 2, 1)
        and {plan.output_axis, plan.prune_axis} <= set(range(rank))
        and plan.table in ("kmeans", "uniform", "unique")
        and plan.prune in ("none", "threshold", "magnitude", "n:m")
    )


def plan_of(op: ir.OpView) -> WeightPlan | None:
    if (entries := read(op, ENCODING)) is None:
        return None
    try:
        if _fits(plan := WeightPlan(**entries), len(shape_of(op.result))):
            return plan
    except TypeError:
        pass
    raise Error(f"{node_name(op)}: {ENCODING} is no valid plan for this weight. Plan it again with --plan-only.")
