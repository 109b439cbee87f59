"""Microkernels: the inner loops of a contraction. Each backend lists its own, and they are asked in that order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.records import Accumulation, Step
from qpipe_passes import onnx_ops
from qpipe_passes.graph import ORIGINAL, is_constant, users
from qpipe_passes.lower.expr import Expr, Index, index, minimum, product
from qpipe_passes.lower.matrices import Epilogue, Weights
from qpipe_passes.lower.portable.constants import gather_rows
from qpipe_passes.lower.size_checks import check_rows
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor
from qpipe_passes.op_table import weight_axes

SHARED = "a Gather shares it"


class Decoder(Protocol):
    def element(self, tensors: Sequence[Tensor], column: Index, step: Index) -> Expr:
        """One float weight from the packed arrays, for a Gather that shares them."""


Machine = TypeVar("Machine")  # an instruction set or a GPU architecture
Layout = TypeVar("Layout", bound=Decoder)  # the order of packed weights, with their tile and the code that decodes them


@dataclass(frozen=True)
class Packed(Generic[Layout]):
    layout: Layout
    arrays: list[np.ndarray]
    scales: np.ndarray | None = None  # of each channel, left for the epilogue

    def scaled(self, lowering: Lowering, epilogue: Epilogue) -> Epilogue:
        if self.scales is None:
            return epilogue
        return (Step("mul"), *epilogue[0]), (lowering.parameter(self.scales), *epilogue[1])


class Microkernel(ABC, Generic[Machine, Layout]):
    @abstractmethod
    def serves(self, machine: Machine, accumulation: Accumulation) -> bool: ...

    def serves_gathers(self, accumulation: Accumulation) -> bool:
        """Whether a Gather can read what it packs, so that a tied embedding has one copy."""
        return False

    @abstractmethod
    def pack(self, machine: Machine, weights: Weights, rows: Index | None) -> Packed[Layout] | str | None:
        """Or why it cannot, or None if the weight is not stored in the form that it decodes.

        `rows` are those of the input, unless other ops read the same weight.
        """


def gathers(weight: ir.Value) -> list[ir.OpView]:
    """The ops that read rows of the weight."""
    found = users(weight)
    return [
        op for op in found if isinstance(op, ops.Gather) or (isinstance(op, onnx_ops.Gather) and weight_axes(op, 0))
    ]


def pack(
    microkernels: Iterable[Microkernel[Machine, Layout]], machine: Machine, weights: Weights, rows: Index | None = None
) -> Packed[Layout] | str:
    """By the first microkernel that can, or else the reason that the last one gave."""
    if (original := read(weights.op, ORIGINAL)) is None:
        return _pack(microkernels, machine, weights, rows)
    if (machine, original) not in (packings := weights.lowering.packings):
        packings[machine, original] = _pack(microkernels, machine, weights, None)
    return packings[machine, original]


def _pack(
    microkernels: Iterable[Microkernel[Machine, Layout]], machine: Machine, weights: Weights, rows: Index | None
) -> Packed[Layout] | str:
    accumulation, is_shared = weights.accumulation, bool(gathers(weights.op.weight))
    reason = "no kernel decodes its encoding"
    for each in microkernels:
        if each.serves(machine, accumulation) and (not is_shared or each.serves_gathers(accumulation)):
            if isinstance(packed := each.pack(machine, weights, rows), Packed):
                return packed
            reason = packed or reason
    return SHARED if is_shared else reason


def lower_tied_gather(
    lowering: Lowering, op: ir.OpView, packing: Callable[[ops.MatMul], Packed[Layout] | str]
) -> list[Tensor]:
    """A table that is also a matmul's weight has one packed copy: the matmul's, which the Gather reads too."""
    table = op.operands[0]
    matmuls = (user for user in users(table) if isinstance(user, ops.MatMul) and user.weight == table)
    matmul = next(matmuls, None) if is_constant(table) and op in gathers(table) else None
    if matmul is None or isinstance(packed := packing(matmul), str):
        return []
    tensors, axis = [lowering.packed(array) for array in packed.arrays], matmul.output_axis
    scales = None if packed.scales is None else lowering.parameter(packed.scales)
    if isinstance(op, onnx_ops.Gather):  # its own lowering would have done so
        check_rows(op)

    def element(at: Sequence[Index]) -> Expr:
        value = packed.layout.element(tensors, at[axis], at[1 - axis])
        return value if scales is None else value * scales[at[axis],]

    return [gather_rows(op, element)]


def field_of(containers: Tensor, number: Index, bits: int, lane: Index = 0, lanes: int = 1) -> Expr:
    """One unsigned field out of [container, lane], where each lane is a stream of bits of its own."""
    size, first = 8 * containers.dtype.itemsize, index(number) * bits
    at, shift = first // size * lanes + lane, (first % size).astype(np.uint32)
    field = containers[at,].astype(np.uint32) >> shift
    if size % bits:  # it may straddle two containers
        following = containers[minimum(at + lanes, product(containers.shape) - 1),].astype(np.uint32)
        field = field | following << 1 << size - 1 - shift
    return field & 2**bits - 1
