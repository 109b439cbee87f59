"""Layers that reach the kernels by a rewrite, with free sizes, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from qpipe_dialect.context import ir_context
from qpipe_passes.graph import kind
from quantized import simulated


@ir_context()
def kinds(model):
    fused = pyqpipe.run_passes(model, "fuse,layout")
    return [kind(op) for op in fused.program.all_ops()]


def transposed(net, x, rank, channels, groups=1):
    def draw(low, high):
        return net.rng.integers(low, high + 1, rank).tolist()

    sizes, strides, dilations = draw(1, 5), draw(1, 4), draw(1, 2)
    slack = [(size - 1) * dilation // 2 for size, dilation in zip(sizes, dilations, strict=True)]
    pads = net.rng.integers(0, np.array(slack * 2) + 1).tolist()
    extra = net.rng.integers(0, strides).tolist()
    weight, bias = net.weight(channels, 3, *sizes), net.weight(3 * groups)
    steps = {"strides": strides, "dilations": dilations, "pads": pads, "output_padding": extra}
    return net.Relu(net.ConvTranspose(x, weight, bias, group=groups, **steps))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 4))])
def test_transposed_convolutions(seed):
    net = Net(seed)
    line, image = net.input("line", ["b", 4, "w"]), net.input("image", ["b", 4, "h", "w"])
    cases = (line, 1, 4), (line, 1, 4, 2), (image, 2, 4), (image, 2, 4, 2)
    proto = net.model(*(transposed(net, *case) for case in cases))
    assert "ConvTranspose" not in kinds(proto)
    session = pyqpipe.Session(pyqpipe.compile(proto), 1)
    for b, h, w in (1, 1, 1), (2, 5, 1), (3, 2, 19):
        (inputs,) = random_inputs(proto, 1, b=b, h=h, w=w)
        got = session.run(inputs)
        for name, wanted in run_onnx(proto, inputs).items():
            assert got[name].shape == wanted.shape
            np.testing.assert_allclose(got[name], wanted, atol=1e-5)


@pytest.mark.parametrize(
    "preset", ["w4", *(pytest.param(name, marks=pytest.mark.long) for name in ("lut4", "nf4", "fp16", "w8"))]
)
def test_a_compressed_transposed_convolution_stays_compressed(preset):
    net = Net()
    x, shapes = net.input("x", [1, 64, "h", 3]), [(32, 2, 2), (20, 4, 2), *[(16, 3, 3)] * (preset == "w4")]
    proto = net.model(*(net.ConvTranspose(x, net.weight(64, *shape), strides=[2, 2]) for shape in shapes))
    small, (inputs,) = pyqpipe.compress(proto, preset), random_inputs(proto, 1, h=4)
    assert "ConvTranspose" not in kinds(small)
    compiled = pyqpipe.compile(small)
    got = pyqpipe.Session(compiled, 1).run(inputs)
    assert not [notice for notice in compiled.notices if "decoded" in notice]
    assert min(snr(got[name], wanted) for name, wanted in simulated(small, inputs).items()) > 100


def test_a_network_stays_channels_last_past_resize_pad_slice_and_average():
    net = Net()
    y = net.Conv(net.input("x", ["b", 3, "h", "w"]), net.weight(5, 3, 1, 1))
    y = net.Resize(y, "", np.float32([1, 1, 2, 3]), mode="linear")
    y = net.Pad(y, np.int64([0, 1, 2, 0, 0, 0, 0, 1]))
    y = net.Slice(y, np.int64([1, -1]), np.int64([5, -99]), np.int64([1, 3]), np.int64([1, -1]))
    y = net.AveragePool(y, kernel_shape=[3, 2], strides=[2, 1])
    proto = net.model(net.Conv(y, net.weight(2, 4, 1, 1)))
    assert kinds(proto).count("Transpose") == 2
    session = pyqpipe.Session(pyqpipe.compile(proto), 1)
    for b, h, w in (1, 1, 1), (2, 7, 4):
        (inputs,) = random_inputs(proto, 1, b=b, h=h, w=w)
        np.testing.assert_allclose(*session.run(inputs).values(), *run_onnx(proto, inputs).values(), atol=1e-5)


def test_branches_and_loops_get_kernels():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
    g (float[1, 2, n] x, bool flag, int64 count) => (float[1, 2, n] y, float[1, 2, n] z)
    <float[2, 2, 1] w = {1, 2, -3, 4}, bool on = {1}> {
        y = If(flag) <
            then_branch = a () => (float[1, 2, n] p) { c = Conv(x, w)  p = Relu(c) },
            else_branch = b () => (float[1, 2, n] q) { d = Conv(x, w)  q = Add(d, x) }>
        z = Loop(count, on, x) <body = step (int64 i, bool going, float[1, 2, n] s) => (bool more, float[1, 2, n] t) {
            more = Identity(going)  e = Conv(s, w)  t = Add(e, y) }> }""")
    assert kinds(proto).count("qpipe.conv") == 3
    session = pyqpipe.Session(pyqpipe.compile(proto), 1)
    for flag, count, length in (True, 0, 1), (False, 3, 21), (True, 2, 5):
        x = np.random.default_rng(0).integers(-5, 5, (1, 2, length)).astype(np.float32)
        inputs = {"x": x, "flag": np.array(flag), "count": np.array(count)}
        got = session.run(inputs)
        assert all(np.array_equal(got[name], wanted) for name, wanted in run_onnx(proto, inputs).items())
