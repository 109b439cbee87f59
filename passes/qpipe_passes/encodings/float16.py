"""Stored as float16, and widened where it is read."""

from collections.abc import Callable
from types import MappingProxyType

import numpy as np
from torch_mlir import ir

from qpipe_dialect.weight_ops import Cast
from qpipe_passes.encodings.base import Encoding, WeightOptions, WeightPlan
from qpipe_passes.encodings.parts import Encoded, Parts, masked
from qpipe_passes.numerics.gptq import Feedback


class Float16(Encoding):
    name = "float16"
    presets = MappingProxyType({"fp16": WeightOptions(name)})
    widths = (16,)
    quantizes = False
    keeps_float16 = True

    def fit(self, plan: WeightPlan, weight: np.ndarray) -> WeightPlan | str:
        largest, limits = np.maximum(-weight.min(), weight.max()), np.finfo(np.float16)
        if largest > limits.max:
            return "its values would overflow float16"
        return "its values would underflow float16" if 0 < largest < limits.tiny else super().fit(plan, weight)

    def encode(
        self, weight: np.ndarray, plan: WeightPlan, kept: np.ndarray | None, feedback: Feedback | None
    ) -> Encoded:
        return Encoded(masked(weight, kept).astype(np.float16, copy=False), kept)

    def decoding_ops(self, parts: Parts, plan: WeightPlan, encoded: Encoded) -> ir.Value:
        return Cast(parts.values("float16", encoded, plan.bits), parts.type).output

    def describe(self, value: ir.Value, inner: Callable[[ir.Value], str]) -> str | None:
        return inner(op.input) if isinstance(op := value.owner, Cast) else None
