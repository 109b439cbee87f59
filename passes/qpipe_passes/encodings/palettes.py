"""Indices into tables that are fitted to each group of output channels."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType

import numpy as np
from torch_mlir import ir

from qpipe_dialect.blocks import block_counts, reduce_blocks
from qpipe_dialect.packing import packed_size
from qpipe_dialect.rules import need
from qpipe_dialect.tensors import dtype_of, static_shape, tensor_type
from qpipe_dialect.weight_ops import AffineDequantize, LutToDense, SparseToDense
from qpipe_passes.encodings.base import Encoding, WeightOptions, WeightPlan
from qpipe_passes.encodings.parts import Encoded, Parts, Readers, extent, masked
from qpipe_passes.numerics.gptq import Feedback
from qpipe_passes.numerics.palettes import TABLE_BITS, Tables, make_tables, nearest_indices, palettize_with, unique_bits

_EXACT = ("unique", "custom")  # tables that are stored as they are found


def _channel_block(plan: WeightPlan) -> tuple[int, ...]:
    return tuple(int(axis == plan.output_axis) for axis in range(len(plan.block)))


def _table(parts: Parts, plan: WeightPlan, tables: Tables) -> ir.Value:
    groups = block_counts(parts.shape, plan.block)
    entries = tables.entries.reshape(groups + tables.entries.shape[1:])
    table = parts.tensor("table", entries)
    if tables.scales is None:
        return table
    scales = parts.tensor("table_scale", tables.scales.reshape(*groups, 1, 1))
    block = (*(int(count > 1) for count in groups), 0, 0)
    return AffineDequantize(table, scales, None, block, tensor_type(entries.shape, np.float32)).output


class Palettes(Encoding):
    name = "palettize"
    presets = MappingProxyType(
        {
            "lut4": WeightOptions(name, bits=4, channel_scales=True),
            "lut6": WeightOptions(name, bits=6, channel_scales=True),
        }
    )
    widths = TABLE_BITS
    keys = frozenset({"table", "channel_scales", "vector_size", "int8_table"})

    def implied(self, asked: Mapping[str, object]) -> Mapping[str, object]:
        return {"channel_scales": False} if asked.get("table") in _EXACT else {}

    def check(self, options: WeightOptions) -> None:
        table, vectors = options.table, options.vector_size > 1
        need(options.bits in self.widths, f'no table has {options.bits} bits. Use method = "blocks".')
        need(table != "custom" or options.function, 'table = "custom" needs a function. Give one through the API.')
        need(table != "uniform" or not vectors, 'a uniform table cannot hold vectors. Use table = "kmeans".')
        need(options.table_group % options.vector_size == 0, "vector_size must divide a table's channels (block_size).")
        if table in _EXACT:
            exact = not (options.channel_scales or options.int8_table)
            need(exact, f"a {table} table is stored as it is. Leave out channel_scales and int8_table.")
            need(options.rounding != "gptq", f'a {table} table rounds nothing. Leave out rounding = "gptq".')
        if options.prune.is_on:
            need(table != "custom" and not vectors, "custom and vector tables cannot be pruned. Leave one out.")
            need(options.bits > 1, "pruning takes a table entry for 0. Give 2 bits or more.")

    def takes_gptq(self, options: WeightOptions) -> bool:
        return options.table not in _EXACT

    def is_slow(self, options: WeightOptions) -> bool:
        return True

    def draft(self, options: WeightOptions, readers: Readers) -> WeightPlan:
        axis, block = readers.output_axis, [0] * len(readers.shape)
        block[axis] = options.table_group if options.table_group < readers.shape[axis] else 0
        own = {key: getattr(options, key) for key in self.keys}
        return WeightPlan(self.name, options.bits, tuple(block), output_axis=axis, **own)

    def fit(self, plan: WeightPlan, weight: np.ndarray) -> WeightPlan | str:
        if plan.table == "unique":
            kept = plan.kept(weight)
            bits = unique_bits(weight if kept is None else weight * kept, plan.grouping, pruned=kept is not None)
            if not bits or bits > plan.bits:
                return f"it has more than {2**plan.bits} distinct values"
            plan = replace(plan, bits=bits)
        return plan if plan.table == "custom" else super().fit(plan, weight)  # a function chooses its own bits

    def size(self, plan: WeightPlan, shape: tuple[int, ...]) -> int:
        channels, entries = shape[plan.output_axis], 2**plan.bits * plan.vector_size
        indices = packed_size(math.prod(shape) // channels * -(-channels // plan.vector_size), plan.bits)
        tables = math.prod(block_counts(shape, plan.block)) * (entries + 4 if plan.int8_table else 4 * entries)
        return indices + tables + 4 * channels * plan.channel_scales

    def is_integer(self, plan: WeightPlan, output_axis: int) -> bool:
        return plan.int8_table and (not plan.channel_scales or plan.output_axis == output_axis)

    def is_lossless(self, plan: WeightPlan) -> bool:
        return plan.table == "unique"

    def encode(
        self, weight: np.ndarray, plan: WeightPlan, kept: np.ndarray | None, feedback: Feedback | None
    ) -> Encoded:
        scale, grouping = None, plan.grouping
        if plan.channel_scales:
            scale = reduce_blocks(np.maximum, np.abs(weight), _channel_block(plan))
            scale = np.maximum(scale, np.finfo(np.float32).tiny)
            weight = weight / scale
        left, pruned, importance = masked(weight, kept), kept is not None, feedback.importance() if feedback else None
        tables = make_tables(left, grouping, plan.table, plan.bits, importance, pruned=pruned, int8=plan.int8_table)
        if feedback:
            of_vectors = tables.decoded()[grouping.table_numbers(weight.shape)]
            return Encoded(feedback.indices(weight, of_vectors, plan.output_axis, kept), kept, scale, tables=tables)
        return Encoded(nearest_indices(left, grouping, tables, pruned=pruned), kept, scale, tables=tables)

    def encode_at_once(
        self, weight: np.ndarray, plan: WeightPlan, options: WeightOptions
    ) -> tuple[WeightPlan, Encoded] | None:
        if plan.table != "custom" or options.function is None:
            return None
        indices, tables = palettize_with(options.function, weight, plan.grouping)
        return replace(plan, bits=tables.entries.shape[1].bit_length() - 1), Encoded(indices, tables=tables)

    def decoding_ops(self, parts: Parts, plan: WeightPlan, encoded: Encoded) -> ir.Value:
        assert encoded.tables is not None
        indices, table = parts.values("indices", encoded, plan.bits), _table(parts, plan, encoded.tables)
        values = LutToDense(indices, table, plan.block, plan.output_axis, parts.type).output
        if encoded.scale is None:
            return values
        scale = parts.tensor("scale", encoded.scale)
        return AffineDequantize(values, scale, None, _channel_block(plan), parts.type).output

    def describe(self, value: ir.Value, inner: Callable[[ir.Value], str]) -> str | None:
        match op := value.owner:
            case AffineDequantize() if dtype_of(op.codes).kind == "f":
                return f"{inner(op.codes)}, scaled {extent(op.block, static_shape(value))}"
            case LutToDense():
                sparse = "sparse " * isinstance(op.indices.owner, SparseToDense)
                entries = inner(op.table.owner.codes if isinstance(op.table.owner, AffineDequantize) else op.table)
                vectors = f" x {op.vector_length}" * (op.vector_length > 1)
                shared = extent(op.block, static_shape(value))
                return f"{sparse}{op.bits}-bit table of {entries}{vectors} {shared}"
        return None
