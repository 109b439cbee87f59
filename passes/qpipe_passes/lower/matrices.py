"""A contraction's weight as the numbers that it multiplies. There is a class for each kind of accumulation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.errors import Error
from qpipe_dialect.records import Accumulation, Step
from qpipe_dialect.tensors import static_shape
from qpipe_dialect.weight_ops import integer_parts
from qpipe_passes.graph import node_name, producer
from qpipe_passes.lower.contraction import Contraction, Matrix, as_type
from qpipe_passes.lower.epilogue import ADD_ROW_SUMS, ADD_ROW_ZERO_POINTS, MUL_ROW_SCALES, TO_FLOAT
from qpipe_passes.lower.expr import Expr, unravel
from qpipe_passes.lower.functions import ROUNDER
from qpipe_passes.lower.portable.constants import reader
from qpipe_passes.lower.portable.quantization import round_blocks
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, elementwise

BYTES = ("int8", "uint8")

Element = Callable[[Expr, Expr, Expr], Expr]  # of a group, a column and a step along the depth
Epilogue = tuple[tuple[Step, ...], tuple[Tensor, ...]]  # steps, and the extra operands that they take


@dataclass(frozen=True)
class Weights(Matrix, ABC):
    dtype: ClassVar[np.dtype]  # of the numbers
    total_type: ClassVar[np.dtype] = np.dtype(np.float32)  # of what the epilogue starts from

    lowering: Lowering
    accumulation: Accumulation

    @staticmethod
    @abstractmethod
    def serves(accumulation: Accumulation) -> bool: ...

    @classmethod
    def of(cls, lowering: Lowering, op: ops.Contraction, accumulation: Accumulation) -> Self:
        return cls(op, lowering, accumulation)

    def array(self, value: ir.Value) -> np.ndarray:
        return self.lowering.program.array(value)

    @property
    @abstractmethod
    def is_stored_plainly(self) -> bool:
        """Whether the weight is stored just as it is multiplied, so that packing it makes it no larger."""

    @property
    @abstractmethod
    def numbers(self) -> np.ndarray:
        """[group, column, depth]."""

    @property
    def shifts(self) -> np.ndarray | None:
        """What was taken off each [group, column], to make its numbers fit their type."""
        return None

    def unshifted(self) -> Self:
        """With wider numbers, if they need that to do without shifts."""
        return self

    def element(self) -> Element:
        """Decodes one of the numbers from the weight as it is stored. It is slow, and it works for every encoding."""
        shape, weight = static_shape(self.op.weight), reader(self.lowering, self.op.weight)

        def element(group: Expr, column: Expr, step: Expr) -> Expr:
            if isinstance(self.op, ops.MatMul):
                return weight((column, step) if self.op.transposed else (step, column))
            *tap, channel = unravel(step, (*shape[2:], shape[1]))
            return weight((group * self.columns + column, channel, *tap))

        return element

    def parameter(self) -> Tensor:
        """The numbers, for the portable lowering."""
        return self.lowering.parameter(self.numbers)

    def rows(self, source: Tensor) -> Tensor:
        """The input in the type of the numbers, for the portable lowering."""
        return source

    def scaling(self, contraction: Contraction) -> Epilogue:
        """From the accumulators to the op's result, for a kernel that takes the zero point off the input itself."""
        return contraction.steps, contraction.extras

    def epilogue(self, contraction: Contraction, zero_point: int) -> Epilogue:
        """The same for a kernel that multiplies the input as it is, which has this fixed `zero_point`."""
        return self.scaling(contraction)


@dataclass(frozen=True)
class FloatWeights(Weights):
    dtype = np.dtype(np.float32)

    @staticmethod
    def serves(accumulation: Accumulation) -> bool:
        return accumulation.accumulator == "float32"

    @property
    def is_stored_plainly(self) -> bool:
        return not isinstance(producer(self.op.weight), ops.CONSTEXPR)

    @property
    def numbers(self) -> np.ndarray:
        return self.arrange(self.array(self.op.weight))


@dataclass(frozen=True)
class Int8Weights(Weights):
    """Less their zero point, the weights are `codes + offsets`: an offset makes a channel fit int8."""

    dtype, total_type = np.dtype(np.int8), np.dtype(np.int32)

    codes: np.ndarray
    offsets: np.ndarray
    scales: np.ndarray

    @staticmethod
    def serves(accumulation: Accumulation) -> bool:
        return accumulation.accumulator == "int32" and accumulation.input in BYTES and not accumulation.block

    @classmethod
    def of(cls, lowering: Lowering, op: ops.Contraction, accumulation: Accumulation) -> Self:
        weight, scales = integer_parts(op.weight, op.output_axis, lowering.program.array)
        weight = Matrix(op).arrange(weight)
        low, high = weight.min(-1).astype(np.int32), weight.max(-1).astype(np.int32)
        offsets = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
        codes = weight - offsets[..., None] if offsets.any() else weight
        return cls(op, lowering, accumulation, codes.astype(np.int8, copy=False), offsets, scales)

    @property
    def is_stored_plainly(self) -> bool:
        op = producer(self.op.weight)
        is_direct = isinstance(op, ops.AffineDequantize) and not isinstance(producer(op.codes), ops.CONSTEXPR)
        return is_direct and self.accumulation.weight_bits == 8

    @property
    def numbers(self) -> np.ndarray:
        return self.codes

    @property
    def shifts(self) -> np.ndarray | None:
        return self.offsets if self.offsets.any() else None

    def unshifted(self) -> Self:
        if self.shifts is None:
            return self
        whole = (self.codes + self.offsets[..., None]).astype(np.int16)
        return replace(self, codes=whole, offsets=np.zeros_like(self.offsets))

    def element(self) -> Element:
        # A value is a small integer times its channel's scale, so dividing and rounding gives that integer exactly.
        value, reciprocals = super().element(), self.lowering.parameter(1 / self.scales.reshape(self.offsets.shape))
        shifts = None if self.shifts is None else self.lowering.parameter(self.shifts)

        def element(group: Expr, column: Expr, step: Expr) -> Expr:
            code = (value(group, column, step) * reciprocals[group, column] + ROUNDER).view(np.int32)
            return (code if shifts is None else code - shifts[group, column]).astype(np.int8)

        return element

    def parameter(self) -> Tensor:
        return self.lowering.packed(self.codes)

    def rows(self, source: Tensor) -> Tensor:
        return elementwise([source], np.int8, lambda codes: as_type(codes, np.int8))

    def scaling(self, contraction: Contraction) -> Epilogue:
        steps = (TO_FLOAT, *[MUL_ROW_SCALES] * bool(contraction.run_time), Step("mul"), *contraction.steps)
        scales = self.scales * np.float32(contraction.quantization.scale if contraction.quantization else 1)
        return steps, (self.lowering.parameter(scales), *contraction.extras)

    def epilogue(self, contraction: Contraction, zero_point: int) -> Epilogue:
        totals = self.codes.sum(-1, np.int32) + self.offsets * self.depth
        corrections = {Step("add"): -zero_point * totals, ADD_ROW_SUMS: self.offsets}
        corrections = {step: vector for step, vector in corrections.items() if vector.any()}
        if contraction.run_time:
            corrections[ADD_ROW_ZERO_POINTS] = -totals
        steps, extras = self.scaling(contraction)
        vectors = [self.lowering.parameter(each.reshape(-1)) for each in corrections.values()]
        return (*corrections, *steps), (*vectors, *extras)


@dataclass(frozen=True)
class BlockWeights(FloatWeights):
    """Both operands have a scale for each block. The portable lowering multiplies the scaled values, in float32."""

    @staticmethod
    def serves(accumulation: Accumulation) -> bool:
        return accumulation.accumulator == "int32" and accumulation.input == "int8" and accumulation.block > 0

    def rows(self, source: Tensor) -> Tensor:
        return round_blocks(source, self.accumulation.block)


_KINDS: tuple[type[Weights], ...] = (FloatWeights, Int8Weights, BlockWeights)


def weights_of(lowering: Lowering, op: ops.Contraction, accumulation: Accumulation | None = None) -> Weights:
    """`accumulation` is the op's own, unless a kernel takes a cast of the input in."""
    accumulation = accumulation or op.accumulation
    for kind in _KINDS:
        if kind.serves(accumulation):
            return kind.of(lowering, op, accumulation)
    raise Error(f"{node_name(op)} has no lowering for {accumulation}. Leave it out in the recipe.")
