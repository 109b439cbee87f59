"""Integer codes with a scale and a zero point, for the tensor, each channel or each block."""

import math
from collections.abc import Callable
from types import MappingProxyType

import numpy as np
from torch_mlir import ir

from qpipe_dialect.blocks import block_counts
from qpipe_dialect.packing import packed_size
from qpipe_dialect.rules import need
from qpipe_dialect.tensors import dtype_of, static_shape
from qpipe_dialect.weight_ops import AffineDequantize, SparseToDense
from qpipe_passes.encodings.base import Encoding, WeightOptions, WeightPlan
from qpipe_passes.encodings.parts import Encoded, Parts, Readers, extent, masked
from qpipe_passes.numerics.affine import Codes, encode, weight_parameters
from qpipe_passes.numerics.gptq import Feedback
from qpipe_passes.numerics.palettes import TABLE_BITS

BLOCK = 32


class Affine(Encoding):
    name = "affine"
    presets = MappingProxyType(
        {"w8": WeightOptions(name), "w4": WeightOptions(name, bits=4, granularity="block", symmetric=False, spare=0.2)}
    )
    widths = (2, 4, 8)
    takes_smoothing = True

    def check(self, options: WeightOptions) -> None:
        bits, other = options.bits, "palettize" if options.bits in TABLE_BITS else "blocks"
        need(bits in self.widths, f'affine codes have 2, 4 or 8 bits. For {bits}, use method = "{other}".')

    def picks_blocks(self, options: WeightOptions) -> bool:
        return options.granularity is None

    def draft(self, options: WeightOptions, readers: Readers) -> WeightPlan:
        block, size = [0] * len(readers.shape), options.block_size or BLOCK
        granularity = options.granularity or ("block" if options.block_size or readers.look_up else "channel")
        if granularity == "channel" and not readers.agree:
            readers.notice("has one scale, since its readers disagree on the channel axis")
        elif granularity != "tensor":
            block[readers.output_axis] = 1
        if granularity == "block" and size < readers.shape[readers.input_axis]:
            block[readers.input_axis] = size
        return WeightPlan(self.name, options.bits, tuple(block), options.symmetric, options.signed)

    def size(self, plan: WeightPlan, shape: tuple[int, ...]) -> int:
        blocks = math.prod(block_counts(shape, plan.block))
        zero_points = 0 if plan.symmetric and plan.signed else packed_size(blocks, plan.bits)
        return super().size(plan, shape) + 4 * blocks + zero_points

    def is_integer(self, plan: WeightPlan, output_axis: int) -> bool:
        return True

    def encode(
        self, weight: np.ndarray, plan: WeightPlan, kept: np.ndarray | None, feedback: Feedback | None
    ) -> Encoded:
        codes, importance = Codes(plan.bits, plan.signed, plan.symmetric), feedback.importance() if feedback else None
        scale, zero_point = weight_parameters(masked(weight, kept), plan.block, codes, importance)
        if feedback:
            return Encoded(feedback.codes(weight, scale, zero_point, plan.block, codes, kept), kept, scale, zero_point)
        return Encoded(encode(masked(weight, kept), scale, zero_point, plan.block, codes), kept, scale, zero_point)

    def decoding_ops(self, parts: Parts, plan: WeightPlan, encoded: Encoded) -> ir.Value:
        assert encoded.scale is not None and encoded.zero_point is not None
        codes, scale = parts.values("codes", encoded, plan.bits), parts.tensor("scale", encoded.scale)
        zero_point = mask = None
        if encoded.zero_point.any():
            zero_point = parts.tensor("zero_point", encoded.zero_point, plan.bits)
            mask = codes.owner.mask if isinstance(codes.owner, SparseToDense) else None
        return AffineDequantize(codes, scale, zero_point, plan.block, parts.type, mask=mask).output

    def describe(self, value: ir.Value, inner: Callable[[ir.Value], str]) -> str | None:
        if not isinstance(op := value.owner, AffineDequantize) or dtype_of(op.codes).kind == "f":
            return None
        zero_points = "" if op.zero_point is None else " with zero points"
        return f"{inner(op.codes)}{zero_points} {extent(op.block, static_shape(value))}"
