"""The onnx package's node tests whose inputs and outputs are tensors of numbers."""

import contextlib
import functools
import importlib
import pickle
import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as node_tests
from onnx.reference import ReferenceEvaluator

from conformance.judging import RESULTS, RIGHT, WRONG, Case, Verdict, difference
from conformance.merging import graphs_in, values_in

# The operands whose last size counts axes or results, by position. No real file leaves that size free.
_PER_AXIS = {
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Expand", "GatherND", "Reshape", "ScatterND", "Split"), (1,)),
    **dict.fromkeys(("Reduce", "Squeeze", "Tile", "Unsqueeze", "Upsample"), (1,)),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "MaxUnpool": (2,),
    "Pad": (1, 3),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}


@dataclass
class NodeTest:
    name: str
    op: str  # for a test of a function's body, the function
    model: onnx.ModelProto
    inputs: dict
    outputs: list
    rtol: float
    atol: float
    per_axis: list[str]
    single: onnx.ModelProto  # the model, with the op as one node

    def check(self, runs):
        (got,) = runs
        if (wanted := self._drawn(got)) is not None:
            return self._against(got, wanted, "random, so only checked to be a possible draw")
        verdict = self._against(got, self.outputs, "")
        if verdict.kind == WRONG and (exact := self._in_float64()) and self._against(got, exact, "").kind == RIGHT:
            return Verdict(RIGHT, f"disputed: it has the answer in float64, and not the stored one. {verdict.detail}")
        return verdict

    def _against(self, outputs, wanted, note):
        for value, got, want in zip(self.model.graph.output, outputs, wanted, strict=True):
            rtol = max(self.rtol, 2**-6) if want.dtype.name == "bfloat16" else self.rtol  # as ONNX's runner has it
            if fault := difference(got, want, rtol, self.atol):
                return Verdict(WRONG, f"{value.name}: {fault}")
        return Verdict(RIGHT, note)

    def _in_float64(self):
        """A few stored answers have more rounding error than their test's tolerance allows."""
        wide = {name: each.astype(np.float64) if each.dtype.kind == "f" else each for name, each in self.inputs.items()}
        with contextlib.suppress(Exception):  # ONNX's evaluator lacks some ops in float64
            outputs = ReferenceEvaluator(self.single).run(None, wide)
            return [each.astype(stored.dtype) for each, stored in zip(outputs, self.outputs, strict=True)]

    def _drawn(self, got):
        """For a test that stores one draw of NumPy's generator, the outputs that would follow from our draw."""
        x, *rest = self.inputs.values() or [None]
        if got[0].shape != self.outputs[0].shape:
            return None
        if self.op == "Bernoulli":
            return [(got[0] != 0).astype(self.outputs[0].dtype)]
        if self.op == "Dropout" and len(rest) == 2 and all(rest):
            return [x * (got[0] != 0) / (1 - rest[0]), got[0] != 0][: len(got)]
        return None

    def fixed(self):
        return Case(self.name, self.model, [self.inputs], self.check)

    def symbolic(self, kept=()):
        """Each size of each input is a symbol of its own, but the last size of those in `kept`. No other is stated."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for graph in graphs_in(model.graph):
            del graph.value_info[:]
            for value in values_in(graph):
                for dim in value.type.tensor_type.shape.dim if value.type.HasField("tensor_type") else ():
                    dim.Clear()
        for number, value in enumerate(model.graph.input):
            dims = value.type.tensor_type.shape.dim
            for axis, dim in enumerate(dims):
                dim.dim_param = f"size_{number}_{axis}"
            if value.name in kept and dims:
                dims[-1].dim_value = self.inputs[value.name].shape[-1]
        return Case(self.name, model, [self.inputs], self.check)


def _is_numeric(value):
    return value.type.HasField("tensor_type") and value.type.tensor_type.elem_type != onnx.TensorProto.STRING


def _array(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def _converted(cases):
    by_name = {case.name: case for case in cases}
    for case in cases:
        graph = case.model.graph
        if not all(map(_is_numeric, (*graph.input, *graph.output))):
            continue
        single = by_name[re.sub(r"_expanded(_ver\d+)?$", "", case.name)].model
        node = single.graph.node[0]
        ((inputs, outputs),) = case.data_sets
        positions = _PER_AXIS.get("Reduce" if node.op_type.startswith("Reduce") else node.op_type, ())
        yield NodeTest(
            case.name.removeprefix("test_"),
            node.op_type,
            case.model,
            {value.name: _array(data) for value, data in zip(graph.input, inputs, strict=True)},
            [_array(data) for data in outputs],
            case.rtol,
            case.atol,
            [name for position, name in enumerate(node.input) if name and position in positions],
            single,
        )


def of_ops(ops):
    """Importing an op's module makes its tests, which is quick for most."""
    with warnings.catch_warnings(action="ignore"):
        for op in ops:
            importlib.import_module(f"{node_tests.__name__}.{op.lower()}")
    return [test for test in _converted(node_tests._NodeTestCases) if test.op in ops]


@functools.cache
def all_tests():
    """Making them all takes half a minute, so they are kept on disk."""
    path = RESULTS / f"onnx-{onnx.__version__}.pickle"
    if not path.exists():
        with warnings.catch_warnings(action="ignore"):
            cases = node_tests.collect_testcases()
        RESULTS.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(cases))
        partial.replace(path)
    return sorted(_converted(pickle.loads(path.read_bytes())), key=lambda test: (test.op, test.name))
