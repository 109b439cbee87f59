"""Some of a program's ops as a function in ONNX Runtime."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir
from torch_mlir import ir

from pyqpipe.model.onnx_export.graph import Exporter, described
from pyqpipe.simulation.onnx_runtime import Reference
from qpipe_dialect.tensors import dtype_of, is_tensor, shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.graph import defining_op, is_constant
from qpipe_passes.program import walk

Tensors = dict[ir.Value, np.ndarray]


def reads(op: ir.OpView) -> list[ir.Value]:
    """Its operands, and what the branches of an If or the body of a Loop take from outside."""
    inner = [each for region in op.regions for block in region for each in walk(block)]
    blocks = (block for each in (op, *inner) for region in each.regions for block in region)
    own = {*(result for each in inner for result in each.results), *(x for block in blocks for x in block.arguments)}
    return [value for each in (op, *inner) for value in each.operands if is_tensor(value) and value not in own]


class Segment:
    """Weights are inputs too, so that they are not copied, and may have any size. They are read once, here.

    A caller may add an array to each of the `disturbed` results.
    """

    def __init__(
        self,
        exporter: Exporter,
        ops: Sequence[ir.OpView],
        results: Sequence[ir.Value],
        disturbed: Collection[ir.Value] = (),
    ) -> None:
        exporter.start()
        builder, self._results = exporter.builder, results
        self._given: dict[str, ir.Value] = {}
        self._added: dict[str, ir.Value] = {}
        self._weights: dict[str, np.ndarray] = {}

        def fed(value: ir.Value, shape: Sequence[int | None] | None) -> onnx_ir.Value:
            builder.main.inputs.append(
                described(onnx_ir.Value(name=builder.fresh("given")), dtype_of(value), shape or ())
            )
            builder.main.inputs[-1].shape = None if shape is None else builder.main.inputs[-1].shape
            return builder.main.inputs[-1]

        for op in ops:
            for value in (each for each in reads(op) if each not in exporter.values):
                if is_constant(value) and isinstance(defining_op(value), onnx_ops.Constant):
                    exporter.add(defining_op(value))
                    continue
                exporter.values[value] = fed(value, shape_of(value))
                name = str(exporter.values[value].name)
                if is_constant(value):
                    self._weights[name] = np.require(exporter.program.array(value), None, "C")
                else:
                    self._given[name] = value
            exporter.add(op)
            for value in (each for each in op.results if each in disturbed):
                error = fed(value, None)
                self._added[str(error.name)] = value
                exporter.values[value] = builder.apply("Add", exporter.values[value], error)
        for value in results:
            output = builder.apply("Identity", exporter.values[value])
            builder.main.outputs.append(described(output, dtype_of(value), shape_of(value)))
        self._model = Reference(onnx_ir.to_proto(exporter.model()), optimized=False)

    def run(self, held: Mapping[ir.Value, np.ndarray], errors: Mapping[ir.Value, np.ndarray] | None = None) -> Tensors:
        feeds = self._weights | {name: held[value] for name, value in self._given.items()}
        feeds |= {name: (errors or {}).get(value, np.zeros((), np.float32)) for name, value in self._added.items()}
        return dict(zip(self._results, self._model.run(feeds).values(), strict=True))
