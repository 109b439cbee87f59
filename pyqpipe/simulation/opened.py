"""Models in ONNX Runtime, opened up so that a layer can be looked at or changed without any compile."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir

from pyqpipe.model.onnx_export.graph import Exporter
from pyqpipe.samples import Batch
from pyqpipe.simulation.onnx_runtime import open_model
from qpipe_dialect.context import ir_context
from qpipe_passes.program import Program

Arrays = dict[str, np.ndarray]


def _redirect(value: onnx_ir.Value, new: onnx_ir.Value) -> None:
    for node, position in list(value.uses()):
        if node is not new.producer():
            node.replace_input_with(position, new)


class Simulation:
    """Runs a program, and can return the tensors in `shown`.

    Its ops read the tensors in `given` from the caller, who may also add noise to those in `disturbed`.
    """

    def __init__(
        self, program: Program, shown: Iterable[str] = (), *, given: Iterable[str] = (), disturbed: Iterable[str] = ()
    ) -> None:
        with ir_context():
            exporter = Exporter(program)
            model = exporter.export()
            values = {name: exporter.values[value] for name, value in program.values_by_name().items()}
        graph, builder = model.graph, exporter.builder
        self.outputs = [str(value.name) for value in graph.outputs]
        self._given, self._noises, self._shown = {}, {}, {}
        for name in given:
            self._given[name] = builder.fresh(f"{name}@given")
            graph.inputs.append(onnx_ir.Value(name=self._given[name], type=values[name].type, shape=values[name].shape))
            _redirect(values[name], graph.inputs[-1])
        for name in disturbed:
            value, self._noises[name] = values[name], builder.fresh(f"{name}@noise")
            graph.inputs.append(onnx_ir.Value(name=self._noises[name], type=value.type))
            total = builder.apply("Add", value, graph.inputs[-1])
            total.type, total.shape = value.type, value.shape
            _redirect(value, total)
            if value.is_graph_output():
                value.name, total.name = total.name, value.name
                graph.outputs[graph.outputs.index(value)] = total
        if self._given:
            graph.outputs.clear()
        for name in dict.fromkeys(shown):
            graph.outputs.append(builder.apply("Identity", values[name]))
            graph.outputs[-1].type, self._shown[name] = values[name].type, str(graph.outputs[-1].name)
        graph.sort()
        self._model = open_model(model, quick=True)

    def _run(self, feeds: Mapping[str, np.ndarray], names: Sequence[str]) -> Arrays:
        silence = dict.fromkeys(self._noises.values(), np.zeros((), np.float32))
        return self._model.run({**silence, **feeds}, names)

    def answer(self, batch: Batch, noises: Mapping[str, np.ndarray] | None = None) -> Arrays:
        """The model's outputs."""
        feeds = {**batch.inputs, **{self._noises[name]: noise for name, noise in (noises or {}).items()}}
        return {name: batch.unpadded(array) for name, array in self._run(feeds, self.outputs).items()}

    def tensors(self, batch: Batch, given: Mapping[str, np.ndarray] | None = None) -> Arrays:
        """Those that are shown, with the batch's padding."""
        feeds = {**batch.inputs, **{feed: (given or {})[name] for name, feed in self._given.items()}}
        return dict(zip(self._shown, self._run(feeds, list(self._shown.values())).values(), strict=True))
