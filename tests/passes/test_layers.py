"""Equalization, bias correction and the choice of run-time scales."""

import numpy as np
import pytest

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from pyqpipe.recipe import Recipe
from qpipe_passes.plan.records import MEANS, SMOOTHED_RANGE
from quantized import computing_ops, file_check, marks, quantize, simulated, statistics_of, w8a8

CHANNELS = 32
OUTLIERS = np.where(np.arange(CHANNELS) == 5, 100.0, 1.0)
PLAIN = {"scales": "static", "equalize": False, "correct_bias": False}


def damped(net, *shape, axis=0):
    """A weight that reads the outlier channel as weakly as that is large."""
    return net.constant(net.rng.standard_normal(shape) / 6 / OUTLIERS.reshape(-1, *(1,) * (len(shape) - axis - 1)))


def image_with_outliers(net):
    return net.Mul(net.Tanh(net.input("x", [2, CHANNELS, 4, 4])), OUTLIERS.reshape(-1, 1, 1))


def rows_with_outliers(net):
    return net.Mul(net.Tanh(net.input("x", [40, CHANNELS])), OUTLIERS)


READERS = {
    "matmul": lambda net: net.MatMul(rows_with_outliers(net), damped(net, CHANNELS, CHANNELS)),
    "gemm": lambda net: net.Gemm(
        rows_with_outliers(net),
        damped(net, CHANNELS, CHANNELS, axis=1),
        np.full((1, CHANNELS), 0.01),
        alpha=0.5,
        beta=2.0,
        transB=1,
    ),
    "conv": lambda net: net.Conv(image_with_outliers(net), damped(net, CHANNELS, CHANNELS, 1, 2, axis=1)),
    "depthwise": lambda net: net.Conv(image_with_outliers(net), damped(net, CHANNELS, 1, 3, 3), group=CHANNELS),
    "transposed": lambda net: net.ConvTranspose(
        image_with_outliers(net), damped(net, CHANNELS, 16, 2, 2), net.weight(CHANNELS), group=2, strides=[2, 2]
    ),
}


def closeness(proto, model, inputs):
    actual = simulated(model, inputs)
    return min(snr(actual[name], expected) for name, expected in run_onnx(proto, inputs).items())


@pytest.mark.parametrize("reader", READERS)
def test_equalization_is_exact_in_float_and_gains_once_quantized(reader):
    net = Net()
    proto = net.model(READERS[reader](net))
    model, (unseen, *samples) = pyqpipe.load(proto), random_inputs(proto, 4)
    statistics = statistics_of(model, samples)
    smoothed = pyqpipe.run_passes(model, "plan-weights,smooth-quant", recipe=w8a8(), calibration=statistics)
    assert len(marks(smoothed, SMOOTHED_RANGE)) == 1 and closeness(proto, smoothed, unseen) > 120
    plain, equalized = (pyqpipe.compress(model, recipe, statistics) for recipe in (w8a8(**PLAIN), w8a8()))
    assert closeness(proto, plain, unseen) < 15 and closeness(proto, equalized, unseen) > 33


@pytest.mark.parametrize("reader", READERS)
def test_bias_correction_restores_the_mean(reader):
    net = Net()
    proto = net.model(result := READERS[reader](net))
    inputs = {"x": random_inputs(proto, 1)[0]["x"] / 4 + 0.7}
    expected, shifts = run_onnx(proto, inputs)[result], []
    for correct in False, True:
        model = quantize(proto, w8a8({"bits": 4, "rounding": "nearest"}, correct_bias=correct), [inputs])
        assert not marks(model, MEANS)
        shifts.append(
            np.abs(np.moveaxis(simulated(model, inputs)[result] - expected, 1, 0).reshape(CHANNELS, -1).mean(1)).mean()
        )
    assert shifts[1] < shifts[0] / 4


def test_a_matmul_keeps_its_add_as_its_bias():
    net = Net()
    proto = net.model(net.Add(net.weight(8), net.MatMul(net.Exp(net.input("x", [2, 3, 16])), net.weight(16, 8))))
    assert computing_ops(quantize(proto)) == "Exp Q DQ MatMul Add"


def encoder(net):
    """A norm with outliers feeds two layers and a shortcut, and a GELU with outliers feeds a third."""
    normal = net.LayerNormalization(net.input("x", [2, 20, CHANNELS]), net.constant(OUTLIERS), net.weight(CHANNELS))
    side, wide = (net.MatMul(normal, damped(net, CHANNELS, CHANNELS)) for _ in range(2))
    last = net.MatMul(net.Gelu(net.Mul(wide, OUTLIERS)), damped(net, CHANNELS, CHANNELS))
    return side, net.Add(last, normal)


@pytest.mark.parametrize("target", ["cpu", "cpu:portable"])
def test_factors_cost_no_pass_of_their_own(target):
    net = Net()
    proto = net.model(*encoder(net))
    model, (inputs, _) = quantize(proto), random_inputs(proto, 2)
    checks = """
    CHECK: [[NORM:%[0-9]+]]:2 = "qpipe.layer_norm"(%arg0, %{{[0-9]+}}, %{{[0-9]+}}, %{{[0-9]+}})
    CHECK: "qpipe.matmul"([[NORM]]#1
    CHECK: [[WIDE:%[0-9]+]] = "qpipe.matmul"([[NORM]]#1{{.*}}"gelu", [], unit>, #qpipe.step<"mul"{{.*}}"quantize"
    CHECK: "qpipe.matmul"([[WIDE]], {{.*}}[[NORM]]#0)
    """
    file_check(fused := pyqpipe.run_passes(model, "fuse"), checks)
    assert computing_ops(fused) == "qpipe.layer_norm qpipe.matmul qpipe.matmul qpipe.matmul"
    assert closeness(proto, model, inputs) > 30
    compiled = pyqpipe.Session(pyqpipe.compile(model, target)).run(inputs)
    assert all(snr(compiled[name], expected) > 55 for name, expected in simulated(model, inputs).items())


def test_no_factors_where_they_are_of_no_use_or_would_cost():
    net = Net()
    x = net.input("x", [2, CHANNELS, 4, 4])
    shortcut = net.Conv(x, net.constant(np.diag(OUTLIERS)[..., None, None]))
    block = net.Add(net.Conv(shortcut, damped(net, CHANNELS, CHANNELS, 1, 1, axis=1)), shortcut)
    block = net.Conv(net.Relu(block), damped(net, CHANNELS, CHANNELS, 1, 1, axis=1))
    tied, rows = damped(net, CHANNELS, CHANNELS), net.Mul(net.input("rows", [9, CHANNELS]), OUTLIERS)
    assert "equalized" not in str(quantize(net.model(block, net.MatMul(rows, tied), net.MatMul(net.Neg(rows), tied))))


def test_run_time_scales_only_where_static_ones_hurt():
    net = Net()
    results = [
        net.MatMul(net.input(name, [4000, 64]), net.weight(64, 64), name=name + "_layer") for name in ("even", "spiky")
    ]
    (inputs,) = random_inputs(proto := net.model(*results), 1)
    inputs["spiky"][:64] = np.diag(np.resize([100, -100], 64))  # every channel has an outlier, in a few rows
    auto, static = (quantize(proto, recipe, [inputs]) for recipe in ("w8a8", Recipe("w8a8", activations="static")))
    assert [notice.partition(":")[0] for notice in auto.notices] == ["spiky_layer"] and not static.notices
    assert closeness(proto, auto, inputs) > closeness(proto, static, inputs) + 10


def test_means_leave_out_the_tokens_that_no_query_attends_to():
    net = Net()
    x, mask = net.input("x", [2, 6, 8]), net.input("mask", [2, 1, 1, 6])
    query, key, value = (
        net.Transpose(net.Reshape(net.MatMul(x, net.weight(8, 8)), [2, 6, 2, 4]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    proto = net.model(net.MatMul(net.Softmax(net.Add(net.MatMul(query, key), mask)), value))
    real = np.arange(6) < [[2], [4]]
    tokens = np.where(real[..., None], net.rng.standard_normal((2, 6, 8)), 9).astype(np.float32)
    inputs = {"x": tokens, "mask": np.where(real, 0, -1e4).astype(np.float32).reshape(2, 1, 1, 6)}
    channels = statistics_of(pyqpipe.load(proto), [inputs]).tensors["x"].channels
    np.testing.assert_allclose(channels.mean, tokens[real].mean(0), atol=1e-6)
    assert (channels.high == 9).all()
