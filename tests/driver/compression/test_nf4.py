"""The preset nf4, against the format's published values and plain NumPy."""

import numpy as np
import onnx
import pytest

import pyqpipe
from cuda_checks import emulated
from devices import need
from models import Net, random_inputs, run_onnx, snr
from pyqpipe import Recipe
from quantized import decoded, exported, simulated

# As the QLoRA paper lists them, to seven places.
BELOW = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500]
VALUES = np.array([*BELOW, 0, 0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1])


def fake_quantized(weight, axis):
    """Each value is the nearest of the 16, times the largest magnitude of its 64 along `axis`, in float16."""
    blocks = []
    for block in np.split(weight, range(64, weight.shape[axis], 64), axis):
        others = range(1, weight.ndim) if weight.ndim > 2 else [axis]
        scale = np.abs(block).max(tuple(others), keepdims=True).astype(np.float16).astype(np.float64)
        blocks.append(VALUES[np.abs((block / scale)[..., None] - VALUES).argmin(-1)] * scale)
    return np.concatenate(blocks, axis)


@pytest.fixture(scope="module")
def built():
    """The model, its compressed form, an input, and ONNX Runtime's answers on NumPy's fake-quantized weights."""
    net, depth_axes = Net(), {"plain": 0, "turned": 1, "conv": 1}
    x, image = net.input("x", [3, 200]), net.input("image", [1, 128, 4, 4])  # the last block of 200 is short
    proto = net.model(
        net.MatMul(x, net.weight(200, 75, name="plain")),
        net.Gemm(x, net.weight(48, 200, name="turned"), transB=1),
        net.Conv(image, net.weight(24, 128, 3, 3, name="conv")),
    )
    small, (inputs,) = pyqpipe.compress(proto, "nf4"), random_inputs(proto, 1)
    oracle = onnx.load_from_string(proto.SerializeToString())
    for tensor in oracle.graph.initializer:
        weight = fake_quantized(onnx.numpy_helper.to_array(tensor), depth_axes[tensor.name])
        tensor.CopyFrom(onnx.numpy_helper.from_array(weight.astype(np.float32), tensor.name))
    return proto, small, inputs, run_onnx(oracle, inputs)


def assert_close(outputs, expected):
    assert min(snr(outputs[name], each) for name, each in expected.items()) > 100


def test_its_size_and_its_words(built):
    infos = {info.name: info for info in pyqpipe.inspect(built[1]).weights}
    assert infos["plain"].encoding == "4-bit table of NormalFloat per tensor, scaled in blocks of 64x1"
    assert infos["plain"].bytes == 200 * 75 // 2 + 4 * 75 * 2 + 16 * 4


@pytest.mark.parametrize("target", ["cpu", "vulkan:generic", pytest.param("emulated cuda", marks=pytest.mark.long)])
def test_each_target_multiplies_from_the_indices(target):
    net = Net()
    weight, inputs = net.rng.standard_normal((100, 24), np.float32), {"x": net.rng.random((1, 100), np.float32)}
    small = pyqpipe.compress(net.model(y := net.MatMul(net.input("x", [1, 100]), weight)), "nf4")
    assert not small.summary().skips
    if target == "emulated cuda":
        compiled = emulated(pyqpipe.run_passes(small, "fuse,layout").program)
    else:
        need(target)
        compiled = pyqpipe.compile(small, target)
    assert not [notice for notice in compiled.notices if "decoded" in notice]
    assert_close(pyqpipe.Session(compiled).run(inputs), {y: inputs["x"] @ fake_quantized(weight, 0)})


def test_the_onnx_file_is_as_small_and_answers_the_same(built):
    _, small, inputs, expected = built
    assert_close(run_onnx(file := exported(small), inputs), expected)
    assert len(file) < 1.25 * small.summary().bytes_after


def test_pruned_values_and_empty_blocks_are_zero():
    net = Net()
    weight = net.rng.standard_normal((128, 40), np.float32)
    weight[:64, 0] = 0
    proto = net.model(net.MatMul(net.input("x", [1, 128]), net.constant(weight, name="w")))
    small = pyqpipe.compress(proto, Recipe(weights="nf4", prune={"threshold": 1}))
    assert pyqpipe.inspect(small).weights[0].encoding.startswith("sparse")
    with np.errstate(invalid="ignore"):
        expected = fake_quantized(np.where(np.abs(weight) > 1, weight, 0), 0)
    np.testing.assert_allclose(decoded(small)["w"], expected, rtol=2e-6)


def test_gptq_beats_the_nearest_values_on_correlated_inputs():
    net = Net()
    proto = net.model(y := net.MatMul(net.input("x", [300, 128]), net.weight(128, 40)))
    mixing = net.rng.standard_normal((4, 128))
    seen, unseen = (
        {"x": np.float32(net.rng.standard_normal((300, 4)) @ mixing + net.rng.normal(0, 0.1, (300, 128)))}
        for _ in range(2)
    )
    nearest, guided = (
        snr(simulated(pyqpipe.compress(proto, "nf4", samples, check=False), unseen)[y], run_onnx(proto, unseen)[y])
        for samples in (None, [seen])
    )
    assert guided > nearest + 6


def test_other_bits_are_refused():
    with pytest.raises(pyqpipe.Error, match="nf4 has 4 bits"):
        Recipe("nf4", weights={"bits": 8})
