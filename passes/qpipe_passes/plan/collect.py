"""Gathers the statistics that any recipe may need, from the tensors of runs of the float model."""

import math
from collections.abc import Mapping

import numpy as np

from qpipe_dialect.tensors import is_float32
from qpipe_passes import onnx_ops
from qpipe_passes.channel_weights import input_axis
from qpipe_passes.fuse.attention import match_attention
from qpipe_passes.graph import is_constant, name_of
from qpipe_passes.numerics.channels import Channels
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.patterns import Contraction
from qpipe_passes.plan.demand import Candidates, coded_operands, own_result
from qpipe_passes.plan.options import ActivationOptions
from qpipe_passes.program import Program

_HIDDEN = -1000  # a score with this added has a weight of 0


def _observed(program: Program, candidates: Candidates) -> list[str]:
    multiplying = list(candidates.multiplying.values())
    wanted = candidates.demand(dict.fromkeys(multiplying, ActivationOptions()))
    values = [value for chain in multiplying for value in coded_operands(chain)]
    values += [own_result(chain).result for chain in multiplying if isinstance(chain.op, onnx_ops.Conv)]
    ends = [chain.last for chain in (*multiplying, *candidates.connecting.values())]
    ends += [op for op in program.ops() if isinstance(op, onnx_ops.Concat)]
    values += [op.result for op in ends if op.result in wanted]
    return [name for value in values if is_float32(value) and not is_constant(value) and (name := name_of(value))]


def _masks(program: Program) -> list[str]:
    masks = (pattern.mask for op in program.ops() if (pattern := match_attention(program, op)))
    return [name for mask in masks if mask is not None and not is_constant(mask) and (name := name_of(mask))]


def _real_tokens(rows: tuple[int, ...], attended: list[np.ndarray]) -> np.ndarray | None:
    """Which of the rows are no padding, by the masks that fit their shape."""
    fitting = [each.reshape(-1) for each in attended if rows in (each.shape, (each.size,)) and each.size > 1]
    return np.any(fitting, 0) if fitting else None


class Collector:
    """Padding tokens can outnumber the real ones, and are unlike them. So means leave out what no query attends to."""

    def __init__(self, program: Program, *, histograms: bool = True) -> None:
        candidates, self._histograms = Candidates(program), histograms
        self.tensors = {name: Statistics() for name in _observed(program, candidates)}
        contractions = (each for each in candidates.multiplying.values() if isinstance(each, Contraction))
        self._axes = {name_of(each.input): input_axis(each.op) for each in contractions}
        self._masks = list(dict.fromkeys(_masks(program) if self.tensors else ()))

    @property
    def names(self) -> list[str]:
        """Of the tensors that `add` takes."""
        return list(dict.fromkeys([*self.tensors, *self._masks]))

    def add(self, tensors: Mapping[str, np.ndarray], samples: int | None = None) -> None:
        masks = (tensors[name].reshape((1,) * (4 - tensors[name].ndim) + tensors[name].shape) for name in self._masks)
        attended = [np.max(mask, (1, 2), initial=_HIDDEN) > _HIDDEN for mask in masks]
        for name, statistics in self.tensors.items():
            values, axis = tensors[name], self._axes.get(name)
            statistics.add(values, histogram=self._histograms)
            if axis is not None and math.prod(values.shape):
                counted = _real_tokens(values.shape[:axis], attended) if axis == values.ndim - 1 else None
                statistics.add_channels(Channels.of(values, axis, counted, samples))
