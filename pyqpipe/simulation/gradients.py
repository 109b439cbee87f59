"""Finds how much each value of each tensor moves the model's outputs, in one run forwards and one backwards.

The outputs get random signs as their gradient. The square of a value's gradient is then, on average, the power at the
outputs of an error of 1 in that value.
"""

import math
from collections.abc import Collection
from functools import partial

import numpy as np
from torch_mlir import ir

from pyqpipe.model.onnx_export.graph import Exporter
from pyqpipe.samples import Batch
from pyqpipe.simulation.adjoints import Visit, adjoint, data_operands
from pyqpipe.simulation.segments import Segment, Tensors, reads
from qpipe_dialect.tensors import dtype_of, is_tensor
from qpipe_passes import onnx_ops
from qpipe_passes.graph import is_constant, kind
from qpipe_passes.op_table import MASK_VALUE
from qpipe_passes.program import Backward, Program

_WORST_OUTPUTS = 2  # the noise of the worst output is taken to be at most so many times the mean


def _power(array: np.ndarray) -> float:
    """Masks are left out."""
    flat = array.ravel("K")
    if not math.isfinite(power := float(np.einsum("i,i", flat, flat, dtype=np.float64))) or power > MASK_VALUE:
        return float(np.square(flat[np.abs(flat) < math.sqrt(MASK_VALUE)], dtype=np.float64).sum())
    return power


def _float_outputs(values: list[ir.Value]) -> list[ir.Value]:
    """For an output that holds a decision, the scores that it was made from."""
    found, pending, seen = [], list(values), set()
    while pending:
        if (value := pending.pop(0)) in seen or not is_tensor(value) or is_constant(value):
            continue
        seen.add(value)
        op = None if isinstance(value.owner, ir.Block) else onnx_ops.view(value.owner)
        is_float = dtype_of(value).kind == "f"
        is_decision = op is not None and kind(op) == "Cast" and dtype_of(op.operands[0]).kind != "f"
        if is_float and not is_decision:
            found.append(value)
        elif op is not None and kind(op) not in ("Shape", "Size"):
            pending += reads(op)
    return found


class Gradients:
    def __init__(self, program: Program, wanted: Collection[ir.Value]) -> None:
        self._program, self._exporter, self._wanted = program, Exporter(program), set(wanted)
        computing = (op for op in program.ops() if any(map(is_tensor, op.results)))
        self._ops = [op for op in computing if not is_constant(op.results[0])]
        results = [value for op in self._ops for value in op.results if is_tensor(value)]
        self._forward, self._alone = Segment(self._exporter, self._ops, results), dict[ir.OpView, Segment]()
        self._outputs = _float_outputs(list(program.terminator.operands))
        self._powers, self._random = np.zeros(len(self._outputs)), np.random.default_rng(0)
        self.guessed: set[str] = set()  # the op types that have no rule

    def _signs(self, shape: tuple[int, ...], size: float) -> np.ndarray:
        return (self._random.integers(0, 2, shape, np.int8) - np.float32(0.5)) * np.float32(2 * size)

    def _again(self, op: ir.OpView, arrays: Tensors, value: ir.Value, array: np.ndarray) -> list[np.ndarray]:
        if op not in self._alone:
            self._alone[op] = Segment(self._exporter, [op], list(op.results))
        held = {each: arrays[each] for each in reads(op) if each in arrays}
        return list(self._alone[op].run(held | {value: array}).values())

    def _guess(self, visit: Visit, value: ir.Value) -> np.ndarray:
        """As if the op passed its operand's signal-to-noise ratio on."""
        self.guessed.add(kind(visit.op))
        pairs = zip(visit.op.results, visit.gradients, strict=True)
        effect = sum(_power(g) * _power(visit.array(y)) / max(g.size, 1) for y, g in pairs if g is not None)
        return self._signs(visit.array(value).shape, math.sqrt(effect / (_power(visit.array(value)) or math.inf)))

    def run(self, batch: Batch) -> Backward:
        arguments = zip(self._program.body.arguments, self._exporter.signature.inputs, strict=True)
        arrays: Tensors = {argument: batch.inputs[spec.name] for argument, spec in arguments}
        arrays |= self._forward.run(arrays)
        shapes = {value: each.shape for value, each in arrays.items()}

        def array(value: ir.Value) -> np.ndarray:
            return arrays[value] if value in arrays else self._program.array(value)

        # Each output counts by its own signal-to-noise ratio, whatever its size.
        powers = np.array([_power(arrays[value]) for value in self._outputs])
        self._powers += powers
        counted = min(1, _WORST_OUTPUTS / max(int(np.count_nonzero(self._powers)), 1))
        weights = np.sqrt(counted * self._powers.sum() / np.where(self._powers, self._powers, np.inf))
        gradients = {
            value: self._signs(arrays[value].shape, weight)
            for value, weight in zip(self._outputs, weights, strict=True)
        }
        inputs: dict[ir.OpView, np.ndarray] = {}
        for op in reversed(self._ops):
            visit = Visit(op, array, [gradients.get(each) for each in op.results], partial(self._again, op, arrays))
            parts: list[tuple[ir.Value, np.ndarray | None]] = []
            with np.errstate(all="ignore"):
                if any(each is not None for each in visit.gradients):
                    parts += [(op.operands[at], adjoint(visit, at)) for at in data_operands(op, array)]
                    inner = (each for each in dict.fromkeys(reads(op)[len(op.operands) :]) if each in arrays)
                    parts += [(each, None) for each in inner if arrays[each].dtype.kind == "f"]
                for value, part in parts:
                    part = self._guess(visit, value) if part is None else part.astype(np.float32, copy=False)
                    part = part if np.isfinite(part.sum()) else np.nan_to_num(part, posinf=0, neginf=0)
                    gradients[value] = gradients[value] + part if value in gradients else part
                    if isinstance(op, onnx_ops.Contraction) and value == op.input:
                        inputs[op] = part
            for result in (each for each in op.results if each not in self._wanted):
                arrays.pop(result, None)
                gradients.pop(result, None)
        return Backward(arrays, gradients, inputs, shapes, float(powers.sum()))
