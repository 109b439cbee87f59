"""The ops of the `qpipe` dialect. `verifiers` holds their rules, and `reference` their meaning in NumPy."""

from collections.abc import Sequence

import numpy as np
from torch_mlir import ir

from qpipe_dialect import verifiers
from qpipe_dialect.base import Op, Operand, OptionalAttribute, Result
from qpipe_dialect.records import BINARY_STEPS, RESIDUAL_STEPS, Accumulation, Quantization, Step, Window
from qpipe_dialect.tensors import Shape, dtype_of, shape_of
from qpipe_dialect.weight_ops import CONSTEXPR as CONSTEXPR
from qpipe_dialect.weight_ops import AffineDequantize as AffineDequantize
from qpipe_dialect.weight_ops import Weight as Weight
from qpipe_dialect.weight_ops import depth_block, stored_numbers


class WithExtras(Op):
    input: Operand
    vectors: Sequence[Operand]
    residual: Operand | None
    output: Result
    epilogue: tuple[Step, ...]
    quantization = OptionalAttribute[Quantization | None]()  # of the input

    @property
    def extras(self) -> list[ir.Value]:
        """The operand of each binary step of the epilogue."""
        vectors, residual = iter(self.vectors), self.residual
        steps = (step for step in self.epilogue if step.kind in BINARY_STEPS)
        return [residual if residual is not None and step.kind in RESIDUAL_STEPS else next(vectors) for step in steps]


class Contraction(WithExtras):
    weight: Operand
    input_scale: Operand | None
    input_zero_point: Operand | None
    input_block = OptionalAttribute[int | None]()

    @property
    def is_integer(self) -> bool:
        """Whether the input holds codes."""
        return dtype_of(self.input).kind != "f"

    @property
    def accumulation(self) -> Accumulation:
        """It follows from the operands, so it is not stored."""
        numbers, block = stored_numbers(self.weight), depth_block(self.weight, self.output_axis)
        if self.input_block:
            return Accumulation("int8", *numbers, self.input_block, "int32")
        return Accumulation(dtype_of(self.input).name, *numbers, block, "int32" if self.is_integer else "float32")

    @property
    def output_axis(self) -> int:
        """Of the weight."""
        return 1 if isinstance(self, MatMul) and not self.transposed else 0


class Quantize(Op, name="quantize"):
    """`clamp(round_half_even(input * (1 / scale)) + zero_point)`."""

    input: Operand
    quantization: Quantization
    output: Result

    check = verifiers.quantize


class Dequantize(Op, name="dequantize"):
    """`(input - zero_point) * scale`."""

    input: Operand
    quantization: Quantization
    output: Result

    check = verifiers.dequantize


class DynamicQuantize(Op, name="dynamic_quantize"):
    """Quantizes to uint8 by the range that the input has in this call, stretched to hold 0.

    The parameters have the input's first axes, and each covers the rest: one for each row, for each sample, or for all.
    """

    input: Operand
    codes: Result
    scale: Result
    zero_point: Result

    check = verifiers.dynamic_quantize


class DynamicDequantize(Op, name="dynamic_dequantize"):
    """`(codes - zero_point) * scale`, with the results of a `dynamic_quantize`."""

    codes: Operand
    scale: Operand
    zero_point: Operand
    output: Result

    check = verifiers.dynamic_dequantize


class RoundBlocks(Op, name="round_blocks"):
    """Rounds to int8 codes and back, with a scale for each `block` values of the last axis. The last may be short.

    A scale is the block's largest magnitude in this call, times 1 / 127.
    """

    input: Operand
    block: int
    output: Result

    check = verifiers.round_blocks


class Gather(Op, name="gather"):
    """Rows of a compressed table, of which only those that are read get decoded."""

    table: Operand
    indices: Operand
    output: Result

    check = verifiers.gather


class MatMul(Contraction, name="matmul"):
    """`input[..., K]` times `weight[K, N]`, or `weight[N, K]` with the optional `transposed`; then the epilogue.

    With the optional `quantization`, or a run-time scale and zero point, the input holds codes, and the accumulator
    is an exact int32. The weight's encoding is the constexpr op that defines it.

    With the optional `input_block`, it reads floats and rounds them as `round_blocks` does. Kernels then sum each block
    in int32, and the scaled sums in float32.
    """

    input: Operand
    weight: Operand
    vectors: Sequence[Operand]
    residual: Operand | None
    output: Result
    epilogue: tuple[Step, ...] = ()
    input_scale: Operand | None = None
    input_zero_point: Operand | None = None
    transposed = OptionalAttribute(False)

    check = verifiers.matmul


class Conv(Contraction, name="conv"):
    """A convolution of a channels-last input with `weight[N, C / groups, ...]`. Otherwise like `matmul`."""

    input: Operand
    weight: Operand
    vectors: Sequence[Operand]
    residual: Operand | None
    window: Window
    groups: int
    output: Result
    epilogue: tuple[Step, ...] = ()
    input_scale: Operand | None = None
    input_zero_point: Operand | None = None

    check = verifiers.conv


class BatchMatMul(Op, name="batch_matmul"):
    """`left[..., M, K]` times `right[..., K, N]`, both codes that are computed at run time; then the epilogue."""

    left: Operand
    right: Operand
    left_quantization: Quantization
    right_quantization: Quantization
    output: Result
    epilogue: tuple[Step, ...] = ()

    check = verifiers.batch_matmul

    @property
    def accumulation(self) -> Accumulation:
        return Accumulation(dtype_of(self.left).name, *stored_numbers(self.right), 0, "int32")


class Elementwise(WithExtras, name="elementwise"):
    """An epilogue by itself, on floats or, with the optional `quantization`, on codes: a requantize or an add, say."""

    input: Operand
    vectors: Sequence[Operand]
    residual: Operand | None
    output: Result
    epilogue: tuple[Step, ...] = ()

    check = verifiers.elementwise


class MaxPool(Op, name="max_pool"):
    """The largest value or code in each window of a channels-last input."""

    input: Operand
    window: Window
    output: Result

    check = verifiers.max_pool


class LayerNorm(Op, name="layer_norm"):
    """Normalizes the last axis. With the optional `quantization`, a second result holds the first one's codes.

    The optional `factors` multiply each channel on its way to those codes. Unless it is `centered`, the mean stays,
    which makes it an RMS norm.
    """

    input: Operand
    scale: Operand
    bias: Operand
    epsilon: float
    output: Result
    codes: Result | None
    factors: Operand | None = None
    quantization = OptionalAttribute[Quantization | None]()
    centered = OptionalAttribute(True)

    check = verifiers.layer_norm


class Attention(Op, name="attention"):
    """`softmax(query @ key.T * scale + mask) @ value` for each batch and head; then the epilogue.

    Query, key, value and output are [batch, head, token, feature], or [batch, token, head, feature] where their entry
    in `tokens_first` is true. The mask broadcasts to [batch, head, query, key].
    """

    query: Operand
    key: Operand
    value: Operand
    mask: Operand | None
    scale: float
    tokens_first: tuple[bool, ...]
    output: Result
    epilogue: tuple[Step, ...] = ()

    check = verifiers.attention


class CausalAttention(Op, name="causal_attention"):
    """Each token attends to itself and those before it: the last `window` in all, unless that is 0.

    Tensors are [1, token, head * feature], and a head of the key and the value serves a run of the query's `heads`.
    `rotation` is empty, or the cosines and sines [1, token, feature / 2] by which the query and the key are turned:
    each feature in a head's first half pairs with the same one in its second.

    With a `cache` of earlier keys and values, the tokens go on from the first of `positions`, and the second result
    is that cache with theirs written into it. The order of its bytes is the lowering's own.
    """

    query: Operand
    key: Operand
    value: Operand
    rotation: Sequence[Operand]
    heads: int
    scale: float
    window: int
    output: Result
    updated: Result | None = None
    positions: Operand | None = None
    cache: Operand | None = None

    check = verifiers.causal_attention

    @property
    def features(self) -> int:
        return (shape_of(self.query)[2] or 0) // self.heads

    @property
    def key_heads(self) -> int:
        return (shape_of(self.key)[2] or 0) // self.features

    def cache_shape(self, dtype: np.dtype) -> Shape:
        """It has a key and a value for each token and head. In int8, each has a float32 scale."""
        return None, self.key_heads, 2, self.features + 4 * (dtype == np.int8)
