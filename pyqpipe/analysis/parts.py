"""Divides samples into those to calibrate on, those to search on, and those to judge the result on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyqpipe.samples import Batch, Samples, read_samples
from pyqpipe.samples.reservoir import singles
from pyqpipe.session.signature import TensorSpec
from qpipe_dialect.errors import Error

_LEAST = 8


class Parts(NamedTuple):
    calibration: Samples
    search: list[Batch]
    held_out: list[Batch]


def divide(specs: Sequence[TensorSpec], samples: Samples, held_out: Samples | None) -> Parts:
    """A half and two quarters, or with `held_out` samples, two halves. They take turns, in case they are sorted."""
    apart = [each for batch in samples for each in singles(batch, specs)]
    if len(apart) < _LEAST:
        raise Error(f"A search sets samples aside, and {len(apart)} are too few. Give {_LEAST} at least; 100 are good.")

    def batched(chosen: list[Batch]) -> list[Batch]:
        known = [each.labels for each in chosen if each.labels is not None]
        return list(
            read_samples([each.inputs for each in chosen], specs, labels=np.concatenate(known) if known else None)
        )

    calibration = read_samples([each.inputs for each in apart[::2]], specs)
    if held_out is None:
        return Parts(calibration, batched(apart[1::4]), batched(apart[3::4]))
    return Parts(calibration, batched(apart[1::2]), list(held_out))
