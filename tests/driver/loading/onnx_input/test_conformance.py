"""The onnx package's own cases for the quantized ops, compiled and run.

Each runs twice: with all its operands fed, which takes plain arithmetic, and with all but the first stored in the
model, as quantizers write them, which takes the dialect's ops.
"""

import importlib
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case import node

import pyqpipe

MODULES = (
    *("convinteger", "dequantizelinear", "dynamicquantizelinear"),
    *("matmulinteger", "qlinearconv", "qlinearmatmul", "quantizelinear"),
)


def collect():
    """Importing a module makes its cases. `collect_testcases` would make those of every op, which is slow."""
    with warnings.catch_warnings(action="ignore"):
        for name in MODULES:
            importlib.import_module(f"{node.__name__}.{name}")
    return {case.name: case for case in node._NodeTestCases if case.name.split("_")[1] in MODULES}


CASES = collect()
PASSING = [name for name in CASES if not name.endswith("_expanded")]


def array(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def in_bytes(data):
    narrow = data.dtype.name in ("int2", "int4", "uint2", "uint4")
    return data.astype(data.dtype.name[:-1] + "8") if narrow else data


@pytest.fixture(scope="module", params=[pytest.param("fed", marks=pytest.mark.long), "stored"])
def results(request):
    """All the cases side by side in one model, since a compile takes seconds."""
    whole, feeds = helper.make_graph([], "cases", [], []), {}
    for name in PASSING:
        graph = onnx.compose.add_prefix_graph(CASES[name].model.graph, f"{name}/")
        whole.node.extend(graph.node)
        whole.output.extend(graph.output)
        for index, (value, data) in enumerate(zip(graph.input, CASES[name].data_sets[0][0], strict=True)):
            if index and request.param == "stored":
                whole.initializer.append(numpy_helper.from_array(array(data), value.name))
            else:
                whole.input.append(value)
                feeds[value.name] = in_bytes(array(data))
    return pyqpipe.Session(pyqpipe.compile(helper.make_model(whole), target="cpu"), threads=1).run(feeds)


def test_every_op_has_cases():
    assert {name.split("_")[1] for name in PASSING} == set(MODULES)


@pytest.mark.parametrize("name", PASSING)
def test_case(results, name):
    case = CASES[name]
    for value, data in zip(case.model.graph.output, case.data_sets[0][1], strict=True):
        actual, expected = results[f"{name}/{value.name}"], in_bytes(array(data))
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
