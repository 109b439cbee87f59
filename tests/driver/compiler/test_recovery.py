"""When IREE fails on a node, the node gets plain loops. A stand-in fails for as long as IREE is given its linalg."""

import re

import numpy as np
import onnx
import pytest

import pyqpipe
from conformance import oracle
from pyqpipe.compiler import building
from pyqpipe.compiler.iree_compile import CompilerFault, _explain
from pyqpipe.compiler.recovery import _search
from qpipe_passes.graph import before, onnx_op, replace

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
g (float[n, 2, 5, 6] x) => (float[n, 2, ?, ?] y, bool[n, 2, 5, 6] large) {
    [pool] p = AveragePool<kernel_shape = [5, 4], pads = [1, 1, 1, 1]>(x)
    [softmax] y = Softmax<axis = 2>(p)
    [mean] m = ReduceMean(x)
    [compare] large = Greater(x, m)
}""")
X = {"x": np.random.default_rng(0).standard_normal((3, 2, 5, 6), np.float32)}


def assert_right(compiled, model=MODEL):
    for got, wanted in zip(
        pyqpipe.Session(compiled, 1).run(X).values(), oracle.session(model).run(None, X), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_the_nodes_that_iree_names_get_plain_loops(monkeypatch):
    real, nodes = building.iree_compile, ["pool", "softmax", "mean", "compare"]

    def failing(source, *rest):
        if "plain_loops" not in source.read_text():
            raise CompilerFault("failed", "its vectors are too large", nodes)
        real(source, *rest)

    monkeypatch.setattr(building, "iree_compile", failing)
    compiled = pyqpipe.compile(MODEL, "cpu:portable")
    assert re.findall(r"(\w+): runs in pyqpipe's own plain loops.*too large", "\n".join(compiled.notices)) == nodes
    assert_right(compiled)


@pytest.mark.parametrize("culprits", [{"n0"}, {"n37"}, {"n99"}, {"n3", "n4"}])
def test_a_crash_that_names_no_node_is_narrowed_down(culprits):
    crash = CompilerFault("crashed")
    found = _search(lambda chosen: None if culprits <= set(chosen) else crash, [f"n{n}" for n in range(100)], crash)
    assert culprits <= set(found) and len(found) <= 3 * len(culprits)


def test_a_failure_that_stays_is_raised():
    with pytest.raises(pyqpipe.Error, match="still"):
        _search(lambda _: CompilerFault("still"), ["a", "b"], CompilerFault("first", nodes=["a"]))


def test_a_nodes_name_is_read_back_from_the_log():
    fault = _explain('<unknown>:0: error: loc(callsite("caf\\C3\\A9 \\22a\\\\b\\22" at "x")): too large.\n', 1)
    assert (fault.nodes, fault.cause) == (['café "a\\b"'], "too large")


def test_an_op_that_loading_would_rewrite_is_rewritten_in_a_saved_file(tmp_path):
    """Files of the first release hold such ops, and a user's pass may make them."""
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[n, 2, 5, 6] x) => (float[n, 2, 5, 6] y) {{ y = {} }}'

    def normalize(program):
        op = program.ops()[-2]
        with before(op):
            replace(op.result, onnx_op("LpNormalization", [op.input], op.result.type, axis=2, p=1))

    pyqpipe.run_passes(onnx.parser.parse_model(text.format("Relu(x)")), normalize).save(tmp_path / "old.mlir")
    wanted = onnx.parser.parse_model(text.format("LpNormalization<axis = 2, p = 1>(x)"))
    assert_right(pyqpipe.compile(tmp_path / "old.mlir"), wanted)


def test_a_gather_from_a_column_needs_no_second_compile():
    text = """<ir_version: 10, opset_import: ["": 20]> g (float[1, n, 2] x, float[1, m, 1] z) => (float[1, ?, 1] y) {
        a, b = Split<axis = 2, num_outputs = 2>(x)  y = Add(b, z) }"""
    compiled = pyqpipe.compile(onnx.parser.parse_model(text), "cpu:portable")
    inputs = {"x": np.float32([[[1, 2], [3, 4]]]), "z": np.float32([[[10]]])}
    assert len(compiled.notices) == 1  # that the target is portable
    assert pyqpipe.Session(compiled).run(inputs)["y"].tolist() == [[[12], [14]]]


def test_a_loop_with_no_count_needs_no_second_compile():
    text = """<ir_version: 10, opset_import: ["": 20]> g (float[3] x) => (float[3] y)
    <bool on = {1}, int64 last = {2}> {
        y = Loop("", on, x) <body = step (int64 i, bool c, float[3] s) => (bool going, float[3] next) {
            next = Add(s, s)  going = Less(i, last) }> }"""
    compiled = pyqpipe.compile(onnx.parser.parse_model(text))
    assert not compiled.notices and pyqpipe.Session(compiled).run({"x": np.float32([1, 2, 3])})["y"][2] == 24


def test_a_compile_that_does_not_end_is_stopped(monkeypatch):
    monkeypatch.setattr("pyqpipe.compiler.iree_compile._SECONDS", 0)
    monkeypatch.setattr("pyqpipe.compiler.iree_compile._BYTES_A_SECOND", 10**9)
    with pytest.raises(pyqpipe.Error, match=r"did not finish in 0 minutes.*--shape"):
        pyqpipe.compile(MODEL)
