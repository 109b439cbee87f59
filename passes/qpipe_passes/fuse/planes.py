"""A contraction of 16-bit codes as two of 8-bit codes: one of their high bytes, and one of their low bytes.

Each sum is exact in int32 on every target's int8 kernels, and they are added in float32. Both read one packed weight.
"""

from collections.abc import Callable
from itertools import takewhile

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import write
from qpipe_dialect.records import Quantization, Step
from qpipe_dialect.tensors import shape_of, tensor_type
from qpipe_passes.fuse.epilogues import Epilogue
from qpipe_passes.program import Program

LOW_BYTES = "qpipe.low_bytes"  # on the contraction that does only the second half of a layer's work

Contract = Callable[[ir.Value, Quantization, Epilogue, DTypeLike], ir.Value]


def _bytes(program: Program, codes: ir.Value, coding: Quantization) -> tuple[ir.Value, ir.Value]:
    """The high and the low byte of each code, counted from the lowest code. Every step is exact in float32."""
    shape, whole = shape_of(codes), Quantization(coding.dtype, 1.0, coding.limits[0])
    high_coding, kind = Quantization("uint8", 256.0, 0), tensor_type(shape, np.uint8)
    down, minus = (program.weight("planes", np.full(shape[-1] or 0, each, np.float32)) for each in (-127.5, -1))
    steps = [Step("add"), Step("quantize", quantization=high_coding)]
    high = ops.Elementwise(codes, [down], None, kind, epilogue=steps, quantization=whole).output
    steps = [Step("mul"), Step("add_residual", quantization=high_coding), Step("mul")]
    steps.append(Step("quantize", quantization=Quantization("uint8", 1.0, 0)))
    return high, ops.Elementwise(codes, [minus, minus], high, kind, epilogue=steps, quantization=whole).output


def in_planes(
    program: Program, contract: Contract, codes: ir.Value, coding: Quantization, epilogue: Epilogue, dtype: DTypeLike
) -> ir.Value:
    """The second contraction takes the first one's result as its residual, and an op has only one.

    So the first takes a residual that only linear steps come before, and any other goes to an op of its own.
    """
    (high, low), zero_points = _bytes(program, codes, coding), divmod(coding.zero_point - coding.limits[0], 256)
    steps, vectors, residual = epilogue
    linear = list(takewhile(lambda step: step.kind in ("add", "mul", "add_residual"), steps))
    kinds = [step.kind for step in linear if step.kind != "add_residual"]
    early = residual if len(kinds) < len(linear) else None
    first = contract(
        low, Quantization("uint8", coding.scale, zero_points[1]), (linear, vectors[: len(kinds)], early), "f4"
    )
    write(first.owner, LOW_BYTES, True)

    factors = [vector for kind, vector in zip(kinds, vectors, strict=False) if kind == "mul"]
    joining, rest = [Step("mul")] * len(factors) + [Step("add_residual")], steps[len(linear) :]
    high_coding, later = Quantization("uint8", 256 * coding.scale, zero_points[0]), vectors[len(kinds) :]
    if residual is None or early is not None:
        return contract(high, high_coding, (joining + rest, factors + later, first), dtype)
    total = contract(high, high_coding, (joining, factors, first), np.float32)
    return ops.Elementwise(total, later, residual, tensor_type(shape_of(total), dtype), epilogue=rest).output
