"""Computing in float16."""

import re

import numpy as np
import pytest

import pyqpipe
import small_models
from models import Net, random_inputs, run_onnx, snr
from pyqpipe import Error, Recipe

HALF = Recipe("fp16", compute="float16")


def types(model):
    """The op type and the result's element type of each ONNX op."""
    return re.findall(r'"onnx\.(?!Constant)(\w+)".*-> !torch.vtensor<\[[^]]*\],(\w+)>', str(model))


def wide(model):
    return {skip.name: skip.reason for skip in model.summary().skips if skip.kind == "float32"}


def exported(model, tmp_path, inputs):
    model.save(tmp_path / "half.onnx")
    return run_onnx(tmp_path / "half.onnx", inputs)


def chain(gain=1.0):
    net = Net()
    x = net.Relu(net.MatMul(net.input("x", [2, 64]), net.constant(gain * net.rng.normal(size=(64, 64))), name="first"))
    return net.model(net.MatMul(x, net.weight(64, 64), name="second"))


def test_it_halves_the_size_and_keeps_the_signature():
    half = pyqpipe.compress(chain(), HALF)
    assert half.signature == pyqpipe.load(chain()).signature
    assert half.summary().bytes_after == 2 * 2 * 64 * 64


def test_ops_to_skip():
    by_recipe = pyqpipe.compress(chain(), HALF.with_overrides({"op_type": "Relu", "compute": "float32"}))
    for half in by_recipe, pyqpipe.run_passes(chain(), "compute-float16{skip=Relu}"):
        assert ("Relu", "f32") in types(half) and types(half).count(("MatMul", "f16")) == 2
        assert list(wide(half)) == ["relu1"]
    with pytest.raises(Error, match="Did you mean 'Relu'"):
        pyqpipe.run_passes(chain(), "compute-float16{skip=Rellu}")


def test_masks_and_epsilons_are_safe(tmp_path):
    net = Net()
    x = net.MatMul(net.input("x", [4, 64]), net.weight(64, 64))
    mask = np.where(np.arange(4)[:, None] * 20 > np.arange(64), 0, np.finfo(np.float32).min)  # row 0 is all masked
    normalized = net.Div(x, net.Add(net.Abs(x), 1e-12, name="epsilon"))
    model = net.model(net.Softmax(net.Add(x, mask, name="masking"), axis=-1), normalized)
    (inputs,), half = random_inputs(model, 1), pyqpipe.compress(model, HALF)
    inputs["x"][1] = 0
    assert {"masking", "epsilon"} <= wide(half).keys()
    for actual, expected in zip(
        exported(half, tmp_path, inputs).values(), run_onnx(model, inputs).values(), strict=True
    ):
        assert snr(actual, expected) > 50
        np.testing.assert_array_equal(actual == 0, expected == 0)


def test_overflow_on_the_samples_is_reported_and_avoided(tmp_path):
    model = chain(gain=1e4)
    samples = random_inputs(model)
    assert any("without samples" in line for line in pyqpipe.compress(model, HALF).notices)
    half = pyqpipe.compress(model, HALF, samples)
    assert "overflow" in wide(half)["first"] and "overflow" in wide(half)["second"]
    assert snr(exported(half, tmp_path, samples[0])["second_out"], run_onnx(model, samples[0])["second_out"]) > 60


@pytest.mark.parametrize("make", [small_models.transformer, small_models.residual])
def test_it_compiles_and_stays_close(make):
    model = make()
    half, (inputs,) = pyqpipe.compress(model, HALF), random_inputs(model, 1)
    assert {dtype for op_type, dtype in types(half) if op_type in ("MatMul", "Conv", "Gemm")} == {"f16"}
    (actual,), (expected,) = (
        pyqpipe.Session(pyqpipe.compile(half)).run(inputs).values(),
        run_onnx(model, inputs).values(),
    )
    assert actual.dtype == np.float32 and snr(actual, expected) > 50
