"""Divides samples into those to calibrate on, those to search on, and those to judge the result on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyqpipe.samples import Batch, read_samples
from pyqpipe.samples.layout import has_batch_axis
from pyqpipe.session.signature import TensorSpec
from qpipe_dialect.errors import Error

_LEAST = 8


class Parts(NamedTuple):
    calibration: list[dict[str, np.ndarray]]
    search: list[Batch]
    held_out: list[Batch]


def _singles(batch: Batch, specs: Sequence[TensorSpec]) -> list[Batch]:
    if not has_batch_axis(specs):
        return [batch]
    rows = (slice(row, row + 1) for row in range(batch.count))
    return [
        Batch(
            {name: array[row] for name, array in batch.inputs.items()},
            1,
            None if batch.labels is None else batch.labels[row],
        )
        for row in rows
    ]


def divide(specs: Sequence[TensorSpec], samples: Any, held_out: Any, labels: Any) -> Parts:
    """A half and two quarters, or with `held_out` samples, two halves. They take turns, in case they are sorted."""
    singles = [each for batch in read_samples(samples, specs, labels=labels) for each in _singles(batch, specs)]
    if len(singles) < _LEAST:
        raise Error(
            f"A search sets samples aside, and {len(singles)} are too few. Give {_LEAST} at least; 100 are good."
        )

    def batched(chosen: list[Batch]) -> list[Batch]:
        known = [each.labels for each in chosen if each.labels is not None]
        return list(
            read_samples([each.inputs for each in chosen], specs, labels=np.concatenate(known) if known else None)
        )

    calibration = [each.inputs for each in singles[::2]]
    if held_out is None:
        return Parts(calibration, batched(singles[1::4]), batched(singles[3::4]))
    return Parts(calibration, batched(singles[1::2]), list(read_samples(held_out, specs)))
