"""Fuses a LayerNormalization of the last axis with the quantize that follows it."""

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import is_float32, shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, is_constant, node_name, only_user, replace, users
from qpipe_passes.program import Program


def _codes(value: ir.Value) -> tuple[ir.Value | None, list[ops.Quantize]]:
    """The factors of equalization, if there are any, and at most one quantize of the value."""
    for user in users(value):
        if isinstance(user, ops.Quantize):
            return None, [user]
        if isinstance(user, onnx_ops.Mul) and isinstance(closer := only_user(user.result), ops.Quantize):
            factors = user.other_than(value)
            if is_constant(factors) and shape_of(factors) == shape_of(value)[-1:]:
                return factors, [closer]
    return None, []


@dataclass(frozen=True)
class FuseLayerNorm(Pass):
    name = "fuse-layer-norm"

    def __call__(self, program: Program) -> None:
        for op in program.ops():
            if not isinstance(op, onnx_ops.LayerNormalization) or len(op.results) > 1 or not is_float32(op.result):
                continue
            shape, scale, bias = shape_of(op.input), op.scale, op.bias
            last_axis = op.axis % len(shape) == len(shape) - 1
            vectors = all(shape_of(value) == shape[-1:] for value in (scale, bias) if value is not None)
            if not (last_axis and shape[-1] and vectors):
                continue
            factors, closers = _codes(op.result)
            results = [op.result, *(closer.output for closer in closers)]
            with before(op):
                if bias is None:
                    bias = program.weight(f"{node_name(op)}.bias", np.zeros(shape[-1], np.float32))
                codes = closers[0].output.type if closers else None
                if factors is not None:  # a copy, since their own op may come later
                    factors = program.weight(f"{node_name(op)}.factors", program.array(factors))
                fused = ops.LayerNorm(op.input, scale, bias, op.epsilon, op.result.type, codes, factors=factors)
            fused.quantization = closers[0].quantization if closers else None
            for old, new in zip(results, fused.results, strict=True):
                replace(old, new)
