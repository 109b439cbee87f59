"""NormalFloat (QLoRA; Dettmers et al. 2023): indices into one fixed table, with a scale for each block."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import NormalDist
from types import MappingProxyType

import numpy as np
from torch_mlir import ir

from qpipe_dialect.blocks import spread
from qpipe_dialect.rules import need
from qpipe_dialect.weight_ops import AffineDequantize, LutToDense, Weight
from qpipe_passes.encodings.affine import Affine
from qpipe_passes.encodings.base import Encoding, WeightOptions, WeightPlan
from qpipe_passes.encodings.parts import Encoded, Parts, Readers, masked
from qpipe_passes.numerics.affine import Codes, weight_parameters
from qpipe_passes.numerics.gptq import Feedback

BLOCK = 64
_ZERO = 7  # the index of 0
_TABLE_PART = "normal_float"
_TERNARY = Codes(bits=2)  # -1 to 1, like the table, so its scale is a block's largest magnitude


def _quantiles(count: int) -> np.ndarray:
    """Of the normal distribution above its median, evenly spaced in probability, and scaled to end at 1."""
    last = 1 - (1 / 30 + 1 / 32) / 2
    values = np.array([NormalDist().inv_cdf(share) for share in np.linspace(0.5, last, count + 1)[1:]])
    return values / values[-1]


TABLE = np.concatenate([-_quantiles(_ZERO)[::-1], [0], _quantiles(15 - _ZERO)]).astype(np.float32)
_MIDDLES = (TABLE[1:].astype(np.float64) + TABLE[:-1]) / 2


def _nearest(values: np.ndarray) -> np.ndarray:
    return sum((values > middle for middle in _MIDDLES), np.zeros(values.shape, np.uint8))


class NormalFloat(Encoding):
    name = "nf4"
    presets = MappingProxyType({"nf4": WeightOptions(name, bits=4)})
    widths = (4,)

    def implied(self, asked: Mapping[str, object]) -> Mapping[str, object]:
        return {"bits": 4} if asked.get("method") == self.name else {}

    def check(self, options: WeightOptions) -> None:
        need(options.bits == 4, f'nf4 has 4 bits. For {options.bits}, add method = "affine" or "palettize".')

    def draft(self, options: WeightOptions, readers: Readers) -> WeightPlan:
        in_blocks = replace(options, block_size=options.block_size or BLOCK)
        return WeightPlan(self.name, 4, Affine().draft(in_blocks, readers).block)

    def size(self, plan: WeightPlan, shape: tuple[int, ...]) -> int:
        return Affine().size(plan, shape) + TABLE.nbytes

    def encode(
        self, weight: np.ndarray, plan: WeightPlan, kept: np.ndarray | None, feedback: Feedback | None
    ) -> Encoded:
        scale, _ = weight_parameters(left := masked(weight, kept), plan.block, _TERNARY)
        scales = spread(scale, weight.shape, plan.block).astype(np.float32)
        indices = (
            feedback.scaled_indices(weight, scales, TABLE, _nearest, kept) if feedback else _nearest(left / scales)
        )
        return Encoded(indices if kept is None else (indices - _ZERO) % 16, kept, scale)

    def decoding_ops(self, parts: Parts, plan: WeightPlan, encoded: Encoded) -> ir.Value:
        assert encoded.scale is not None
        rank = len(parts.shape)
        entries = TABLE if encoded.kept is None else np.roll(TABLE, -_ZERO)  # what is pruned reads entry 0
        indices = parts.values("indices", encoded, plan.bits)
        table = parts.tensor(_TABLE_PART, entries.reshape(*(1,) * rank, -1, 1))
        values = LutToDense(indices, table, (0,) * rank, 0, parts.type).output
        return AffineDequantize(values, parts.tensor("scale", encoded.scale), None, plan.block, parts.type).output

    def describe(self, value: ir.Value, inner: Callable[[ir.Value], str]) -> str | None:
        return "NormalFloat" if isinstance(op := value.owner, Weight) and op.key.endswith(f".{_TABLE_PART}") else None
