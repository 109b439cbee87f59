"""A generated graph: its nodes, what every tensor holds in each run, and how far a right answer may lie from that."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from conformance.judging import RIGHT, WRONG, Case, Verdict, difference
from conformance.merging import graphs_in

RUNS = range(2)
MARGIN = 8  # times the farthest that injected rounding errors moved a tensor
# ONNX's reference evaluator ignores attributes or operands of these, as a wrong compiler might. So it has no say.
_MISREAD = {"BatchNormalization", "ConvTranspose", "GRU", "LSTM", "Loop", "MaxPool", "RNN", "RoiAlign"}


@dataclass(eq=False)
class Value:
    name: str
    arrays: list[np.ndarray]  # one for each run
    # For each run, the array as it comes out with errors injected into every inexact op. None if it is exact.
    noisy: list[list[np.ndarray]] | None = None
    stored: bool = False
    declared: list | None = None  # a graph input's shape

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dims(self):
        """For each axis, its size in each run."""
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    def all(self, test):
        return all(np.all(test(array)) for array in self.arrays)

    def tolerance(self, run):
        spreads = (np.abs(each.astype(np.float64) - self.arrays[run]).max(initial=0) for each in self.noisy[run])
        return MARGIN * max(spreads)

    def info(self, shape):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


def reads(node):
    """The names that a node reads, also in its subgraphs."""
    inner = [graph for attribute in node.attribute if attribute.HasField("g") for graph in graphs_in(attribute.g)]
    nodes = [each for graph in inner for each in graph.node]
    own = {value.name for graph in inner for value in graph.input} | {name for each in nodes for name in each.output}
    names = [*node.input, *(name for each in nodes for name in each.input)]
    return [name for name in dict.fromkeys(names) if name and name not in own]


def make_model(nodes, inputs, outputs, opset, initializers=()):
    graph = helper.make_graph(nodes, "random", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11)


@dataclass
class Graph:
    name: str
    opset: int
    nodes: list[onnx.NodeProto]
    values: dict[str, Value] = field(repr=False)
    outputs: list[str]
    recipe: str | None = None

    def part(self, nodes, outputs):
        """What `outputs` need of `nodes`. The results of the other nodes become inputs."""
        needed, kept = set(outputs), []
        for node in reversed(nodes):
            if needed.intersection(node.output):
                kept.insert(0, node)
                needed.update(reads(node))
        return Graph(self.name, self.opset, kept, self.values, list(outputs), self.recipe)

    def _sources(self):
        made = {name for node in self.nodes for name in node.output}
        names = dict.fromkeys(name for node in self.nodes for name in reads(node) if name not in made)
        return [self.values[name] for name in names]

    def model(self):
        def shape(value):
            return value.declared or [a if a == b else f"n{a}_{b}" for a, b in value.dims]

        inputs = [value.info(shape(value)) for value in self._sources() if not value.stored]
        weights = [numpy_helper.from_array(value.arrays[0], value.name) for value in self._sources() if value.stored]
        outputs = [self.values[name].info([None] * self.values[name].rank) for name in self.outputs]
        return make_model(self.nodes, inputs, outputs, self.opset, weights)

    def feeds(self):
        return [{value.name: value.arrays[run] for value in self._sources() if not value.stored} for run in RUNS]

    def case(self):
        return Case(self.name, self.model(), self.feeds(), self.check, self.recipe)

    def fault(self, run, outputs, wanted=None):
        values = [self.values[name] for name in self.outputs]
        for value, got, want in zip(values, outputs, wanted or [value.arrays[run] for value in values], strict=True):
            if fault := difference(got, np.asarray(want), atol=value.tolerance(run) if value.noisy else 0):
                return f"{value.name} in run {run}: {fault}"
        return None

    def op_types(self):
        return {node.op_type for each in graphs_in(self.model().graph) for node in each.node}

    def _second_opinion(self, run):
        if self.op_types() & _MISREAD:
            return None
        try:
            with np.errstate(all="ignore"):
                outputs = ReferenceEvaluator(self.model()).run(None, self.feeds()[run])
        except Exception:
            return None
        return [np.asarray(got, self.values[name].dtype) for got, name in zip(outputs, self.outputs, strict=True)]

    def check(self, runs):
        """ONNX Runtime has faults too, so an answer is also right if it is that of ONNX's reference evaluator."""
        note = ""
        for run, outputs in enumerate(runs):
            for name, got in zip(self.outputs, outputs, strict=True):
                part = self.part(self.nodes, [name])
                if not (fault := part.fault(run, [got])):
                    continue
                if (wanted := part._second_opinion(run)) is None:
                    return Verdict(WRONG, f"{fault} (with no second opinion)")
                if part.fault(run, [got], wanted):
                    disputed = " (ONNX's reference evaluator has a third answer)" if part.fault(run, wanted) else ""
                    return Verdict(WRONG, fault + disputed)
                note = f"as ONNX's reference evaluator has it, and not as ONNX Runtime: {fault}"
        return Verdict(RIGHT, note)

    def __str__(self):
        """ONNX's text syntax, with large weights as inputs, and then what the inputs hold."""
        model = self.model()
        for tensor in [tensor for tensor in model.graph.initializer if np.prod(tensor.dims) > 32]:
            model.graph.initializer.remove(tensor)
            model.graph.input.append(self.values[tensor.name].info(tensor.dims))
        lines = [onnx.printer.to_text(model)]
        for value in (self.values[each.name] for each in model.graph.input):
            held = (f"{list(a.shape)}" + (f" = {a.ravel().tolist()}" if a.size <= 8 else "") for a in value.arrays)
            lines.append(f"# {value.name}: {'a weight' if value.stored else ', then '.join(held)}")
        return "\n".join(lines)
