"""The rules of each op. A verifier raises `Error` with the rule that is broken."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect.attributes import read
from qpipe_dialect.blocks import block_counts
from qpipe_dialect.errors import Error
from qpipe_dialect.records import BINARY_STEPS, RESIDUAL_STEPS, STEP_NUMBERS, Quantization, Step, Window
from qpipe_dialect.tensors import Shape, dtype_of, shape_of, static_shape

MAX_INTEGER_DEPTH = (2**31 - 1) // (255 * 255)  # the longest sum of 8-bit products that int32 always holds


def _need(holds: object, rule: str) -> None:
    if not holds:
        raise Error(rule)


def _need_shape(value: ir.Value, shape: Shape, what: str) -> None:
    actual = shape_of(value)
    fits = len(actual) == len(shape) and all(a == b or None in (a, b) for a, b in zip(actual, shape, strict=True))
    _need(fits, f"{what} must have shape {list(shape)}, not {list(actual)}")


def _need_type(value: ir.Value, quantization: Any, what: str) -> None:
    """`value` holds the codes of a valid `quantization`, or float32 where there is none."""
    if quantization is not None:
        _need(isinstance(quantization, Quantization), "a quantization must be a #qpipe.quant")
        _need(quantization.dtype in ("int8", "uint8", "int16", "uint16"), "codes must be 8-bit or 16-bit integers")
        _need(np.finfo(np.float32).tiny <= quantization.scale < np.inf, "the scale must be positive and finite")
        low, high = quantization.limits
        _need(low <= quantization.zero_point <= high, f"the zero point must lie in {low}..{high}")
    dtype = quantization.dtype if quantization else "float32"
    _need(dtype_of(value) == dtype, f"{what} must be {dtype}, not {dtype_of(value)}")


def _whole_numbers(values: Sequence[Any], count: int, least: int) -> bool:
    return len(values) == count and all(isinstance(value, int) and value >= least for value in values)


def _weight(op: Any) -> None:
    static_shape(op.output)
    if (bits := read(op, "bits")) is not None:
        _need(bits in range(1, 8) and dtype_of(op.output).itemsize == 1, "only bytes are packed, into 1 to 7 bits")


def _quantize(op: Any) -> None:
    _need_type(op.input, None, "the input")
    _need_type(op.output, read(op, "quantization"), "the result")
    _need_shape(op.output, shape_of(op.input), "the result")


def _dequantize(op: Any) -> None:
    _need_type(op.input, read(op, "quantization"), "the input")
    _need_type(op.output, None, "the result")
    _need_shape(op.output, shape_of(op.input), "the result")


def _affine_dequantize(op: Any) -> None:
    shape, block = static_shape(op.codes), read(op, "block")
    _need(_whole_numbers(block, len(shape), 0), "block needs one size of 0 or more for each axis")
    _need(dtype_of(op.scale) in (np.float16, np.float32), "the scale must be float16 or float32")
    _need_shape(op.scale, block_counts(shape, block), "the scale")
    if op.zero_point is not None:
        _need(dtype_of(op.zero_point) == dtype_of(op.codes), "the zero point must have the type of the codes")
        _need_shape(op.zero_point, shape_of(op.scale), "the zero point")
    _need_type(op.output, None, "the result")
    _need_shape(op.output, shape, "the result")


def _gather(op: Any) -> None:
    _need(dtype_of(op.indices).kind == "i", "indices must be signed integers")
    _need(len(static_shape(op.table)) == 2, "the table must have two axes")
    _need_type(op.output, None, "the result")
    _need_shape(op.output, shape_of(op.indices) + shape_of(op.table)[1:], "the result")


def _epilogue(op: Any, vectors: Sequence[ir.Value] = (), residual: ir.Value | None = None) -> None:
    steps = read(op, "epilogue")
    for step in steps:
        _need(isinstance(step, Step) and step.kind in STEP_NUMBERS, f"a step must be one of {', '.join(STEP_NUMBERS)}")
        _need(len(step.numbers) == STEP_NUMBERS[step.kind], f"{step.kind} takes {STEP_NUMBERS[step.kind]} numbers")
    _need(all(step.kind != "quantize" for step in steps[:-1]), "only the last step may quantize")
    quantizes = steps and steps[-1].kind == "quantize"
    _need(not quantizes or steps[-1].quantization, "the quantize step needs a #qpipe.quant")
    _need_type(op.output, steps[-1].quantization if quantizes else None, "the result")
    residuals = [step for step in steps if step.kind in RESIDUAL_STEPS]
    count = sum(step.kind in BINARY_STEPS for step in steps) - len(residuals)
    _need(count == len(vectors), f"the epilogue takes {count} vectors, not {len(vectors)}")
    _need(len(residuals) == (residual is not None), "a residual operand needs exactly one step that takes it")
    coded = (step for step in steps if step.quantization)
    _need(all(step.kind in ("quantize", *RESIDUAL_STEPS) for step in coded), "this step takes no #qpipe.quant")
    for vector in vectors:
        _need_type(vector, None, "a vector")
        _need_shape(vector, shape_of(op.output)[-1:], "a vector")
    for step in residuals:
        _need_type(residual, step.quantization, "the residual")
        _need_shape(residual, shape_of(op.output), "the residual")


def _contraction(op: Any, depth: int, output_axis: int) -> None:
    quantization = read(op, "quantization")
    _need_type(op.input, quantization, "the input")
    _need_type(op.weight, None, "the weight")
    _epilogue(op, op.vectors, op.residual)
    if quantization:
        _need(dtype_of(op.input).itemsize == 1, "integer sums take 8-bit input")
        _need(has_integer_codes(op.weight, output_axis), "integer sums need affine weights with a scale per channel")
        _need(depth <= MAX_INTEGER_DEPTH, f"a sum of {depth} products could overflow int32")


def has_integer_codes(weight: ir.Value, output_axis: int) -> bool:
    """Whether a weight is affine codes whose scale is the same along each whole sum."""
    op = weight.owner
    if getattr(op, "OPERATION_NAME", None) != "qpipe.constexpr_affine_dequantize":
        return False
    uniform = all(count == 1 for axis, count in enumerate(shape_of(op.scale)) if axis != output_axis)
    return uniform and dtype_of(op.codes) in (np.int8, np.uint8)


def _matmul(op: Any) -> None:
    shape, transposed = static_shape(op.weight), read(op, "transposed", False)
    _need(len(shape) == 2, "the weight must have two axes")
    depth, columns = shape[::-1] if transposed else shape
    _need(shape_of(op.input)[-1:] == (depth,), f"the input's last axis must have length {depth}")
    _need_shape(op.output, (*shape_of(op.input)[:-1], columns), "the result")
    _contraction(op, depth, 0 if transposed else 1)


def _windowed_shape(shape: Shape, window: Window, channels: int | None) -> Shape:
    rank = len(shape) - 2
    positive = all(_whole_numbers(part, rank, 1) for part in (window.sizes, window.strides, window.dilations))
    _need(rank > 0 and positive, "the window needs a positive size, stride and dilation for each spatial axis")
    _need(_whole_numbers(window.before + window.after, 2 * rank, 0), "each spatial axis needs paddings of 0 or more")
    lengths = (
        None if length is None else (length - window.shrink(axis)) // window.strides[axis] + 1
        for axis, length in enumerate(shape[1:-1])
    )
    return (shape[0], *lengths, channels)


def _conv(op: Any) -> None:
    weight, window, groups = static_shape(op.weight), read(op, "window"), read(op, "groups")
    _need(len(weight) > 2 and weight[2:] == window.sizes, "the weight's spatial axes must match the window")
    _need(groups > 0 and weight[0] % groups == 0, "groups must divide the output channels")
    _need(shape_of(op.input)[-1:] == (weight[1] * groups,), f"the input must have {weight[1] * groups} channels, last")
    _need_shape(op.output, _windowed_shape(shape_of(op.input), window, weight[0]), "the result")
    _contraction(op, int(np.prod(weight[1:])), 0)


def _max_pool(op: Any) -> None:
    shape = shape_of(op.input)
    _need(shape and shape[-1], "the number of channels must be fixed")
    _need(dtype_of(op.output) == dtype_of(op.input), "the result must have the input's type")
    _need_shape(op.output, _windowed_shape(shape, read(op, "window"), shape[-1]), "the result")


def _layer_norm(op: Any) -> None:
    shape, quantization = shape_of(op.input), read(op, "quantization")
    _need(shape and shape[-1], "the last axis must be fixed")
    _need_type(op.input, None, "the input")
    for value, what in ((op.scale, "the scale"), (op.bias, "the bias")):
        _need_type(value, None, what)
        _need_shape(value, shape[-1:], what)
    _need(len(op.results) == 1 + bool(quantization), "there is one result, and a second with a quantization")
    for result, coding in zip(op.results, (None, quantization), strict=False):
        _need_type(result, coding, "the result")
        _need_shape(result, shape, "the result")


def _attention(op: Any) -> None:
    tensors, tokens_first = (op.query, op.key, op.value, op.output), read(op, "tokens_first")
    _need(len(tokens_first) == 4, "tokens_first needs an entry for the query, the key, the value and the result")
    _need(all(len(shape_of(value)) == 4 and shape_of(value)[3] for value in tensors), "four axes, the last one fixed")

    def arranged(shape: Shape, index: int) -> Shape:
        return (shape[0], shape[2], shape[1], shape[3]) if tokens_first[index] else shape

    batch, heads, queries, features = arranged(shape_of(op.query), 0)
    *_, keys, width = arranged(shape_of(op.value), 2)
    for index, sizes in enumerate(((queries, features), (keys, features), (keys, width), (queries, width))):
        _need_shape(tensors[index], arranged((batch, heads, *sizes), index), f"tensor {index}")
    for value in op.operands:
        _need_type(value, None, "each operand")
    if op.mask is not None:
        full = zip(shape_of(op.mask), (batch, heads, queries, keys), strict=False)
        _need_shape(op.mask, tuple(1 if size == 1 else wanted for size, wanted in full), "the mask")
        _need(len(shape_of(op.mask)) == 4, "the mask must have four axes")
    _epilogue(op)


VERIFIERS: dict[str, Callable[[Any], None]] = {
    "qpipe.weight": _weight,
    "qpipe.quantize": _quantize,
    "qpipe.dequantize": _dequantize,
    "qpipe.constexpr_affine_dequantize": _affine_dequantize,
    "qpipe.gather": _gather,
    "qpipe.matmul": _matmul,
    "qpipe.conv": _conv,
    "qpipe.max_pool": _max_pool,
    "qpipe.layer_norm": _layer_norm,
    "qpipe.attention": _attention,
}
