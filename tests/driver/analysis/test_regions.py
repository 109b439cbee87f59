"""The analysis of fake-quantized regions."""

import numpy as np
import pytest

import pyqpipe
from models import Net
from quantized import rounded


def coded(net, *shape, scale=2.0):
    return net.DequantizeLinear(net.input(f"x{len(net.inputs)}", shape, np.int8), np.float32(scale), np.int8(0))


def closed(net, value, scale=1.0):
    return net.QuantizeLinear(value, np.float32(scale), np.int8(0))


def dense(net, x, rows=256, depth=64):
    return net.Gemm(x, coded(net, rows, depth, scale=0.5), transB=1)


def two_layers(net):
    hidden = rounded(net, net.Relu(rounded(net, dense(net, coded(net, 128, 64)), 1.0)), 2.0)
    return net.Sigmoid(rounded(net, dense(net, hidden, 128, 256), 1.0))


def two_quantizes(net):
    shared = net.Exp(coded(net, 4))
    return [closed(net, shared), closed(net, net.Neg(shared))]


def diamond(net):
    top = net.Exp(coded(net, 4))
    return closed(net, net.Add(net.Neg(top), net.Abs(top)))


CASES = {
    "conv": (lambda net: closed(net, net.Conv(coded(net, 1, 3, 224, 224), coded(net, 16, 3, 5, 5))), {"Conv": 1}),
    "dense": (lambda net: closed(net, dense(net, coded(net, 128, 64))), {"Gemm": 1}),
    "two layers": (two_layers, {"Gemm": 2, "Relu": 1}),
    "pool": (lambda net: closed(net, net.MaxPool(coded(net, 1, 3, 224, 224), kernel_shape=[3, 3])), {"MaxPool": 1}),
    "movers": (
        lambda net: closed(net, net.Reshape(net.Transpose(coded(net, 1, 3, 224, 224), perm=[1, 0, 2, 3]), [3, -1])),
        {"Transpose": 1, "Reshape": 1},
    ),
    "concat": (
        lambda net: closed(net, net.Concat(*(coded(net, 1, 4, scale=each + 0.5) for each in range(4)), axis=1)),
        {"Concat": 1},
    ),
    "two quantizes": (two_quantizes, {"Exp": 2, "Neg": 1}),
    "diamond": (diamond, {"Exp": 1, "Neg": 1, "Abs": 1, "Add": 1}),
    "float input": (lambda net: closed(net, net.Add(net.Exp(coded(net, 4)), net.input("raw", [4]))), {}),
    "requantize": (lambda net: closed(net, coded(net, 4)), {}),
    "tail": (lambda net: net.Exp(coded(net, 4)), {}),
    "float constant": (lambda net: closed(net, net.Add(coded(net, 4), net.weight(4))), {"Add": 1}),
}


@pytest.mark.parametrize("name", CASES)
def test_op_counts(name):
    net, (build, expected) = Net(), CASES[name]
    assert pyqpipe.fake_quantized_op_counts(net.model(*np.atleast_1d(build(net)).tolist())) == expected


def test_chained_diamonds_count_each_op_once():
    net = Net()
    x = coded(net, 4)
    for _ in range(60):
        x = net.Add(net.Sin(x), net.Cos(x))
    assert pyqpipe.fake_quantized_op_counts(net.model(closed(net, x))) == {"Sin": 60, "Cos": 60, "Add": 60}


@pytest.mark.long
def test_a_long_chain_needs_no_recursion():
    net = Net()
    x = coded(net, 4)
    for _ in range(5000):
        x = net.Sin(x)
    assert pyqpipe.fake_quantized_op_counts(net.model(closed(net, x))) == {"Sin": 5000}


def test_the_report_names_the_op_that_keeps_a_region_in_float():
    net = Net()
    gate = rounded(net, net.Sigmoid(net.Relu(coded(net, 2, 8))), 0.01)
    proto = net.model(closed(net, net.Flatten(net.Softmax(net.Transpose(gate), name="culprit"), axis=0)))
    report = pyqpipe.region_report(proto)
    assert report.regions == 2 and [(each.node, each.op_type) for each in report.in_float] == [("culprit", "Softmax")]
    assert "culprit (Softmax) keeps the region" in str(pyqpipe.inspect(proto))
