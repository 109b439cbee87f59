"""Fuses a LayerNormalization of the last axis with the quantize that follows it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, to_attribute, write
from qpipe_dialect.tensors import is_float32, shape_of
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, is_constant, kind, node_name, only_user, onnx_attribute, operand, replace, users
from qpipe_passes.program import Program


def _codes(value: ir.Value) -> tuple[ir.Value | None, list[Any]]:
    """The factors of equalization, if there are any, and at most one quantize of the value."""
    for user in users(value):
        if isinstance(user, ops.Quantize):
            return None, [user]
        if kind(user) == "Mul" and isinstance(closer := only_user(user.result), ops.Quantize):
            factors = user.operands[user.operands[0] == value]
            if is_constant(factors) and shape_of(factors) == shape_of(value)[-1:]:
                return factors, [closer]
    return None, []


@dataclass(frozen=True)
class FuseLayerNorm(Pass):
    name = "fuse-layer-norm"

    def __call__(self, program: Program) -> None:
        for op in program.ops():
            if kind(op) != "LayerNormalization" or len(op.results) > 1 or not is_float32(op.result):
                continue
            shape, scale, bias = shape_of(op.operands[0]), op.operands[1], operand(op, 2)
            last_axis = onnx_attribute(op, "axis", -1) % len(shape) == len(shape) - 1
            vectors = all(shape_of(value) == shape[-1:] for value in (scale, bias) if value is not None)
            if not (last_axis and shape[-1] and vectors):
                continue
            factors, closers = _codes(op.result)
            results = [op.result, *(closer.output for closer in closers)]
            with before(op):
                if bias is None:
                    bias = program.weight(f"{node_name(op)}.bias", np.zeros(shape[-1], np.float32))
                epsilon = to_attribute(onnx_attribute(op, "epsilon", 1e-5))
                codes = closers[0].output.type if closers else None
                if factors is not None:  # a copy, since their own op may come later
                    factors = program.weight(f"{node_name(op)}.factors", program.array(factors))
                fused = ops.LayerNorm(op.operands[0], scale, bias, epsilon, op.result.type, codes, factors=factors)
            write(fused, "quantization", read(closers[0], "quantization") if closers else None)
            for old, new in zip(results, fused.results, strict=True):
                replace(old, new)
