"""Whole models with their CUDA kernels, emulated, against ONNX Runtime."""

import numpy as np
import pytest

import pyqpipe
from cuda_checks import emulated, spills
from models import Net, random_inputs, run_onnx, snr
from pyqpipe.compiler import building as compiler
from pyqpipe.compiler.targets import find_target
from qpipe_dialect.context import ir_context
from qpipe_passes import pipeline


def fused(model):
    return pipeline.run(pyqpipe.load(model).program, "fuse")


def lowered(model, target):
    with ir_context():
        program = compiler.lowered(fused(model), find_target(target))
        return str(program.module), program.notices


def attention(features=20):
    """The keys fill one block of 16 and part of another, and the length is not fixed."""
    net = Net()
    query, key, value = (net.input(name, [2, "tokens", 3, features]) for name in ("query", "key", "value"))
    scores = net.MatMul(net.Transpose(query, perm=[0, 2, 1, 3]), net.Transpose(key, perm=[0, 2, 3, 1]))
    weights = net.Softmax(net.Add(net.Mul(scores, 0.7), net.input("mask", [2, 1, 1, "tokens"])), axis=-1)
    mixed = net.Transpose(net.MatMul(weights, net.Transpose(value, perm=[0, 2, 1, 3]), name="mix"), perm=[0, 2, 1, 3])
    rows = net.Add(net.Reshape(mixed, [2, -1, 3 * features]), 5.0)
    return net.model(net.LayerNormalization(rows, net.weight(3 * features), net.weight(3 * features)))


def test_attention_and_layer_norm(tmp_path):
    model = attention()
    session = pyqpipe.Session(emulated(fused(model)), 1)
    for tokens in (1, 21, 70):
        [inputs] = random_inputs(model, 1, tokens=tokens)
        inputs["mask"][0, ..., 1:18] = np.finfo(np.float32).min
        inputs["mask"][1, ..., : tokens - 2] = -np.inf
        [actual], [expected] = session.run(inputs).values(), run_onnx(model, inputs).values()
        np.testing.assert_allclose(actual, expected, atol=2e-5, strict=True)
    assert list(spills(pyqpipe.compile(model, "cuda:sm_80"), tmp_path).values()) == [0, 0]


@pytest.mark.long
def test_slices_and_concatenations_that_start_anywhere():
    """IREE reads and writes them in place, where a wide access would fault."""
    net = Net()
    x = net.input("x", [1, 35])
    y = net.MatMul(net.Slice(x, [3], [35], [1]), net.weight(32, 8))
    model = net.model(net.Concat(net.input("head", [1, 3]), y, axis=1))
    [inputs] = random_inputs(model, 1)
    [actual], [expected] = (
        pyqpipe.Session(emulated(fused(model)), 1).run(inputs).values(),
        run_onnx(model, inputs).values(),
    )
    np.testing.assert_allclose(actual, expected, atol=2e-6)


@pytest.mark.long
def test_a_model_that_computes_in_float16():
    net = Net()
    x = net.Relu(net.Conv(net.input("x", [1, 32, 5, 5]), net.weight(32, 32, 3, 3), net.weight(32), pads=[1] * 4))
    model = net.model(net.Relu(net.Add(net.Conv(x, net.weight(32, 32, 1, 1), net.weight(32)), x)))
    halves, [inputs] = pyqpipe.compress(model, pyqpipe.Recipe("fp16", compute="float16")), random_inputs(model, 1)
    text, notices = lowered(halves, "cuda:sm_75")
    assert not any("portable" in notice for notice in notices)
    assert text.count('"flow.dispatch"') == 2 and "nvvm.mma.sync" in text
    assert [name for name in ("onnx.Conv", "onnx.Add", "onnx.Relu") if name in text] == []
    assert text.count('"onnx.Cast"') == 2  # of the input and of the output
    [actual] = pyqpipe.Session(emulated(fused(halves)), 1).run(inputs).values()
    assert snr(actual, *run_onnx(model, inputs).values()) > 60


@pytest.mark.parametrize(
    ("features", "target", "reason"),
    [(20, "cuda:sm_75", "sm_75 take no float32"), (18, "cuda:sm_86", "the size of its heads is not a multiple of 4")],
)
def test_a_fallback_is_reported(features, target, reason):
    text, [notice] = lowered(attention(features), target)
    assert notice.startswith("mix: takes the portable lowering") and reason in notice and "onnx.Softmax" in text


@pytest.mark.parametrize("target", ["cuda:portable", "cuda:sm_90-portable"])
def test_the_portable_variant_has_no_generated_kernel(target):
    assert "nvvm" not in lowered(attention(), target)[0]
    assert find_target(find_target(target).name) == find_target(target)
