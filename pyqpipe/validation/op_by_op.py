"""Judges each compiled op against the simulation, on the compiled model's own inputs to that op.

A tie that rounds the other way grows through a deep model, so end to end the two may differ by much and both be right.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyqpipe.probe import Probe
from pyqpipe.targets import Target
from pyqpipe.validation.onnx_runtime import simulate
from pyqpipe.validation.report import OpCheck
from qpipe_dialect.context import ir_context
from qpipe_dialect.tensors import is_tensor
from qpipe_passes import pipeline
from qpipe_passes.graph import is_constant, kind, name_of, node_name, producer, users
from qpipe_passes.op_table import passes_through
from qpipe_passes.program import Program

FLOAT_TOLERANCE = 1e-3  # of the tensor's largest magnitude: sums in another order stay far below it
TIES = 0.01  # the share of codes that may be one step off: a wrong scale moves far more
_FEW = 3


@dataclass
class _Tally:
    node: str
    is_codes: bool
    worst: float = 0.0
    differing: int = 0
    count: int = 0
    tolerance: float = 0.0

    def add(self, compiled: np.ndarray, simulated: np.ndarray) -> None:
        self.count += simulated.size
        is_float = simulated.dtype.kind == "f"
        self.tolerance = (
            1 if self.is_codes else max(FLOAT_TOLERANCE, 16 * float(np.finfo(simulated.dtype).eps)) if is_float else 0
        )
        if compiled.shape != simulated.shape:
            self.worst = np.inf
            return
        ours, theirs = compiled.astype(np.float64), simulated.astype(np.float64)
        differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        if differs.any():
            error = float(np.nan_to_num(np.abs(ours[differs] - theirs[differs]), nan=np.inf, posinf=np.inf).max())
            # Masks stand for infinity, and must not hide the errors of the values beside them.
            size = np.abs(theirs[np.abs(theirs) < 1e30]).max(initial=1e-30) if is_float else 1
            self.worst, self.differing = max(self.worst, error / float(size)), self.differing + int(differs.sum())

    def result(self, tensor: str) -> OpCheck:
        passed = self.worst <= self.tolerance and not (self.is_codes and self.differing > TIES * self.count + _FEW)
        share = self.differing / max(self.count, 1)
        return OpCheck(self.node, tensor, self.is_codes, min(self.worst, 1e30), share, passed)


def _borders(fused: Program) -> dict[str, _Tally]:
    """The tensors that enter or leave one of our ops, in the model's own layout, and the outputs."""

    def ours(op: object) -> bool:
        return kind(op).startswith("qpipe.") or kind(op) == "func.return"

    borders = {}
    for op in fused.ops():
        for value in op.results:
            name = name_of(value)
            if not name or not is_tensor(value) or is_constant(value):
                continue
            # Convolutions and pools lie between transposes, and the names are on the outer side of those.
            source = producer(op.operands[0]) if kind(op) == "Transpose" and not name_of(op.operands[0]) else op
            readers = [
                each for user in users(value) for each in (users(user.result) if kind(user) == "Transpose" else [user])
            ]
            if ours(source) or any(map(ours, readers)):
                borders[name] = _Tally(node_name(_maker(op)), False)
    return borders


def _maker(op: Any) -> Any:
    """The node that computed a value that has since only been moved."""
    while passes_through(op) and kind(op) != "MaxPool" and producer(op.operands[0]) is not None:
        op = producer(op.operands[0])
    return op


class OpByOp:
    def __init__(self, program: Program, target: Target) -> None:
        with ir_context():
            fused, known = pipeline.run(program, "fuse"), program.values_by_name()
            self._tallies = {name: tally for name, tally in _borders(fused).items() if name in known}
            for name, tally in self._tallies.items():
                tally.is_codes = kind(producer(known[name])) == "qpipe.quantize"
        names = list(self._tallies)
        self._pair = (Probe(fused, names, target), simulate(program, names)) if names else None

    def add(self, inputs: Mapping[str, np.ndarray]) -> None:
        if self._pair:
            compiled = self._pair[0].run(inputs)
            for (name, tally), simulated in zip(
                self._tallies.items(), self._pair[1].run(inputs, compiled).values(), strict=True
            ):
                tally.add(compiled[name], simulated)

    def results(self) -> tuple[OpCheck, ...]:
        return tuple(tally.result(name) for name, tally in self._tallies.items())
