"""What the encodings share whose values are indices into one fixed table, times a scale."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np
from torch_mlir import ir

from qpipe_dialect.blocks import spread
from qpipe_dialect.rules import need
from qpipe_dialect.weight_ops import AffineDequantize, LutToDense, Weight
from qpipe_passes.encodings.affine import Affine
from qpipe_passes.encodings.base import Encoding, WeightOptions, WeightPlan
from qpipe_passes.encodings.parts import Encoded, Parts, Readers, masked
from qpipe_passes.numerics.gptq import Feedback


class FixedTable(Encoding):
    table: ClassVar[np.ndarray]
    zero: ClassVar[int] = 0  # the index of 0
    block_size: ClassVar[int | None] = None  # by default. Without one, each channel has a scale
    part: ClassVar[str]  # ends the table's key in the store
    words: ClassVar[str]  # for `inspect`

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The index of each value's entry."""
        raise NotImplementedError

    def scales(self, weight: np.ndarray, plan: WeightPlan) -> np.ndarray:
        raise NotImplementedError

    def implied(self, asked: Mapping[str, object]) -> Mapping[str, object]:
        return {"bits": self.widths[0]} if asked.get("method") == self.name else {}

    def check(self, options: WeightOptions) -> None:
        remedy = f'For {options.bits}, add method = "affine" or "palettize".'
        need(options.bits in self.widths, f"{self.name} has {self.widths[0]} bits. {remedy}")

    def draft(self, options: WeightOptions, readers: Readers) -> WeightPlan:
        in_blocks = replace(options, block_size=options.block_size or self.block_size)
        return WeightPlan(self.name, self.widths[0], Affine().draft(in_blocks, readers).block)

    def size(self, plan: WeightPlan, shape: tuple[int, ...]) -> int:
        return Affine().size(plan, shape) + self.table.nbytes

    def encode(
        self, weight: np.ndarray, plan: WeightPlan, kept: np.ndarray | None, feedback: Feedback | None
    ) -> Encoded:
        scale = self.scales(left := masked(weight, kept), plan)
        scales = spread(scale, weight.shape, plan.block).astype(np.float32)
        if feedback:
            indices = feedback.scaled_indices(weight, scales, self.table, self.nearest, kept)
        else:
            indices = self.nearest(left / scales)
        if kept is not None:  # what is pruned reads entry 0
            indices = ((indices.astype(np.int16) - self.zero) % len(self.table) * kept).astype(np.uint8)
        return Encoded(indices, kept, scale)

    def decoding_ops(self, parts: Parts, plan: WeightPlan, encoded: Encoded) -> ir.Value:
        assert encoded.scale is not None
        rank, entries = len(parts.shape), self.table if encoded.kept is None else np.roll(self.table, -self.zero)
        indices = parts.values("indices", encoded, plan.bits)
        table = parts.tensor(self.part, entries.reshape(*(1,) * rank, -1, 1))
        values = LutToDense(indices, table, (0,) * rank, 0, parts.type).output
        return AffineDequantize(values, parts.tensor("scale", encoded.scale), None, plan.block, parts.type).output

    def describe(self, value: ir.Value, inner: Callable[[ir.Value], str]) -> str | None:
        return self.words if isinstance(op := value.owner, Weight) and op.key.endswith(f".{self.part}") else None
