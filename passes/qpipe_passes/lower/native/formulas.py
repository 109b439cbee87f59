"""How each element of a kernel's result follows from its inputs. Equal formulas share one kernel.

Terms refer to earlier terms, to the kernel's inputs and to its numbers by their places.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qpipe_passes.lower.native.bodies import Body


class Number(NamedTuple):
    """One that the launch gives."""

    place: int


Length = int | Number


@dataclass(frozen=True)
class Load:
    input: int
    shape: tuple[Length, ...]  # without the first size, which no address needs
    dtype: np.dtype


@dataclass(frozen=True)
class Scalar:
    """The same at every position. A `Number` holds the value's bits."""

    bits: Length
    dtype: np.dtype


@dataclass(frozen=True)
class Moved:
    """Each axis of the source is read at an axis of the position, or at 0, plus a start."""

    source: int
    axes: tuple[int | None, ...]
    starts: tuple[Length, ...]


@dataclass(frozen=True)
class Computed:
    body: Body
    operands: tuple[int | None, ...]  # none for one that the body does not read, and for a reduction's total
    captured: tuple[int, ...]


Term = Load | Scalar | Moved | Computed


@dataclass(frozen=True)
class Formula:
    """The result runs over the first `kept` loops, and is the term `last`. The others are reduced, from `initial`."""

    terms: tuple[Term, ...]
    last: int
    extents: tuple[Length, ...]
    kept: int
    initial: int | None
    dtype: np.dtype
    shape: tuple[Length, ...]  # of the tensor that is written to, as in a `Load`
    starts: tuple[Length, ...]  # of the part that is written

    @property
    def work(self) -> int:
        """The ops for each step of the loops."""
        return sum(len(term.body.work) for term in self.terms if isinstance(term, Computed))

    def reads(self) -> list[Sequence[int]]:
        """For each tensor that is read in step with the loops, the loops along its axes."""
        found, seen = [], set()
        pending: list[tuple[int, tuple[int | None, ...]]] = [(self.last, tuple(range(len(self.extents))))]
        while pending:
            if (visit := pending.pop()) in seen:
                continue
            seen.add(visit)
            match self.terms[visit[0]], visit[1]:
                case Load(), loops:
                    found.append([loop for loop in loops if loop is not None and self.extents[loop] != 1])
                case Moved(source, axes), loops:
                    pending.append((source, tuple(None if axis is None else loops[axis] for axis in axes)))
                case Computed(operands=operands), loops:
                    pending += [(each, loops) for each in operands if each is not None]
        return [loops for loops in found if loops]
