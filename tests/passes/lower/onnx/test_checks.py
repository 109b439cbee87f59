"""What is wrong only when the model runs stops the call, and names the node."""

import numpy as np
import onnx
import pytest

import pyqpipe

MODEL = """<ir_version: 10, opset_import: ["": 20]>
g (float[a, 3] x, float[b, 3] y, float[2, c] z, float[d, 2] w, int64[2] rows, int64[1, 2] places, int32[2] divisors,
   float[t] flat, int64[1] k)
=> (float[?, 3] sum, float[2, 3] product, float[?, 5] both, float[2, 3] picked, float[?, 3] written, int32[2] ratios,
    float[?, 4] folded, float[?] best, int64[?] where)
<int64[1] one = {1}, float[1] seven = {7}, int32[1] hundred = {100}, int64[2] fours = {-1, 4}> {
    [add] sum = Add(x, y)
    [matmul] product = MatMul(z, x)
    [concat] both = Concat<axis = 1>(x, w)
    next = Add(rows, one)
    [gather] picked = Gather(x, next)
    [scatter] written = ScatterND(x, places, seven)
    [divide] ratios = Div(hundred, divisors)
    [reshape] folded = Reshape(flat, fours)
    [top] best, where = TopK(flat, k)
}"""


@pytest.fixture(scope="module")
def session():
    return pyqpipe.Session(pyqpipe.compile(onnx.parser.parse_model(MODEL)), 1)


def inputs(b=4, c=4, d=4, t=8, **given):
    rng, shapes = np.random.default_rng(0), {"x": (4, 3), "y": (b, 3), "z": (2, c), "w": (d, 2), "flat": (t,)}
    integers = {"rows": [2, -5], "places": [[-1, 2]], "divisors": [-7, 3], "k": [2]} | given
    floats = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return floats | {name: np.array(each) for name, each in integers.items()}


@pytest.mark.parametrize("sizes", [{}, {"b": 1}, {"t": 0, "k": [0]}])
def test_what_fits_runs(session, sizes):
    given = inputs(**sizes)
    x, y, z, w, flat = list(given.values())[:5]
    written, order = x.copy(), np.argsort(-flat)[: given["k"][0]]
    written[3, 2] = 7
    wanted = x + y, z @ x, np.hstack([x, w]), x[[3, 0]], written, [-14, 33], flat.reshape(-1, 4), flat[order], order
    for actual, expected in zip(session.run(given).values(), wanted, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": 3}, "'add' .* differ in size"),
        ({"c": 5}, "'matmul' .* differ in size"),
        ({"d": 2}, "'concat' .* differ in size"),
        ({"rows": [3, 0]}, "'gather' .* out of range"),
        ({"rows": [0, -6]}, "'gather' .* out of range"),
        ({"rows": [0, 2**32]}, "'gather' .* out of range"),
        ({"places": [[0, 3]]}, "'scatter' .* out of range"),
        ({"divisors": [1, 0]}, "'divide' .* by zero"),
        ({"t": 10}, "'reshape' .* does not fit"),
        ({"k": [9]}, "'top' .* more elements"),
    ],
)
def test_what_does_not_fit_names_the_node(session, change, message):
    with pytest.raises(pyqpipe.Error, match=message):
        session.run(inputs(**change))
    assert session.run(inputs())["ratios"].tolist() == [-14, 33]


def test_a_compressed_table_checks_computed_indices_and_run_time_scales_keep_nan():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
    g (int64[n] rows, float[3, 64] x) => (float[n, 64] picked, float[3, 64] y) <int64 one = {1}> {
        next = Add(rows, one)
        [gather] picked = Gather(table, next)
        y = MatMul(x, table)
    }""")
    table = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    x, small = table[:3].copy(), pyqpipe.compress(model, "w8a8-dynamic")
    x[1, 5] = np.nan
    for target in ("cpu", "cpu:portable"):
        session = pyqpipe.Session(pyqpipe.compile(small, target), 1)
        outputs = session.run({"rows": np.array([62]), "x": x})
        np.testing.assert_allclose(outputs["picked"], table[63:], atol=0.05)
        np.testing.assert_allclose(outputs["y"], x @ table, atol=0.6)
        with pytest.raises(pyqpipe.Error, match=r"'gather' .* out of range"):
            session.run({"rows": np.array([63]), "x": x})
