"""Runs a program in ONNX Runtime a few ops at a time, on all samples, so that a pass can change what is still ahead."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch_mlir import ir

from pyqpipe.model.onnx_export.graph import Exporter
from pyqpipe.samples import Batch
from pyqpipe.simulation.segments import Segment, Tensors, reads
from qpipe_passes import onnx_ops
from qpipe_passes.graph import is_constant
from qpipe_passes.program import Program


class Stepper:
    """Each op runs once, with its weight as that is by then. Only the tensors that are still needed are held.

    A run is one batch on its way through the program.
    """

    def __init__(self, program: Program, batches: Sequence[Batch]) -> None:
        self._program, self._exporter = program, Exporter(program)
        names = [spec.name for spec in self._exporter.signature.inputs]
        self._runs: list[Tensors] = [
            {argument: batch.inputs[name] for argument, name in zip(program.body.arguments, names, strict=True)}
            for batch in batches
        ]
        self._errors: list[Tensors] = [{} for _ in batches]  # of each run: what is added to results that are to come
        self._ahead = {op: [each for each in reads(op) if not is_constant(each)] for op in program.ops()}

    def _needed(self, wanted: Sequence[ir.Value]) -> list[ir.OpView]:
        missing, needed = set(wanted), []
        for op, operands in reversed(self._ahead.items()):
            if not missing.isdisjoint(op.results):
                missing.update(operands)
                needed.append(op)
        return needed[::-1]

    def _step(self, wanted: Sequence[ir.Value]) -> Iterator[Tensors]:
        """Each run's tensors that are wanted, or that ops ahead will read."""
        ops = self._needed(wanted)
        for op in ops:
            del self._ahead[op]
        live = {*wanted, *(value for operands in self._ahead.values() for value in operands)}
        results = [value for op in ops for value in op.results if value in live]
        disturbed = {value for errors in self._errors for value in errors}
        segment = Segment(self._exporter, ops, results, disturbed) if results else None
        made = [value for op in ops for value in op.results if value in disturbed]
        for held, errors in zip(self._runs, self._errors, strict=True):
            due = {value: errors.pop(value) for value in made if value in errors}
            kept = {value: array for value, array in held.items() if value in live}
            yield kept | segment.run(held, due) if segment else kept

    def advance(self, wanted: Sequence[ir.Value]) -> list[list[np.ndarray]]:
        """Runs as far as these values, and gives the arrays of each."""
        for number, tensors in enumerate(self._step(wanted)):
            self._runs[number] = tensors
        return [[run[value] for run in self._runs] for value in wanted]

    def shift(self, result: ir.Value, by: np.ndarray) -> None:
        """Adds to a result that is still ahead, in every run."""
        for errors in self._errors:
            errors[result] = by

    def fork(self, number: int, errors: Mapping[ir.Value, np.ndarray]) -> None:
        """Adds a copy of a run, in which these errors will be added to results that are still ahead."""
        self._runs.append(self._runs[number])
        self._errors.append(dict(errors))

    def finish(self) -> Iterator[list[np.ndarray]]:
        """The outputs that are not constant, of one run at a time."""
        outputs = self._ahead[onnx_ops.view(self._program.terminator)]
        return ([tensors[value] for value in outputs] for tensors in self._step(outputs))
