"""The ops of the `qpipe` dialect. `verifiers` holds their rules, and `reference` their meaning in NumPy."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext

from qpipe_dialect import verifiers
from qpipe_dialect.attributes import QuantizationAttr, WindowAttr, read
from qpipe_dialect.base import Op
from qpipe_dialect.records import BINARY_STEPS, RESIDUAL_STEPS
from qpipe_dialect.tensors import dtype_of
from qpipe_dialect.weight_ops import CONSTEXPR as CONSTEXPR
from qpipe_dialect.weight_ops import AffineDequantize as AffineDequantize
from qpipe_dialect.weight_ops import Weight as Weight

# The builders take an empty array for a missing one, so it has to be the default.
_STEPS = ext.attribute(default_factory=lambda: ir.ArrayAttr.get([]))


class WithExtras(Op):
    @property
    def extras(self) -> list[ir.Value]:
        """The operand of each binary step of the epilogue."""
        vectors = iter(self.vectors)
        steps = (step for step in read(self, "epilogue") if step.kind in BINARY_STEPS)
        return [self.residual if step.kind in RESIDUAL_STEPS else next(vectors) for step in steps]


class Contraction(WithExtras):
    @property
    def is_integer(self) -> bool:
        return dtype_of(self.input).kind != "f"

    @property
    def output_axis(self) -> int:
        """Of the weight."""
        return 1 if isinstance(self, MatMul) and not read(self, "transposed") else 0


class Quantize(Op, name="quantize"):
    """`clamp(round_half_even(input * (1 / scale)) + zero_point)`."""

    input: ext.Operand[Any]
    quantization: QuantizationAttr
    output: ext.Result[Any]

    check = verifiers.quantize


class Dequantize(Op, name="dequantize"):
    """`(input - zero_point) * scale`."""

    input: ext.Operand[Any]
    quantization: QuantizationAttr
    output: ext.Result[Any]

    check = verifiers.dequantize


class DynamicQuantize(Op, name="dynamic_quantize"):
    """Quantizes to uint8 by the range that the input has in this call, stretched to hold 0.

    The parameters have the input's first axes, and each covers the rest: one for each row, for each sample, or for all.
    """

    input: ext.Operand[Any]
    codes: ext.Result[Any]
    scale: ext.Result[Any]
    zero_point: ext.Result[Any]

    check = verifiers.dynamic_quantize


class DynamicDequantize(Op, name="dynamic_dequantize"):
    """`(codes - zero_point) * scale`, with the results of a `dynamic_quantize`."""

    codes: ext.Operand[Any]
    scale: ext.Operand[Any]
    zero_point: ext.Operand[Any]
    output: ext.Result[Any]

    check = verifiers.dynamic_dequantize


class Gather(Op, name="gather"):
    """Rows of a compressed table, of which only those that are read get decoded."""

    table: ext.Operand[Any]
    indices: ext.Operand[Any]
    output: ext.Result[Any]

    check = verifiers.gather


class MatMul(Contraction, name="matmul"):
    """`input[..., K]` times `weight[K, N]`, or `weight[N, K]` with the optional `transposed`; then the epilogue.

    With the optional `quantization`, or a run-time scale and zero point, the input holds codes, and the sums are
    exact in int32.
    The weight's encoding is the constexpr op that defines it.
    """

    input: ext.Operand[Any]
    weight: ext.Operand[Any]
    vectors: Sequence[ext.Operand[Any]]
    residual: ext.Operand[Any] | None
    output: ext.Result[Any]
    epilogue: ir.ArrayAttr = _STEPS
    input_scale: ext.Operand[Any] | None = None
    input_zero_point: ext.Operand[Any] | None = None

    check = verifiers.matmul


class Conv(Contraction, name="conv"):
    """A convolution of a channels-last input with `weight[N, C / groups, ...]`. Otherwise like `matmul`."""

    input: ext.Operand[Any]
    weight: ext.Operand[Any]
    vectors: Sequence[ext.Operand[Any]]
    residual: ext.Operand[Any] | None
    window: WindowAttr
    groups: ir.IntegerAttr
    output: ext.Result[Any]
    epilogue: ir.ArrayAttr = _STEPS
    input_scale: ext.Operand[Any] | None = None
    input_zero_point: ext.Operand[Any] | None = None

    check = verifiers.conv


class BatchMatMul(Op, name="batch_matmul"):
    """`left[..., M, K]` times `right[..., K, N]`, both codes that are computed at run time; then the epilogue."""

    left: ext.Operand[Any]
    right: ext.Operand[Any]
    left_quantization: QuantizationAttr
    right_quantization: QuantizationAttr
    output: ext.Result[Any]
    epilogue: ir.ArrayAttr = _STEPS

    check = verifiers.batch_matmul


class Elementwise(WithExtras, name="elementwise"):
    """An epilogue by itself, on floats or, with the optional `quantization`, on codes: a requantize or an add, say."""

    input: ext.Operand[Any]
    vectors: Sequence[ext.Operand[Any]]
    residual: ext.Operand[Any] | None
    output: ext.Result[Any]
    epilogue: ir.ArrayAttr = _STEPS

    check = verifiers.elementwise


class MaxPool(Op, name="max_pool"):
    """The largest value or code in each window of a channels-last input."""

    input: ext.Operand[Any]
    window: WindowAttr
    output: ext.Result[Any]

    check = verifiers.max_pool


class LayerNorm(Op, name="layer_norm"):
    """Normalizes the last axis. With the optional `quantization`, a second result holds the first one's codes.

    The optional `factors` multiply each channel on its way to those codes.
    """

    input: ext.Operand[Any]
    scale: ext.Operand[Any]
    bias: ext.Operand[Any]
    epsilon: ir.FloatAttr
    output: ext.Result[Any]
    codes: ext.Result[Any] | None
    factors: ext.Operand[Any] | None = None

    check = verifiers.layer_norm


class Attention(Op, name="attention"):
    """`softmax(query @ key.T * scale + mask) @ value` for each batch and head; then the epilogue.

    Query, key, value and output are [batch, head, token, feature], or [batch, token, head, feature] where their entry
    in `tokens_first` is true. The mask broadcasts to [batch, head, query, key].
    """

    query: ext.Operand[Any]
    key: ext.Operand[Any]
    value: ext.Operand[Any]
    mask: ext.Operand[Any] | None
    scale: ir.FloatAttr
    tokens_first: ir.ArrayAttr
    output: ext.Result[Any]
    epilogue: ir.ArrayAttr = _STEPS

    check = verifiers.attention
