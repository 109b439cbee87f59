"""The ops of the `qpipe` dialect. `verifiers` holds their rules, and `reference` their meaning in NumPy.

IRDL has no optional attributes, so those that a docstring calls optional are plain attributes that the verifier checks.
"""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext

from qpipe_dialect import verifiers
from qpipe_dialect.attributes import Qpipe, QuantizationAttr, WindowAttr, read
from qpipe_dialect.errors import Error
from qpipe_dialect.records import BINARY_STEPS, RESIDUAL_STEPS

# The builders take an empty array for a missing one, so it has to be the default.
_STEPS = ext.attribute(default_factory=lambda: ir.ArrayAttr.get([]))


class Op(Qpipe.Operation, traits=[ext.Pure]):
    def verify_invariants(self) -> bool:
        try:
            verifiers.VERIFIERS[self.OPERATION_NAME](self)
        except Error as error:
            self.location.emit_error(f"'{self.OPERATION_NAME}' op: {error}")
            return False
        return True


class Contraction(Op):
    @property
    def extras(self) -> list[ir.Value]:
        """The operand of each binary step of the epilogue."""
        vectors = iter(self.vectors)
        steps = (step for step in read(self, "epilogue") if step.kind in BINARY_STEPS)
        return [self.residual if step.kind in RESIDUAL_STEPS else next(vectors) for step in steps]


class Weight(Op, name="weight"):
    """A tensor in the weight store. With the optional `bits`, the store holds it packed."""

    key: ir.StringAttr
    output: ext.Result[Any]


class Quantize(Op, name="quantize"):
    """`clamp(round_half_even(input * (1 / scale)) + zero_point)`."""

    input: ext.Operand[Any]
    quantization: QuantizationAttr
    output: ext.Result[Any]


class Dequantize(Op, name="dequantize"):
    """`(input - zero_point) * scale`."""

    input: ext.Operand[Any]
    quantization: QuantizationAttr
    output: ext.Result[Any]


class AffineDequantize(Op, name="constexpr_affine_dequantize"):
    """`(codes - zero_point) * scale`, with one scale for each block. A `block` of 0 spans its whole axis."""

    codes: ext.Operand[Any]
    scale: ext.Operand[Any]
    zero_point: ext.Operand[Any] | None
    block: ir.ArrayAttr
    output: ext.Result[Any]


class Gather(Op, name="gather"):
    """Rows of a compressed table, of which only those that are read get decoded."""

    table: ext.Operand[Any]
    indices: ext.Operand[Any]
    output: ext.Result[Any]


class MatMul(Contraction, name="matmul"):
    """`input[..., K]` times `weight[K, N]`, or `weight[N, K]` with the optional `transposed`; then the epilogue.

    With the optional `quantization`, the input holds codes, and the sums are exact in int32.
    The weight's encoding is the constexpr op that defines it.
    """

    input: ext.Operand[Any]
    weight: ext.Operand[Any]
    vectors: Sequence[ext.Operand[Any]]
    residual: ext.Operand[Any] | None
    output: ext.Result[Any]
    epilogue: ir.ArrayAttr = _STEPS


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


class MaxPool(Op, name="max_pool"):
    """The largest value or code in each window of a channels-last input."""

    input: ext.Operand[Any]
    window: WindowAttr
    output: ext.Result[Any]


class LayerNorm(Op, name="layer_norm"):
    """Normalizes the last axis. With the optional `quantization`, a second result holds the first one's codes."""

    input: ext.Operand[Any]
    scale: ext.Operand[Any]
    bias: ext.Operand[Any]
    epsilon: ir.FloatAttr
    output: ext.Result[Any]
    codes: ext.Result[Any] | None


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


CONSTEXPR = (AffineDequantize,)
