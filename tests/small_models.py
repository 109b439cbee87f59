"""The models of the cross-target suite. Each has weights large enough to be compressed."""

import functools
from types import SimpleNamespace

import numpy as np

import pyqpipe
from models import Net, random_inputs


def residual():
    """With the two patterns that stock IREE gets wrong on GPUs: a padded max pool, and a strided 1x1 shortcut."""
    net = Net()
    x = net.Relu(net.Conv(net.input("x", [1, 16, 12, 12]), net.weight(32, 16, 3, 3), net.weight(32), pads=[1] * 4))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, name="pool")
    branch = net.Conv(x, net.weight(72, 32, 3, 3), net.weight(72), pads=[1] * 4, strides=[2, 2], name="branch")
    shortcut = net.Conv(x, net.weight(72, 32, 1, 1), strides=[2, 2], name="shortcut")
    x = net.Flatten(net.GlobalAveragePool(net.Relu(net.Add(branch, shortcut))))
    return net.model(net.Gemm(x, net.weight(72, 40), net.weight(40), name="classifier"))


def depthwise():
    net = Net()
    x = net.Clip(net.Conv(net.input("x", [1, 16, 6, 6]), net.weight(240, 16, 1, 1)), 0.0, 6.0)
    x = net.HardSwish(net.Conv(x, net.weight(240, 1, 3, 3), net.weight(240), group=240, pads=[1] * 4, strides=[2, 2]))
    return net.model(net.Conv(x, net.weight(24, 120, 1, 1), group=2))


def transformer(tokens=8):
    net = Net()
    x = net.input("x", [1, tokens, 64])

    def linear(x, rows, columns):
        return net.Add(net.MatMul(x, net.weight(rows, columns)), net.weight(columns))

    def heads(order):
        return net.Transpose(net.Reshape(linear(x, 64, 64), [1, -1, 2, 32]), perm=order)

    scores = net.Mul(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 32**-0.5)
    mixed = net.MatMul(net.Softmax(scores, axis=-1), heads([0, 2, 1, 3]))
    mixed = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [1, -1, 64])
    x = net.LayerNormalization(net.Add(linear(mixed, 64, 64), x), net.constant(np.ones(64)), net.weight(64))
    return net.model(net.Add(linear(net.Gelu(linear(x, 64, 96)), 96, 64), x))


def embedding():
    """A table that Gather and MatMul share, and a dynamic length."""
    net = Net()
    table = net.constant(net.rng.standard_normal((100, 64)), name="table")
    x = net.Gather(table, net.input("ids", [1, "tokens"], np.int64))
    return net.model(net.MatMul(net.Tanh(net.MatMul(x, net.weight(64, 64))), net.Transpose(table)))


def odd_sizes():
    """No size is a multiple of a vector, a block or a word."""
    net = Net()
    x = net.Conv(net.input("x", [3, 7, 9, 5]), net.weight(37, 7, 3, 3), dilations=[2, 1], pads=[1, 0, 0, 2])
    x = net.Reshape(net.LeakyRelu(x), [3, 30, 37])
    return net.model(net.Add(net.MatMul(x, net.weight(37, 67)), net.weight(67)))


MODELS = {make.__name__: make for make in (residual, depthwise, transformer, embedding, odd_sizes)}


def samples(model, count, seed):
    return random_inputs(model, count, seed, integers=100, tokens=11)


@functools.cache
def tiny():
    """Three layers, which compile quickly: the ONNX model, its statistics, its `w8a8` form and other samples."""
    net = Net()
    x = net.input("x", [4, 64])
    for name in "first", "second":
        x = net.Relu(net.MatMul(x, net.weight(64, 64), name=name))
    model = net.model(net.MatMul(x, net.weight(64, 40), name="third"))
    statistics = pyqpipe.calibrate(model, samples(model, 32, seed=1))
    small = pyqpipe.compress(model, "w8a8", statistics)
    return SimpleNamespace(model=model, statistics=statistics, small=small, data=samples(model, 10, seed=2))
