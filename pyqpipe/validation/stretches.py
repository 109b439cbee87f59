"""Simulates a model from cut to cut, each stretch on values that are given, so that no error travels further."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir

from pyqpipe.model.onnx_export.graph import Exporter
from pyqpipe.simulation.onnx_runtime import open_model
from qpipe_dialect.context import ir_context
from qpipe_passes.program import Program

Arrays = dict[str, np.ndarray]

NEAR_TIE = 0.01  # of a step: float noise in a value of a few hundred steps is a hundred times smaller
_KNOBS = 3  # roundings in a row that flip each by itself; later ones share these
_GIVEN, _NUDGE = "{}@given", "@nudge{}"


class Results:
    """The tensors at the cuts. A rounding inside a stretch may meet a tie, and then either way is right."""

    def __init__(self, run: Callable[[Sequence[float]], Arrays], knobs: Mapping[str, int]) -> None:
        self._run, self._knobs = run, knobs
        self._flipped: dict[tuple[float, ...], Arrays] = {}
        self.nominal = run(())

    def other_ways(self, name: str) -> Iterator[np.ndarray]:
        for nudges in itertools.product((0, -NEAR_TIE, NEAR_TIE), repeat=self._knobs[name]):
            if any(nudges):
                if nudges not in self._flipped:
                    self._flipped[nudges] = {key: array for key, array in self._run(nudges).items() if self._knobs[key]}
                yield self._flipped[nudges][name]


def _add_knobs(graph: onnx_ir.Graph, cuts: Sequence[onnx_ir.Value]) -> list[int]:
    """Adds an input's fraction of a step to what each inner QuantizeLinear rounds. Returns how many each cut feels."""
    kind = onnx_ir.TensorType(onnx_ir.DataType.FLOAT)
    knobs = [onnx_ir.Value(name=_NUDGE.format(n), type=kind, shape=onnx_ir.Shape([])) for n in range(_KNOBS)]
    graph.inputs.extend(knobs)
    depths: dict[onnx_ir.Value | None, int] = {}
    for node in list(graph):
        depth = max((depths.get(value, 0) for value in node.inputs), default=0)
        if node.op_type == "QuantizeLinear" and node.outputs[0] not in cuts:
            source, scale = node.inputs[:2]
            if scale is not None and scale.dtype == kind.dtype and scale.shape == onnx_ir.Shape([]):
                nudge = onnx_ir.node("Mul", [knobs[depth % _KNOBS], scale], name=f"{node.name}@nudge")
                nudged = onnx_ir.node("Add", [source, nudge.outputs[0]], name=f"{node.name}@nudged")
                nudge.outputs[0].name, nudged.outputs[0].name = nudge.name, nudged.name
                graph.insert_before(node, [nudge, nudged])
                node.replace_input_with(0, nudged.outputs[0])
                depth += 1
        depths.update(dict.fromkeys(node.outputs, depth))
    return [min(depths.get(value, 0), _KNOBS) for value in cuts]


class Stretches:
    def __init__(self, program: Program, names: Sequence[str]) -> None:
        with ir_context():
            exporter = Exporter(program)
            model, known = exporter.export(), program.values_by_name()
            cuts = [exporter.values[known[name]] for name in names]
        for name, value in zip(names, cuts, strict=True):
            given = onnx_ir.Value(name=_GIVEN.format(name), type=value.type, shape=value.shape)
            for node, position in list(value.uses()):
                node.replace_input_with(position, given)
            model.graph.inputs.append(given)
        self._knobs = dict(zip(names, _add_knobs(model.graph, cuts), strict=True))
        model.graph.outputs.clear()
        for name, value in zip(names, cuts, strict=True):
            output = exporter.builder.apply("Identity", value)
            output.name, output.type = f"{name}@simulated", value.type
            model.graph.outputs.append(output)
        self._model = open_model(model)

    def run(self, inputs: Mapping[str, np.ndarray], given: Mapping[str, np.ndarray]) -> Results:
        feeds = {**inputs, **{_GIVEN.format(name): array for name, array in given.items()}}

        def run(nudges: Sequence[float]) -> Arrays:
            settings = itertools.zip_longest(range(_KNOBS), nudges, fillvalue=0)
            knobs = {_NUDGE.format(number): np.array(nudge, np.float32) for number, nudge in settings}
            return dict(zip(self._knobs, self._model.run(feeds | knobs).values(), strict=True))

        return Results(run, self._knobs)
