"""Runs a program in ONNX Runtime a few ops at a time, on all samples, so that a pass can change what is still ahead."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir
from torch_mlir import ir

from pyqpipe.model.onnx_export.graph import Exporter, described
from pyqpipe.samples import Batch
from pyqpipe.simulation.onnx_runtime import Reference
from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.graph import defining_op, is_constant
from qpipe_passes.program import Program, walk

Tensors = dict[ir.Value, np.ndarray]


def _reads(op: ir.OpView) -> list[ir.Value]:
    """Its operands, and what the branches of an If or the body of a Loop take from outside."""
    inner = [each for region in op.regions for block in region for each in walk(block)]
    blocks = (block for each in (op, *inner) for region in each.regions for block in region)
    own = {*(result for each in inner for result in each.results), *(x for block in blocks for x in block.arguments)}
    return [value for each in (op, *inner) for value in each.operands if is_tensor(value) and value not in own]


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
        self._ahead = {op: [each for each in _reads(op) if not is_constant(each)] for op in program.ops()}

    def _needed(self, wanted: Sequence[ir.Value]) -> list[ir.OpView]:
        missing, needed = set(wanted), []
        for op, reads in reversed(self._ahead.items()):
            if not missing.isdisjoint(op.results):
                missing.update(reads)
                needed.append(op)
        return needed[::-1]

    def _session(self, ops: Sequence[ir.OpView], results: Sequence[ir.Value]) -> Callable[[Tensors, Tensors], Tensors]:
        """Weights are inputs too, so that they are not copied, and may have any size."""
        exporter, disturbed = self._exporter, {value for errors in self._errors for value in errors}
        exporter.start()
        builder, given, added, weights = exporter.builder, {}, {}, {}

        def fed(value: ir.Value, shape: Sequence[int | None] | None) -> onnx_ir.Value:
            builder.main.inputs.append(
                described(onnx_ir.Value(name=builder.fresh("given")), dtype_of(value), shape or ())
            )
            builder.main.inputs[-1].shape = None if shape is None else builder.main.inputs[-1].shape
            return builder.main.inputs[-1]

        for op in ops:
            for value in (each for each in _reads(op) if each not in exporter.values):
                if is_constant(value) and isinstance(defining_op(value), onnx_ops.Constant):
                    exporter.add(defining_op(value))
                    continue
                exporter.values[value] = fed(value, shape_of(value))
                if is_constant(value):
                    weights[str(exporter.values[value].name)] = np.require(self._program.array(value), None, "C")
                else:
                    given[str(exporter.values[value].name)] = value
            exporter.add(op)
            for value in disturbed.intersection(op.results):
                error = fed(value, None)
                added[str(error.name)], exporter.values[value] = (
                    value,
                    builder.apply("Add", exporter.values[value], error),
                )
        for value in results:
            output = builder.apply("Identity", exporter.values[value])
            builder.main.outputs.append(described(output, dtype_of(value), shape_of(value)))
        model = Reference(onnx_ir.to_proto(exporter.model()), optimized=False)

        def run(held: Tensors, errors: Tensors) -> Tensors:
            feeds = weights | {name: held[value] for name, value in given.items()}
            feeds |= {name: errors.pop(value, np.zeros((), np.float32)) for name, value in added.items()}
            return dict(zip(results, model.run(feeds).values(), strict=True))

        return run

    def _step(self, wanted: Sequence[ir.Value]) -> Iterator[Tensors]:
        """Each run's tensors that are wanted, or that ops ahead will read."""
        ops = self._needed(wanted)
        for op in ops:
            del self._ahead[op]
        live = {*wanted, *(value for reads in self._ahead.values() for value in reads)}
        results = [value for op in ops for value in op.results if value in live]
        session = self._session(ops, results) if results else lambda *_: Tensors()
        for held, errors in zip(self._runs, self._errors, strict=True):
            yield {value: array for value, array in held.items() if value in live} | session(held, errors)

    def advance(self, wanted: Sequence[ir.Value]) -> list[list[np.ndarray]]:
        """Runs as far as these values, and gives the arrays of each."""
        for number, tensors in enumerate(self._step(wanted)):
            self._runs[number] = tensors
        return [[run[value] for run in self._runs] for value in wanted]

    def fork(self, number: int, errors: Mapping[ir.Value, np.ndarray]) -> None:
        """Adds a copy of a run, in which these errors will be added to results that are still ahead."""
        self._runs.append(self._runs[number])
        self._errors.append(dict(errors))

    def finish(self) -> Iterator[list[np.ndarray]]:
        """The outputs that are not constant, of one run at a time."""
        outputs = self._ahead[onnx_ops.view(self._program.terminator)]
        return ([tensors[value] for value in outputs] for tensors in self._step(outputs))
