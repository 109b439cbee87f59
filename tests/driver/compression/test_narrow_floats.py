"""The presets fp8 and mxfp4, against the formats' definitions and ONNX's reference evaluator."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import pyqpipe
from cuda_checks import emulated
from devices import need
from models import Net, random_inputs, run_onnx, snr
from pyqpipe import Recipe
from quantized import decoded, exported

FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FLOAT8 = np.array(
    [m * 2.0**-9 for m in range(8)] + [(8 + m) * 2.0 ** (e - 10) for e in range(1, 16) for m in range(8)]
)[:-1]


def nearest(values, grid):
    return np.sign(values) * grid[np.abs(np.abs(values)[..., None] - grid).argmin(-1)]


def layer(preset, rows=3):
    net = Net()
    weight = (net.rng.standard_normal((100, 24)) * 10 ** net.rng.uniform(-4, 0, (100, 24))).astype(np.float32)
    weight[:32, 0] = 0
    proto = net.model(net.MatMul(net.input("x", [rows, 100]), net.constant(weight, name="w")))
    return weight, pyqpipe.compress(proto, preset), random_inputs(proto, 1)[0]


def test_fp8_has_the_nearest_values():
    weight, small, _ = layer("fp8")
    scale = np.abs(weight).max(0) / 448
    np.testing.assert_allclose(decoded(small)["w"], nearest(weight / scale, FLOAT8) * scale, 1e-6)
    assert pyqpipe.inspect(small).weights[0].encoding == "8-bit table of float8 E4M3 per tensor, scaled per channel"


def test_mxfp4_has_powers_of_two_and_is_as_close_as_the_standards_rule():
    weight, small, _ = layer("mxfp4")
    scales, values = small.program.store["w.scale"].astype(float), decoded(small)["w"]
    assert scales.shape == (4, 24) and (np.frexp(scales)[0] == 0.5).all()
    for at, scale in enumerate(scales):
        block, ours = weight[32 * at :][:32], values[32 * at :][:32]
        np.testing.assert_array_equal(ours, nearest(block / scale, FLOAT4) * scale)
        usual = 2 ** (np.floor(np.log2(np.abs(block).max(0) + 1e-30)) - 2)
        theirs = nearest(block / usual, FLOAT4) * usual
        assert (np.square(ours - block).sum(0) <= np.square(theirs - block).sum(0) * 1.0001).all()


SLOW = ("cpu:x86-64-v3", "cpu:portable", "vulkan:generic", "emulated cuda")


@pytest.mark.parametrize("target", ["cpu", *(pytest.param(each, marks=pytest.mark.long) for each in SLOW)])
@pytest.mark.parametrize(("preset", "rows"), [("fp8", 1), ("mxfp4", 9), pytest.param("fp8", 9, marks=pytest.mark.long)])
def test_each_target(preset, rows, target):
    _, small, inputs = layer(preset, rows)
    if target == "emulated cuda":
        compiled = emulated(pyqpipe.run_passes(small, "fuse,layout").program)
    else:
        need(target)
        compiled = pyqpipe.compile(small, target)
    assert not [notice for notice in compiled.notices if "decoded" in notice]
    (actual,) = pyqpipe.Session(compiled).run(inputs).values()
    assert snr(actual, inputs["x"].astype(float) @ decoded(small)["w"]) > 100


@pytest.mark.parametrize(("preset", "kind"), [("fp8", "FLOAT8E4M3FN"), ("mxfp4", "FLOAT4E2M1")])
def test_onnx_has_the_narrow_type_and_comes_back_as_small(preset, kind):
    _, small, inputs = layer(preset)
    proto, expected = onnx.load_from_string(exported(small, exact=False)), inputs["x"] @ decoded(small)["w"]
    onnx.checker.check_model(proto, full_check=True)
    assert getattr(onnx.TensorProto, kind) in {tensor.data_type for tensor in proto.graph.initializer}
    assert snr(ReferenceEvaluator(proto).run(None, inputs)[0], expected) > 120
    assert snr(*run_onnx(exported(small), inputs, optimized=True).values(), expected) > 120
    back = pyqpipe.load(proto)
    np.testing.assert_array_equal(*decoded(back).values(), decoded(small)["w"])
    assert back.summary().bytes_after == small.summary().bytes_after


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
def test_a_file_that_rounds_its_weight_and_its_input(dtype):
    net = Net(opset=23)

    def rounded(value, scale):
        parameters = net.constant(scale, np.float32), net.constant(np.zeros(np.shape(scale), dtype))
        return net.DequantizeLinear(net.QuantizeLinear(value, *parameters), *parameters)

    y = net.MatMul(rounded(net.input("x", [2, 64]), 0.4), rounded(net.weight(64, 48), net.rng.uniform(0.05, 0.1, 48)))
    (inputs,) = random_inputs(proto := net.model(y), 1)
    model = pyqpipe.load(proto)
    assert snr(run_onnx(exported(model), inputs)[y], ReferenceEvaluator(proto).run(None, inputs)[0]) > 120
    assert model.summary().bytes_after < 64 * 48 * 1.5


@pytest.mark.parametrize("preset", ["fp8", "mxfp4"])
def test_with_pruning(preset):
    weight, small, _ = layer(Recipe(preset, prune={"threshold": 0.1}))
    values = decoded(small)["w"]
    assert not values[np.abs(weight) <= 0.1].any() and snr(values, weight * (np.abs(weight) > 0.1)) > 17
