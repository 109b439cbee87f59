"""Fuses a LayerNormalization or an RMS norm of the last axis with the quantize that follows it."""

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import is_float32, shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, is_constant, node_name, only_user, producer, replace, users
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
class _Norm:
    input: ir.Value
    scale: ir.Value
    bias: ir.Value | None
    epsilon: float
    centered: bool


def _layer_norm(op: ir.OpView) -> _Norm | None:
    if not isinstance(op, onnx_ops.LayerNormalization) or len(op.results) > 1:
        return None
    return (
        _Norm(op.input, op.scale, op.bias, op.epsilon, True) if op.axis in (-1, len(shape_of(op.input)) - 1) else None
    )


def _rms_norm(program: Program, op: ir.OpView) -> _Norm | None:
    """`x / sqrt(mean(x * x) + epsilon) * scale`."""
    if not isinstance(op, onnx_ops.Mul) or not isinstance(division := producer(op.left), onnx_ops.Div):
        return None
    x, root = division.left, producer(division.right)
    add = producer(root.input) if isinstance(root, onnx_ops.Sqrt) else None
    if not isinstance(add, onnx_ops.Add) or not isinstance(mean := producer(add.left), onnx_ops.ReduceMean):
        return None
    square, epsilon = producer(mean.input), program.scalar(add.right)
    is_square = isinstance(square, onnx_ops.Mul) and square.left == square.right == x
    along_rows = mean.keepdims and program.scalar(mean.axes) in (-1, len(shape_of(x)) - 1)
    if not (is_square and along_rows and op.result.type == x.type) or epsilon is None:
        return None
    return _Norm(x, op.right, None, epsilon, False)


@dataclass(frozen=True)
class FuseLayerNorm(Pass):
    name = "fuse-layer-norm"

    def __call__(self, program: Program) -> None:
        for op in program.all_ops():
            if not (norm := _layer_norm(op) or _rms_norm(program, op)) or not is_float32(op.result):
                continue
            shape, scale, bias = shape_of(norm.input), norm.scale, norm.bias
            if not (shape[-1] and all(shape_of(value) == shape[-1:] for value in (scale, bias) if value is not None)):
                continue
            factors, closers = _codes(op.result)
            results = [op.result, *(closer.output for closer in closers)]
            with before(op):
                if bias is None:
                    bias = program.weight(f"{node_name(op)}.bias", np.zeros(shape[-1], np.float32))
                codes = closers[0].output.type if closers else None
                if factors is not None:  # a copy, since their own op may come later
                    factors = program.weight(f"{node_name(op)}.factors", program.array(factors))
                fused = ops.LayerNorm(norm.input, scale, bias, norm.epsilon, op.result.type, codes, factors=factors)
            fused.quantization, fused.centered = closers[0].quantization if closers else None, norm.centered
            for old, new in zip(results, fused.results, strict=True):
                replace(old, new)
