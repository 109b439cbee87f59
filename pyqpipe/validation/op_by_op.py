"""Judges each compiled op against the simulation, on the compiled model's own inputs to that op.

A tie that rounds the other way grows through a deep model, so end to end the two may differ by much and both be right.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from pyqpipe.calibration.probe import Probe
from pyqpipe.compiler.targets import Target
from pyqpipe.validation.report import OpCheck
from pyqpipe.validation.stretches import Stretches
from qpipe_dialect import ops
from qpipe_dialect.base import Op
from qpipe_dialect.context import ir_context
from qpipe_dialect.tensors import dtype_of, is_tensor
from qpipe_passes import onnx_ops, pipeline
from qpipe_passes.graph import is_constant, name_of, node_name, producer, users
from qpipe_passes.op_table import passes_through
from qpipe_passes.program import Program

FLOAT_TOLERANCE = 1e-3  # of the tensor's largest magnitude: sums in another order stay far below it
TIES = 0.01  # the share of codes that may be one step off: a wrong scale moves far more
_FEW = 3


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A NaN or an infinity is at no distance from its like, and infinitely far from all else."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
    return np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0, gaps)


@dataclass
class _Tally:
    node: str
    is_codes: bool
    worst: float = 0.0
    differing: int = 0
    count: int = 0
    tolerance: float = 0.0

    def add(self, compiled: np.ndarray, simulated: np.ndarray, other_ways: Iterable[np.ndarray]) -> None:
        """`other_ways` are the simulation's results with the op's inner ties flipped. They are made only if needed."""
        self.count += simulated.size
        is_float = simulated.dtype.kind == "f"
        self.tolerance = (
            1 if self.is_codes else max(FLOAT_TOLERANCE, 16 * float(np.finfo(simulated.dtype).eps)) if is_float else 0
        )
        if compiled.shape != simulated.shape:
            self.worst = np.inf
            return
        # Masks stand for infinity, and must not hide the errors of the values beside them.
        magnitudes = np.abs(simulated.astype(np.float64))
        size = float(magnitudes[magnitudes < 1e30].max(initial=1e-30)) if is_float else 1
        errors = _distance(compiled, simulated) / size
        self.differing += int(np.count_nonzero(errors if self.is_codes else errors > self.tolerance))
        if (errors > self.tolerance).any():
            for other in other_ways:
                if other.shape == compiled.shape:
                    errors = np.minimum(errors, _distance(compiled, other) / size)
        self.worst = max(self.worst, float(errors.max(initial=0)))

    def result(self, tensor: str) -> OpCheck:
        passed = self.worst <= self.tolerance and self.differing <= TIES * self.count + _FEW
        share = self.differing / max(self.count, 1)
        return OpCheck(self.node, tensor, self.is_codes, min(self.worst, 1e30), share, passed)


def _borders(fused: Program) -> dict[str, _Tally]:
    """The tensors that enter or leave one of our ops, in the model's own layout, and the outputs."""

    def ours(op: ir.OpView | None) -> bool:
        return isinstance(op, Op | func.ReturnOp)

    borders = {}
    for op in fused.ops():
        for value in op.results:
            name = name_of(value)
            if not name or not is_tensor(value) or is_constant(value):
                continue
            # Convolutions and pools lie between transposes, and the names are on the outer side of those.
            source = producer(op.input) if isinstance(op, onnx_ops.Transpose) and not name_of(op.input) else op
            readers = [
                each
                for user in users(value)
                for each in (users(user.result) if isinstance(user, onnx_ops.Transpose) else [user])
            ]
            if ours(source) or any(map(ours, readers)):
                borders[name] = _Tally(node_name(_maker(op)), False)
    return borders


def _maker(op: ir.OpView) -> ir.OpView:
    """The node that computed a value that has since only been moved."""
    while passes_through(op) and not isinstance(op, onnx_ops.MaxPool) and (earlier := producer(op.operands[0])):
        op = earlier
    return op


class Cuts:
    """Where a model is cut into ops, and its simulation from cut to cut. All targets share it."""

    def __init__(self, program: Program) -> None:
        with ir_context():
            self.fused, known = pipeline.run(program, "fuse"), program.values_by_name()
            self.tallies = {name: tally for name, tally in _borders(self.fused).items() if name in known}
            for name, tally in self.tallies.items():
                rounded = isinstance(producer(known[name]), ops.Quantize | ops.DynamicQuantize)
                tally.is_codes = rounded and dtype_of(known[name]).kind != "f"
        self.simulation = Stretches(program, list(self.tallies)) if self.tallies else None


class OpByOp:
    def __init__(self, cuts: Cuts, target: Target) -> None:
        self._simulation = cuts.simulation
        self._tallies = {name: replace(tally) for name, tally in cuts.tallies.items()}
        self._probe = Probe(cuts.fused, list(self._tallies), target) if self._tallies else None

    def add(self, inputs: Mapping[str, np.ndarray]) -> None:
        if self._probe and self._simulation:
            compiled = self._probe.run(inputs)
            results = self._simulation.run(inputs, compiled)
            for name, tally in self._tallies.items():
                tally.add(compiled[name], results.nominal[name], results.other_ways(name))

    def results(self) -> tuple[OpCheck, ...]:
        return tuple(tally.result(name) for name, tally in self._tallies.items())
