"""Rounds weights with the help of samples. It reads them once for each share of the weights that fits in memory."""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pyqpipe.calibration.probe import Probe
from pyqpipe.compiler.targets import find_target
from pyqpipe.model import header
from pyqpipe.samples import Samples, read_samples
from pyqpipe.samples.progress import track
from qpipe_passes.numerics.gptq import Layout
from qpipe_passes.numerics.moments import Accumulator, Moments
from qpipe_passes.program import Program
from qpipe_passes.weights.compress import Mapper, compress_planned
from qpipe_passes.weights.inputs import Reading, readings

MEMORY = 1 << 30  # bytes of second moments that are held at once

_Share = dict[Any, tuple[Layout, list[Reading]]]  # by the op that gives the weight


def _nearest(program: Program, op: Any, reason: str) -> None:
    program.notice(op, f"is rounded to the nearest values and not by GPTQ, since {reason}")


def _readings_of(share: _Share) -> list[Reading]:
    return list(dict.fromkeys(reading for _, found in share.values() for reading in found))


def _shares(program: Program, weights: Iterable[Any]) -> list[_Share]:
    shares: list[_Share] = [{}]
    visible = program.values_by_name().keys()
    held: dict[Reading, int] = {}
    for op in weights:
        if isinstance(found := readings(op, visible), str):
            _nearest(program, op, found)
            continue
        own = {reading: Accumulator.size(reading.groups, reading.depth) for reading in found[1]}
        if sum((held | own).values()) > MEMORY:
            shares.append({})
            held = {}
        shares[-1][op], held = found, held | own
    return [share for share in shares if share]


def _gather(program: Program, wanted: Sequence[Reading], samples: Samples) -> dict[Reading, Moments]:
    probe = Probe(program, list(dict.fromkeys(reading.tensor for reading in wanted)), find_target("cpu"))
    sums = {reading: Accumulator(reading.groups, reading.depth) for reading in wanted}
    for batch in track(samples, "Measuring what the weights multiply"):
        tensors = probe.run(batch.inputs)
        for reading, accumulator in sums.items():
            tensor = tensors[reading.tensor]
            is_summed_first = reading.axis % tensor.ndim == 0  # then the first axis is not the batch
            for rows in reading.rows(tensor if is_summed_first else batch.unpadded(tensor)):
                accumulator.add(rows)
    return {reading: sums.pop(reading).result() for reading in wanted}


def _inputs(program: Program, share: _Share, moments: Mapping[Reading, Moments]) -> dict[Any, tuple[Layout, Moments]]:
    inputs = {}
    for op, (layout, found) in share.items():
        total = functools.reduce(operator.add, (moments[reading] for reading in found))
        if not all(np.isfinite(sums).all() for sums in total.sums):
            _nearest(program, op, "the samples gave it NaN, infinity or a mask")
        elif not any(sums.any() for sums in total.sums):
            _nearest(program, op, "the samples gave it only zeros")
        else:
            inputs[op] = layout, total
    return inputs


def round_with_samples(program: Program, weights: Iterable[Any], source: Any, mapper: Mapper = map) -> None:
    """Compresses planned weights by GPTQ, each on the inputs that the float model gives it."""
    shares, exact = _shares(program, weights), program.copy()
    if len(shares) > 1 and isinstance(source, Iterator):
        source = list(source)
    samples = read_samples(source, header.signature_of(program).inputs)
    for share in shares:
        inputs = _inputs(program, share, _gather(exact, _readings_of(share), samples))
        compress_planned(program, list(inputs), inputs, mapper)
        del inputs
    program.notices += [notice for notice in samples.notices if notice not in program.notices]
    program.sweep()
