"""What a thread can do on any GPU: reach memory, and work with the rest of its block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from qpipe_passes.lower import control
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant

THREADS = 128  # in a block, unless its kernel says otherwise
WARP = 32  # threads. On Vulkan they share nothing but their number
WIDEST = 16  # bytes in one access

Registers = list[Expr]


def int32(value: Index) -> Expr:
    """Kernels count in 32 bits, since a GPU takes several instructions for each step in 64."""
    return value.astype(np.int32) if isinstance(value, Expr) else constant(value, np.int32)


def as_index(offset: Index) -> Index:
    """Of a number that is not negative."""
    return offset.astype(np.uint32).astype(INDEX) if isinstance(offset, Expr) else offset


def chunks(values: Registers, size: int) -> list[Registers]:
    return [values[at : at + size] for at in range(0, len(values), size)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Buffer(ABC):
    """Memory, addressed by flat offsets in elements.

    An access lies at a multiple of the largest power of two that divides its size.
    """

    dtype: np.dtype
    shape: tuple[Index, ...] = ()
    alignment: int = WIDEST  # of the whole
    start: Index = 0  # in bytes

    def __add__(self, offset: Index) -> Self:
        return replace(self, start=as_index(offset) * self.dtype.itemsize + self.start)

    def view(self, dtype: DTypeLike) -> Self:
        return replace(self, dtype=np.dtype(dtype))

    @abstractmethod
    def load(self, offset: Index, count: int) -> Registers: ...

    @abstractmethod
    def store(self, offset: Index, values: Sequence[Expr]) -> None: ...

    def load_widened(self, offset: Index, count: int) -> Registers:
        return [each.astype(np.float32) if each.dtype == np.float16 else each for each in self.load(offset, count)]

    def __getitem__(self, offset: Index) -> Expr:
        return self.load(offset, 1)[0]

    def __setitem__(self, offset: Index, value: Expr) -> None:
        self.store(offset, [value])


class Block(ABC):
    """A block of threads, which Vulkan calls a workgroup. All of them must reach whatever they do together."""

    number: Expr
    thread: Expr

    @property
    def lane(self) -> Expr:
        return self.thread % WARP

    @property
    def warp(self) -> Expr:
        return self.thread // WARP

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def over_warp(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combines a float of each lane. All lanes get the same result."""

    def fold(self, count: Index, initial: Registers, body: Callable[[Expr, Registers], Registers]) -> Registers:
        """If all threads run it alike, they can work together inside it."""
        turns = count.astype(INDEX) if isinstance(count, Expr) else count
        return control.fold(0, turns, 1, initial, lambda turn, values: body(int32(turn), values))
