"""Float32 as it is, which only pruning makes smaller."""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
from torch_mlir import ir

from qpipe_dialect.packing import packed_size
from qpipe_passes.encodings.base import WOULD_GROW, Encoding, PruneOptions, WeightOptions, WeightPlan
from qpipe_passes.encodings.parts import Encoded, Parts, masked
from qpipe_passes.numerics.gptq import Feedback


class Plain(Encoding):
    name = "none"
    presets = MappingProxyType({"float": WeightOptions(name)})
    widths = (32,)
    compresses = quantizes = False

    def implied(self, asked: Mapping[str, object]) -> Mapping[str, object]:
        return {"prune": PruneOptions()} if asked.get("method") == self.name else {}

    def fit(self, plan: WeightPlan, weight: np.ndarray) -> WeightPlan | str:
        kept = plan.kept(weight)
        is_smaller = kept is not None and packed_size(kept.size, 1) + 4 * np.count_nonzero(kept) < weight.nbytes
        return plan if is_smaller else WOULD_GROW

    def encode(
        self, weight: np.ndarray, plan: WeightPlan, kept: np.ndarray | None, feedback: Feedback | None
    ) -> Encoded:
        return Encoded(masked(weight, kept).astype(np.float32, copy=False), kept)

    def decoding_ops(self, parts: Parts, plan: WeightPlan, encoded: Encoded) -> ir.Value:
        return parts.values("values", encoded, plan.bits)
