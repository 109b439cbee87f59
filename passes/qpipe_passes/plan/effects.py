"""Sums up each layer's effect on the outputs, from runs of the float model with gradients."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.tensors import static_shape
from qpipe_passes import onnx_ops
from qpipe_passes.channel_weights import input_axis
from qpipe_passes.graph import name_of
from qpipe_passes.numerics.effects import Effect, Effects, as_table
from qpipe_passes.numerics.hessians import Hessian
from qpipe_passes.numerics.rows import Rows
from qpipe_passes.patterns import channel_axis, find_contractions, window_of
from qpipe_passes.plan import costs
from qpipe_passes.plan.share_ranges import ShareRanges
from qpipe_passes.program import Backward, Program

_CORNER, _CORNER_ROWS = 160, 256  # steps of the depth, and rows of each sample


def _corner(op: onnx_ops.Contraction, x: np.ndarray, positions: np.ndarray | None) -> Hessian | None:
    if isinstance(op, onnx_ops.ConvTranspose):
        return None
    shape, axis = static_shape(op.weight), input_axis(op) or 0
    window = window_of(op, shape[2:]) if isinstance(op, onnx_ops.Conv) else None
    channels = min(-(-_CORNER // math.prod(shape[2:])), x.shape[axis] // op.group)
    arrays = [x.take(np.arange(channels), axis)]
    rows = Rows(arrays, axis, window, _CORNER_ROWS, positions)
    taken = rows.of(arrays)
    taken = (taken - taken.mean(0) if len(taken) > 1 else taken) * rows.scales
    return Hessian.of((taken.T @ taken)[None], max(len(taken), 1))


class EffectCollector:
    def __init__(self, program: Program) -> None:
        found = find_contractions(program)
        uses, fused = Counter(each.weight for each in found), {link.op for each in found for link in each.links}
        self._layers = [
            each
            for each in found
            if uses[each.weight] < ShareRanges.uses and input_axis(each.op) is not None and name_of(each.op.result)
        ]
        fused |= {each.op for each in self._layers}
        self._others = [op for op in program.ops() if op not in fused and len(op.results)]
        self._effects: dict[ir.OpView, Effect] = {}
        self._rng, self._power, self._time, self._samples = np.random.default_rng(0), 0.0, 0.0, 0

    @property
    def wanted(self) -> list[ir.Value]:
        """The tensors that `add` needs."""
        return [value for each in self._layers for value in (each.input, each.op.result)]

    @staticmethod
    def _time_of(op: ir.OpView, shapes: Mapping[ir.Value, tuple[int, ...]]) -> float:
        if op.results[0] not in shapes or isinstance(op, onnx_ops.Rearrangement):
            return 0
        size = math.prod(shapes[op.results[0]])
        if isinstance(op, ops.CausalAttention):
            return costs.FLOAT * size * shapes[op.query][1]
        if isinstance(op, onnx_ops.MatMul | onnx_ops.Gemm) and op.input in shapes:
            return costs.FLOAT * size * shapes[op.input][-1]
        return size * (costs.SOFTMAX if isinstance(op, onnx_ops.Softmax) else costs.ELEMENT)

    def add(self, run: Backward, samples: int) -> None:
        self._power, self._samples = self._power + run.power, self._samples + samples
        self._time += sum(self._time_of(op, run.shapes) for op in self._others)
        for op in (each.op for each in self._layers):
            if (gradient := run.input_gradients.get(op)) is None or not gradient.size or not run.arrays[op.result].size:
                continue
            x, slopes = (as_table(each, input_axis(op) or 0) for each in (run.arrays[op.input], gradient))
            with np.errstate(all="ignore"):  # `result` leaves out what is not finite
                effect = Effect.of(x, slopes, as_table(run.gradients[op.result], channel_axis(op)), self._rng)
                effect.corner = _corner(op, run.arrays[op.input], effect.positions)
                if self._effects.setdefault(op, effect) is not effect:
                    self._effects[op].add(effect)

    @property
    def multiplies(self) -> float:
        """Of one sample."""
        own = sum(costs.multiplies(each, self._effects[each.op]) for each in self._layers if each.op in self._effects)
        return (own + self._time / costs.FLOAT) / max(self._samples, 1)

    def result(self) -> Effects:
        layers = {}
        for op, effect in self._effects.items() if self._power else ():
            effect.divide(self._power)
            if all(np.isfinite(each).all() for each in (effect.inputs, effect.results, effect.moments)):
                layers[str(name_of(op.result))] = effect
        return Effects(layers, self._samples, self.multiplies, self._time)
