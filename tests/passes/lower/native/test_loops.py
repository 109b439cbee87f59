"""pyqpipe's own loops against ONNX Runtime, at sizes on either side of each vector, run and block."""

import functools
import zipfile

import numpy as np
import onnx
import pytest

import pyqpipe
from conformance import oracle
from devices import need
from models import Net, random_inputs, run_onnx
from pyqpipe.compiler import building
from qpipe_passes.lower.native import library

HEAD = '<ir_version: 10, opset_import: ["": 20]> g '
MODEL = onnx.parser.parse_model(
    HEAD
    + """(float[a, b, c] x, float[b, 1] column, uint8[a, b, c] codes, float[a, c, 3] pixels)
=> (float[a, b, c] gated, float[a, c, b] turned, uint8[a, ?, c] joined, float[a, b, 1] along, float[a, 1, c] across,
    float[a, 3, c] planes, float[a, c, 3] scaled, bool[a, b, c] above, float[a, ?, ?] padded, int32[a, b, 1] counts)
<int64[1] one = {1}, int64[1] two = {2}, int64[1] far = {99999}, float[3] gains = {1, 2, 3},
 int64[6] pads = {0, 2, 1, 0, 0, 3}> {
    shifted = Add(x, column)
    gate = Sigmoid(shifted)
    gated = Mul(shifted, gate)
    turned = Transpose<perm = [0, 2, 1]>(x)
    rest = Slice(codes, one, far, one)
    joined = Concat<axis = 1>(rest, codes)
    squares = Mul(x, x)
    along = ReduceSum(squares, two)
    across = ReduceSum(squares, one)
    planes = Transpose<perm = [0, 2, 1]>(pixels)
    scaled = Mul(pixels, gains)
    above = Greater(x, column)
    padded = Pad(gate, pads)
    whole = Cast<to = 6>(above)
    counts = ReduceSum(whole, two)
}"""
)
EDGES = [(1, 1, 1), (0, 3, 5), (2, 0, 5), (2, 3, 0), (1, 2, 4097), (1, 4099, 2), (2, 65, 257), (3, 16, 64)]


@functools.cache
def session(target):
    need(target)
    return pyqpipe.Session(pyqpipe.compile(MODEL, target), 2)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cpu:x86-64-v3", marks=pytest.mark.long)])
def test_free_sizes(target):
    rng, reference = np.random.default_rng(0), oracle.session(MODEL)
    for a, b, c in [*EDGES, *rng.integers(1, [4, 90, 90], (20, 3))]:
        shapes = {"x": (a, b, c), "column": (b, 1), "pixels": (a, c, 3)}
        inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        inputs["codes"] = rng.integers(0, 256, (a, b, c), np.uint8)
        for (name, got), wanted in zip(session(target).run(inputs).items(), reference.run(None, inputs), strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, 2e-5, 1e-6, err_msg=f"{name} at {a, b, c}")


@pytest.mark.parametrize("shape", [(1, 2_000_000, 1), (1, 1, 2_000_000)])
def test_a_long_sum_keeps_its_digits(shape):
    inputs = {"x": np.full(shape, 0.3, np.float32), "column": np.zeros((shape[1], 1), np.float32)}
    inputs |= {"codes": np.zeros(shape, np.uint8), "pixels": np.zeros((1, shape[2], 3), np.float32)}
    outputs = session("cpu").run(inputs)
    np.testing.assert_allclose(max(outputs["along"].max(), outputs["across"].max()), 180_000, 1e-4)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cpu:x86-64-v3", marks=pytest.mark.long)])
def test_products_of_computed_matrices(target):
    need(target)
    text = """(float[b, m, k] x, float[b, k, n] y, float[k, 40] z) => (float[b, m, n] free, float[b, m, 40] fixed) {
        free = MatMul(x, y)  fixed = MatMul(x, z) }"""
    compiled, rng = pyqpipe.compile(onnx.parser.parse_model(HEAD + text), target), np.random.default_rng(0)
    edges = [(1, 1, 1, 1), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0), (1, 6, 2, 64), (2, 70, 90, 129)]
    for b, m, k, n in [*edges, *rng.integers(1, [3, 15, 9, 140], (20, 4))]:
        x, y, z = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((b, m, k), (b, k, n), (k, 40)))
        got = pyqpipe.Session(compiled, 2).run({"x": x, "y": y, "z": z})
        assert np.array_equal(got["free"], x @ y) and np.array_equal(got["fixed"], x @ z), (b, m, k, n)


def test_a_sum_of_more_tensors_than_a_kernel_takes():
    names = [f"x{number}" for number in range(40)]
    pairs = " ".join(f"s{at} = Sub(x{2 * at}, x{2 * at + 1})" for at in range(20))
    total = ", ".join(f"s{at}" for at in range(20))
    text = f"({', '.join(f'float[5] {name}' for name in names)}) => (float[5] y) {{ {pairs} y = Sum({total}) }}"
    arrays = np.random.default_rng(0).integers(0, 99, (40, 5)).astype(np.float32)
    compiled = pyqpipe.compile(onnx.parser.parse_model(HEAD + text))
    got = pyqpipe.Session(compiled, 1).run(dict(zip(names, arrays, strict=True)))["y"]
    assert got.tolist() == (arrays[::2] - arrays[1::2]).sum(0).tolist()


def test_iree_generates_no_code(monkeypatch):
    real, sources = building.iree_compile, []
    monkeypatch.setattr(building, "iree_compile", lambda *all: (sources.append(all[0].read_text()), real(*all)))
    pyqpipe.compile(onnx.parser.parse_model(HEAD + "(float[n, 7] x) => (float[n, 7] y) { y = Softmax(x) }"))
    assert not any(name in sources[0] for name in ("linalg.", "_slice", "llvm.func", "onnx.Softmax"))


def test_a_kernel_that_iree_drops_leaves_the_others_their_places(monkeypatch):
    """IREE removes an entry point whose only launch it finds to be dead."""
    real = library._Launch.rewrite

    def skip_first(launch, entry, *rest):
        if entry[-1] != "loops_2":
            return real(launch, entry, *rest)
        launch.op.result.replace_all_uses_with(list(launch.op.operands)[-1])
        return launch.op.erase()

    monkeypatch.setattr(library._Launch, "rewrite", skip_first)
    text = "(float[2] x) => (float[2] a, float[2] b, float[2] c) { a = Exp(x) b = Neg(x) c = Abs(x) }"
    outputs = pyqpipe.Session(pyqpipe.compile(onnx.parser.parse_model(HEAD + text))).run({"x": np.float32([1, -2])})
    assert [each.tolist() for each in outputs.values()] == [[1, -2], [-1, 2], [1, 2]]


def test_libraries_whose_entry_points_look_alike_keep_their_own_code():
    net = Net()
    proto = net.model(*(net.Add(x := net.input(f"x{size}", [size]), net.Abs(x)) for size in range(2, 25)))
    compiled, (inputs,) = pyqpipe.compile(proto), random_inputs(proto, 1)
    assert sum(name.startswith("kernels_") for name in zipfile.ZipFile(compiled.path).namelist()) == 3
    np.testing.assert_equal(pyqpipe.Session(compiled, 1).run(inputs), run_onnx(proto, inputs))
