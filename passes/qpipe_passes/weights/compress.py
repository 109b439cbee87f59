"""Replaces each planned weight with its compressed tensors and the constexpr ops that decode them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect.attributes import read, to_attribute, write
from qpipe_dialect.blocks import block_counts, reduce_blocks
from qpipe_dialect.packing import packed_size
from qpipe_dialect.tensors import static_shape, tensor_type
from qpipe_dialect.weight_ops import AffineDequantize, Cast, LutToDense, SparseToDense
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, node_name, replace
from qpipe_passes.numerics.affine import Codes, quantize_weight
from qpipe_passes.numerics.palettes import Palette, palettize
from qpipe_passes.program import Program
from qpipe_passes.weights.decompress import decompress
from qpipe_passes.weights.encoding import NOISE, WeightPlan
from qpipe_passes.weights.uses import float_weights

_SLAB = 1 << 20


def _key(op: Any, part: str) -> str:
    return f"{read(op, 'key') or node_name(op)}.{part}"


def _store(program: Program, key: str, array: np.ndarray, bits: int, kept: np.ndarray | None) -> ir.Value:
    """The array, or a mask and the kept values if that is smaller. What is not kept stands for 0 either way."""
    if kept is not None:
        kept = kept.copy()
        kept.flat[0] |= not kept.any()  # no tensor is empty
        if packed_size(kept.size, 1) + packed_size(np.count_nonzero(kept), bits) < packed_size(kept.size, bits):
            mask, values = program.weight(f"{key}.mask", kept.view(np.uint8), 1), program.weight(key, array[kept], bits)
            return SparseToDense(mask, values, tensor_type(array.shape, array.dtype)).output
    return program.weight(key, array, bits)


def _affine_ops(program: Program, op: Any, plan: WeightPlan, weight: np.ndarray, kept: np.ndarray | None) -> ir.Value:
    codes, scale, zero_point = quantize_weight(weight, plan.block, Codes(plan.bits, plan.signed, plan.symmetric))
    stored, shifted = _store(program, _key(op, "codes"), codes, plan.bits, kept), zero_point.any()
    return AffineDequantize(
        stored,
        program.weight(_key(op, "scale"), scale),
        program.weight(_key(op, "zero_point"), zero_point, plan.bits) if shifted else None,
        to_attribute(plan.block),
        op.output.type,
        mask=stored.owner.mask if shifted and isinstance(stored.owner, SparseToDense) else None,
    ).output


def table_ops(
    program: Program, op: Any, plan: WeightPlan, palette: Palette, kept: np.ndarray | None = None
) -> ir.Value:
    groups = block_counts(static_shape(op.output), plan.block)
    tables = palette.tables.reshape(groups + palette.tables.shape[1:])
    table = program.weight(_key(op, "table"), tables)
    if palette.scales is not None:
        scales = program.weight(_key(op, "table_scale"), palette.scales.reshape(*groups, 1, 1))
        block = to_attribute([*(int(count > 1) for count in groups), 0, 0])
        table = AffineDequantize(table, scales, None, block, tensor_type(tables.shape, np.float32)).output
    indices = _store(program, _key(op, "indices"), palette.indices, plan.bits, kept)
    return LutToDense(indices, table, to_attribute(plan.block), to_attribute(plan.output_axis), op.output.type).output


def _palettized_ops(
    program: Program, op: Any, plan: WeightPlan, weight: np.ndarray, kept: np.ndarray | None
) -> ir.Value:
    channels = [int(axis == plan.output_axis) for axis in range(weight.ndim)]
    if plan.channel_scales:
        scales = np.maximum(reduce_blocks(np.maximum, np.abs(weight), channels), np.finfo(np.float32).tiny)
        weight = weight / scales
    palette = palettize(weight, plan.grouping, plan.table, plan.bits, pruned=kept is not None, int8=plan.int8_table)
    dense = table_ops(program, op, plan, palette, kept)
    if not plan.channel_scales:
        return dense
    scale = program.weight(_key(op, "scale"), scales)
    return AffineDequantize(dense, scale, None, to_attribute(channels), op.output.type).output


def _encode(program: Program, op: Any, plan: WeightPlan) -> ir.Value:
    weight = program.array(op.output)
    if (kept := plan.kept(weight)) is not None:
        weight = np.where(kept, weight, np.float32(0))
    match plan.method:
        case "affine":
            return _affine_ops(program, op, plan, weight, kept)
        case "palettize":
            return _palettized_ops(program, op, plan, weight, kept)
        case "float16":
            halves = _store(program, _key(op, "float16"), weight.astype(np.float16), 16, kept)
            return Cast(halves, op.output.type).output
    return _store(program, _key(op, "values"), weight, 32, kept)


def _noise(decoded: np.ndarray, weight: np.ndarray) -> float:
    signal = noise = 0.0
    rows = max(1, _SLAB * len(weight) // weight.size)
    for start in range(0, len(weight), rows):
        exact = weight[start : start + rows].astype(np.float64).reshape(-1)
        error = decoded[start : start + rows].reshape(-1) - exact
        signal, noise = signal + np.einsum("i,i", exact, exact), noise + np.einsum("i,i", error, error)
    return noise / signal if signal else 0.0


def substitute(program: Program, op: Any, build: Callable[[], ir.Value]) -> Any:
    """Puts the ops that `build` makes in a weight's place. Returns the last, which records the error."""
    with before(op):
        decoded = build()
    noise = _noise(program.array(decoded), program.array(op.output))
    write(decoded.owner, NOISE, noise + read(op, NOISE, 0.0))  # the errors of two calls are about independent
    replace(op.output, decoded)
    return decoded.owner


@dataclass(frozen=True)
class CompressWeights(Pass):
    name = "compress-weights"

    fake: bool = False  # store the decoded values as ordinary weights

    def __call__(self, program: Program) -> None:
        for op in float_weights(program):
            if plan := WeightPlan.of(op):
                compressed = substitute(program, op, partial(_encode, program, op, plan))
                if self.fake:
                    decompress(program, compressed)
