"""Compresses one weight, from arrays to arrays. It touches no IR, so any process can run it."""

from dataclasses import dataclass

import numpy as np

from qpipe_dialect.blocks import reduce_blocks
from qpipe_passes.numerics.affine import Codes, encode, weight_parameters
from qpipe_passes.numerics.gptq import Feedback, Layout
from qpipe_passes.numerics.moments import Moments
from qpipe_passes.numerics.palettes import Tables, make_tables, nearest_indices
from qpipe_passes.weights.encoding import WeightPlan


@dataclass(frozen=True)
class Job:
    weight: np.ndarray
    plan: WeightPlan
    inputs: tuple[Layout, Moments] | None = None  # for GPTQ


@dataclass(frozen=True)
class Encoded:
    values: np.ndarray  # codes, indices or floats
    kept: np.ndarray | None = None  # what pruning leaves
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None
    tables: Tables | None = None


def _affine(weight: np.ndarray, plan: WeightPlan, kept: np.ndarray | None, feedback: Feedback | None) -> Encoded:
    codes, importance = Codes(plan.bits, plan.signed, plan.symmetric), feedback.importance() if feedback else None
    scale, zero_point = weight_parameters(_masked(weight, kept), plan.block, codes, importance)
    if feedback:
        return Encoded(feedback.codes(weight, scale, zero_point, plan.block, codes, kept), kept, scale, zero_point)
    return Encoded(encode(_masked(weight, kept), scale, zero_point, plan.block, codes), kept, scale, zero_point)


def _palettized(weight: np.ndarray, plan: WeightPlan, kept: np.ndarray | None, feedback: Feedback | None) -> Encoded:
    scale = None
    if plan.channel_scales:
        scale = reduce_blocks(np.maximum, np.abs(weight), plan.channel_block)
        scale = np.maximum(scale, np.finfo(np.float32).tiny)
        weight = weight / scale
    masked, pruned, importance = _masked(weight, kept), kept is not None, feedback.importance() if feedback else None
    tables = make_tables(masked, plan.grouping, plan.table, plan.bits, importance, pruned=pruned, int8=plan.int8_table)
    if feedback:
        of_vectors = tables.decoded()[plan.grouping.table_numbers(weight.shape)]
        return Encoded(feedback.indices(weight, of_vectors, plan.output_axis, kept), kept, scale, tables=tables)
    return Encoded(nearest_indices(masked, plan.grouping, tables, pruned=pruned), kept, scale, tables=tables)


def _masked(weight: np.ndarray, kept: np.ndarray | None) -> np.ndarray:
    return weight if kept is None else np.where(kept, weight, np.float32(0))


def encode_weight(job: Job) -> Encoded:
    weight, plan = job.weight, job.plan
    kept, feedback = plan.kept(weight), Feedback(weight.shape, *job.inputs) if job.inputs else None
    if plan.method in ("affine", "palettize"):
        return (_affine if plan.method == "affine" else _palettized)(weight, plan, kept, feedback)
    return Encoded(_masked(weight, kept).astype(f"float{plan.bits}", copy=False), kept)
