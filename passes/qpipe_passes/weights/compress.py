"""Replaces each planned weight with its compressed tensors and the constexpr ops that decode them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect.attributes import read, to_attribute, write
from qpipe_dialect.blocks import block_counts
from qpipe_dialect.packing import packed_size
from qpipe_dialect.tensors import static_shape, tensor_type
from qpipe_dialect.weight_ops import AffineDequantize, Cast, LutToDense, SparseToDense
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, node_name, replace
from qpipe_passes.numerics.gptq import Layout
from qpipe_passes.numerics.moments import Moments
from qpipe_passes.numerics.palettes import Tables
from qpipe_passes.program import Program
from qpipe_passes.weights.decompress import decompress
from qpipe_passes.weights.encode import Encoded, Job, encode_weight
from qpipe_passes.weights.encoding import NOISE, WeightPlan
from qpipe_passes.weights.uses import float_weights

_SLAB = 1 << 20

Mapper = Callable[[Callable[[Job], Encoded], Iterable[Job]], Iterator[Encoded]]  # `map`, or one that works elsewhere


def _key(op: Any, part: str) -> str:
    return f"{read(op, 'key') or node_name(op)}.{part}"


def _store(program: Program, key: str, array: np.ndarray, bits: int, kept: np.ndarray | None) -> ir.Value:
    """The array, or a mask and the kept values if that is smaller. What is not kept stands for 0 either way."""
    if kept is not None:
        kept = kept.copy()
        kept.flat[0] |= not kept.any()  # no tensor is empty
        if packed_size(kept.size, 1) + packed_size(int(kept.sum()), bits) < packed_size(kept.size, bits):
            mask, values = program.weight(f"{key}.mask", kept.view(np.uint8), 1), program.weight(key, array[kept], bits)
            return SparseToDense(mask, values, tensor_type(array.shape, array.dtype)).output
    return program.weight(key, array, bits)


def _table_ops(program: Program, op: Any, plan: WeightPlan, indices: ir.Value, tables: Tables) -> ir.Value:
    groups = block_counts(static_shape(op.output), plan.block)
    entries = tables.entries.reshape(groups + tables.entries.shape[1:])
    table = program.weight(_key(op, "table"), entries)
    if tables.scales is not None:
        scales = program.weight(_key(op, "table_scale"), tables.scales.reshape(*groups, 1, 1))
        block = to_attribute([*(int(count > 1) for count in groups), 0, 0])
        table = AffineDequantize(table, scales, None, block, tensor_type(entries.shape, np.float32)).output
    return LutToDense(indices, table, to_attribute(plan.block), to_attribute(plan.output_axis), op.output.type).output


def _decoding_ops(program: Program, op: Any, plan: WeightPlan, encoded: Encoded) -> ir.Value:
    part = {"affine": "codes", "palettize": "indices", "float16": "float16", "none": "values"}[plan.method]
    values, block = _store(program, _key(op, part), encoded.values, plan.bits, encoded.kept), plan.block
    zero_point = mask = None
    if encoded.tables is not None:
        values, block = _table_ops(program, op, plan, values, encoded.tables), plan.channel_block
    if encoded.scale is None:
        return Cast(values, op.output.type).output if plan.method == "float16" else values
    scale = program.weight(_key(op, "scale"), encoded.scale)
    if encoded.zero_point is not None and encoded.zero_point.any():
        zero_point = program.weight(_key(op, "zero_point"), encoded.zero_point, plan.bits)
        mask = values.owner.mask if isinstance(values.owner, SparseToDense) else None
    return AffineDequantize(values, scale, zero_point, to_attribute(block), op.output.type, mask=mask).output


def _noise(decoded: np.ndarray, weight: np.ndarray) -> float:
    signal = noise = 0.0
    rows = max(1, _SLAB * len(weight) // weight.size)
    for start in range(0, len(weight), rows):
        exact = weight[start : start + rows].astype(np.float64).reshape(-1)
        error = decoded[start : start + rows].reshape(-1) - exact
        signal, noise = signal + np.einsum("i,i", exact, exact), noise + np.einsum("i,i", error, error)
    return noise / signal if signal else 0.0


def substitute(program: Program, op: Any, plan: WeightPlan, encoded: Encoded) -> Any:
    """Puts the ops that decode `encoded` in a weight's place. Returns the last, which records the error."""
    with before(op):
        decoded = _decoding_ops(program, op, plan, encoded)
    noise = _noise(program.array(decoded), program.array(op.output))
    write(decoded.owner, NOISE, noise + read(op, NOISE, 0.0))  # the errors of two calls are about independent
    replace(op.output, decoded)
    return decoded.owner


def compress_planned(
    program: Program,
    weights: Sequence[Any],
    inputs: Mapping[Any, tuple[Layout, Moments]] | None = None,
    mapper: Mapper = map,
) -> list[Any]:
    """Compresses those that have a plan, by GPTQ where they have `inputs`. Returns the ops that take their places."""
    plans = {op: plan for op in weights if (plan := WeightPlan.of(op))}
    jobs = (Job(program.array(op.output), plan, (inputs or {}).get(op)) for op, plan in plans.items())
    results = zip(plans.items(), mapper(encode_weight, jobs), strict=True)
    return [substitute(program, op, plan, encoded) for (op, plan), encoded in results]


@dataclass(frozen=True)
class CompressWeights(Pass):
    name = "compress-weights"

    fake: bool = False  # store the decoded values as ordinary weights

    def __call__(self, program: Program) -> None:
        compressed = compress_planned(program, float_weights(program))
        for op in compressed if self.fake else ():
            decompress(program, op)
