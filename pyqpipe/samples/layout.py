"""Works out where the samples lie in the arrays that the user gave."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pyqpipe.samples.array_files import StoredArray
from pyqpipe.samples.sources import Array
from pyqpipe.session.inputs import Shape, check_dtype, check_shapes, fits, shape_error
from pyqpipe.session.signature import TensorSpec
from qpipe_dialect.errors import Error

_SEQUENCE_NAME = re.compile(r"seq|time|len|frame|token|node|edge|^t$", re.IGNORECASE)
_BATCH_NAME = re.compile(r"batch|^[nb]$", re.IGNORECASE)


def has_batch_axis(specs: Sequence[TensorSpec]) -> bool:
    """Whether the inputs may be cut and joined along their first axis. A dynamic axis is judged by its name."""
    if not all(spec.shape for spec in specs):
        return False
    firsts = {spec.shape[0] for spec in specs}
    names = {dim for dim in firsts if isinstance(dim, str)}
    if names != firsts:
        return len(firsts) == 1
    if any(dim in names and dim != "?" for spec in specs for dim in spec.shape[1:]):
        return False
    if all(_BATCH_NAME.search(name) for name in names):
        return True
    if len(names - {"?"}) > 1 or any(_SEQUENCE_NAME.search(name) for name in names):
        return False
    return any(len(spec.shape) > 1 for spec in specs)


@dataclass(frozen=True)
class Column:
    """The samples of one input: the first `axes` axes of `array` count them, and each takes `shape`."""

    array: Array
    axes: int
    shape: Shape
    shared: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.array.shape[: self.axes])

    def __iter__(self) -> Iterator[np.ndarray]:
        array = self.array
        if isinstance(array, StoredArray):
            pieces = array.pieces(self.axes)
        else:
            # Copied, since a loader may fill the same buffer again before the batch is complete.
            pieces = (np.array(array[index]) for index in np.ndindex(array.shape[: self.axes]))
        shaped = (piece.reshape(self.shape) for piece in pieces)
        return itertools.cycle(shaped) if self.shared else shaped


def find_columns(arrays: Sequence[Array], specs: Sequence[TensorSpec], batched: bool) -> tuple[list[Column], int]:
    """A column for each input, and the number of samples.

    With a batch axis, a sample is one row of it. Without, a sample is all that one call of the model takes.
    """
    columns = []
    for array, spec in zip(arrays, specs, strict=True):
        column = _rows(array, spec) if batched else _calls(array, spec)
        if column is None:
            remedy = "Give samples of that shape, one after another along the first axis."
            raise shape_error(array.shape, spec, remedy)
        check_dtype(array.dtype, spec)
        columns.append(column)
    counts = {spec.name: column.count for spec, column in zip(specs, columns, strict=True) if not column.shared}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{count} for {name!r}" for name, count in counts.items())
        raise Error(f"The inputs have unequal numbers of samples: {found}. Give each input as many.")
    rows = next((dim for dim in specs[0].shape[:1] if isinstance(dim, int)), 1)
    check_shapes([(rows, *column.shape) if batched else column.shape for column in columns], specs)
    return columns, next(iter(counts.values()), 1)


def _rows(array: Array, spec: TensorSpec) -> Column | None:
    # No axes before the row: one sample. One: several. Two: several batches.
    axes = len(array.shape) - len(spec.shape) + 1
    if 0 <= axes <= 2 and fits(array.shape[axes:], spec.shape[1:]):
        return Column(array, axes, array.shape[axes:])
    return None


def _calls(array: Array, spec: TensorSpec) -> Column | None:
    shape = array.shape
    if fits(shape, spec.shape):
        # A setting or an initial state, given once, serves all the samples.
        return Column(array, 0, shape, shared=spec.shape[:1] != (1,))
    for axes, sample in (1, shape[1:]), (1, (1, *shape[1:])), (0, (1, *shape)):
        if len(shape) >= axes and fits(sample, spec.shape):
            return Column(array, axes, sample)
    return None
