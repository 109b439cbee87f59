"""Small integers with a scale for each block, which the integer dot products multiply at any width from 2 to 8 bits."""

import functools
import math
from types import MappingProxyType

import numpy as np
from torch_mlir import ir

from qpipe_dialect.blocks import block_counts, spread
from qpipe_dialect.rules import need
from qpipe_dialect.tensors import tensor_type
from qpipe_dialect.weight_ops import BLOCK_RUN, AffineDequantize, LutToDense
from qpipe_passes.encodings.base import Encoding, WeightOptions, WeightPlan
from qpipe_passes.encodings.parts import Encoded, Parts, Readers
from qpipe_passes.numerics.gptq import Feedback
from qpipe_passes.numerics.levels import Levels

_shared = functools.cache(Levels)


def _levels(plan: WeightPlan) -> Levels:
    return _shared(plan.bits, plan.table == "uniform")


def _scales(weight: np.ndarray, plan: WeightPlan, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The codes of the blocks' scales, and the channels' scales, with the weight's axes."""
    summed = next((axis for axis, size in enumerate(plan.block) if size and axis != plan.output_axis), 0)
    axes = plan.output_axis, summed

    def matrix(values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values, axes, (0, 1)).reshape(weight.shape[axes[0]], -1)

    taps = weight.size // math.prod(weight.shape[axis] for axis in axes)
    run = min(plan.block[summed], weight.shape[summed]) * taps
    found = _levels(plan).scales(matrix(weight), run, None if importance is None else matrix(importance))
    codes, channels = (np.moveaxis(each.reshape(*each.shape, *[1] * (weight.ndim - 2)), (0, 1), axes) for each in found)
    return codes, channels


class Blocks(Encoding):
    name = "blocks"
    presets = MappingProxyType({})  # w4a8 has activations too
    widths = (2, 3, 4, 5, 6, 7, 8)
    repairs = True

    def check(self, options: WeightOptions) -> None:
        need(options.bits in self.widths, 'blocks have 2 to 8 bits. For 1, use method = "palettize".')
        need(options.table in ("kmeans", "uniform"), f'blocks have no {options.table} table. Use method = "palettize".')
        need(options.granularity in (None, "block"), 'blocks have a scale each. For fewer, use method = "affine".')
        need(not options.prune.is_on, 'blocks cannot be pruned. Use method = "affine".')

    def for_embeddings(self, options: WeightOptions) -> WeightOptions:
        return WeightOptions(
            self.name, "nearest" if options.rounding == "nearest" else "auto", min_size=options.min_size
        )

    def noise(self, plan: WeightPlan) -> float | None:
        return _levels(plan).noise

    def draft(self, options: WeightOptions, readers: Readers) -> WeightPlan:
        block = [0] * len(readers.shape)
        block[readers.output_axis], block[readers.input_axis] = 1, options.block_size or BLOCK_RUN
        return WeightPlan(self.name, options.bits, tuple(block), table=options.table, output_axis=readers.output_axis)

    def size(self, plan: WeightPlan, shape: tuple[int, ...]) -> int:
        table = 0 if _levels(plan).is_even else 2**plan.bits + 4
        scales = math.prod(block_counts(shape, plan.block)) + 4 * shape[plan.output_axis]
        return super().size(plan, shape) + scales + table

    def encode(
        self, weight: np.ndarray, plan: WeightPlan, kept: np.ndarray | None, feedback: Feedback | None
    ) -> Encoded:
        levels, (codes, channels) = _levels(plan), _scales(weight, plan, feedback.importance() if feedback else None)
        scales = spread(codes * channels, weight.shape, plan.block)
        if feedback:
            indices = feedback.scaled_indices(weight, scales, levels.values, levels.indices)
        else:
            indices = levels.indices(weight / scales)
        return Encoded(levels.values[indices] if levels.is_even else indices, scale=codes, channel_scale=channels)

    def decoding_ops(self, parts: Parts, plan: WeightPlan, encoded: Encoded) -> ir.Value:
        assert encoded.scale is not None and encoded.channel_scale is not None
        levels, rank = _levels(plan), len(parts.shape)

        def scaled(name: str, codes: np.ndarray, scale: np.ndarray) -> ir.Value:
            operands = parts.tensor(name, codes), parts.tensor(f"{name}_scale", scale)
            block = tuple(int(count > 1) for count in scale.shape)
            return AffineDequantize(*operands, None, block, tensor_type(codes.shape, np.float32)).output

        numbers = parts.values("codes" if levels.is_even else "indices", encoded, plan.bits)
        if not levels.is_even:
            table = scaled("table", levels.values.reshape(*[1] * rank, -1, 1), np.ones([1] * (rank + 2), np.float32))
            numbers = LutToDense(numbers, table, (0,) * rank, 0, parts.type).output
        scale = scaled("scale", encoded.scale, encoded.channel_scale)
        return AffineDequantize(numbers, scale, None, plan.block, parts.type).output
