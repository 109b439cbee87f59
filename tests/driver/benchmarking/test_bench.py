"""`bench` reports every figure, and its profile names the model's own nodes. No test here depends on a speed."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from typer.testing import CliRunner

import pyqpipe
from pyqpipe.cli import app

MODEL = """<ir_version: 10, opset_import: ["": 20]>
timed (float[batch, 64] x) => (float[batch, 8] y) {
    [first] a = MatMul(x, w1)
    b = Relu(a)
    [second] c = MatMul(b, w2)
    [third] d = MatMul(c, w3)
    [tail] y = Cos(d)
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng, model = tmp_path_factory.mktemp("bench"), np.random.default_rng(0), onnx.parser.parse_model(MODEL)
    for name, columns in {"w1": 64, "w2": 64, "w3": 8}.items():
        model.graph.initializer.append(
            numpy_helper.from_array(rng.standard_normal((64, columns), np.float32) / 8, name)
        )
    model.graph.node[0].name, model.graph.node[-1].name = 'fírst "one"', 'täil "two"'
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "data.npz", x=rng.standard_normal((16, 64), np.float32))
    return folder


@pytest.fixture(scope="module")
def report(folder):
    recipe = ["--recipe", "w8a8", "--calibration", str(folder / "data.npz")]
    options = ["--shape", "x=4x64", "--threads", "2", "--seconds", "0.01", "--profile", "--json"]
    result = CliRunner().invoke(app, ["bench", str(folder / "model.onnx"), *recipe, *options], catch_exceptions=False)
    return json.loads(result.stdout)


def test_float_is_measured_beside_compressed(report):
    small, full = report["timings"]
    assert (small["name"], full["name"], report["threads"], report["shapes"]) == ("model", "float", 2, {"x": [4, 64]})
    for each in (small, full, report["onnx_runtime"]):
        assert 0 < each["fastest_tenth_ms"] <= each["median_ms"] <= each["slowest_tenth_ms"]
        assert min(each["samples_per_second"], each["load_ms"], each["file_bytes"]) > 0
        assert each["calls"] >= 5


def test_the_profile_names_nodes_and_their_sums(report):
    sums = {each["node"]: each["sums"] for each in report["nodes"] if each["kernel"] == "contraction"}
    assert sums == {'fírst "one"': "integer", "second": "integer", "third": "float"}
    assert 'täil "two"' in [each["node"] for each in report["nodes"] if each["kernel"] == "loops"]
    assert sum(each["multiplies"] for each in report["nodes"]) == 4 * 64 * (64 + 64 + 8)


@pytest.mark.long
def test_a_compiled_file_is_timed_but_not_profiled(folder):
    pyqpipe.compile(folder / "model.onnx").save(path := folder / "model.vmfb")
    result = pyqpipe.bench(path, seconds=0.01)
    assert "median, ms" in str(result)
    assert "dynamic dimension was set to 1" in result.notices[0]
    with pytest.raises(pyqpipe.Error, match=r"Profile the \.mlir"):
        pyqpipe.bench(path, by_node=True)
