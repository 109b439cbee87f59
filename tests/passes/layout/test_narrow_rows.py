"""Models of which one token is read, against ONNX Runtime."""

import numpy as np
import pytest

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from qpipe_dialect import ops
from qpipe_dialect.context import ir_context
from qpipe_dialect.tensors import shape_of
from quantized import quantize, simulated, w8a8


def classifier(tokens, place):
    """Its patches come from a convolution, and its mask is expanded as an exporter writes it."""
    net = Net()

    def linear(x, rows, columns):
        return net.Add(net.MatMul(x, net.weight(rows, columns)), net.weight(columns))

    def heads(order):
        return net.Transpose(net.Reshape(linear(x, 32, 32), [2, -1, 2, 16]), perm=order)

    patches = net.Conv(net.input("x", [2, 3, 2, tokens]), net.weight(32, 3, 2, 1))
    x, mask = net.Transpose(net.Reshape(patches, [2, 32, -1]), perm=[0, 2, 1]), net.input("mask", [2, 1, 1, tokens])
    mask = net.Add(mask, np.zeros((tokens, 1))) if isinstance(tokens, int) else mask
    scores = net.Add(net.Mul(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 0.25), mask)
    mixed = net.MatMul(net.Softmax(scores, axis=-1), heads([0, 2, 1, 3]))
    mixed = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [2, -1, 32])
    x = net.LayerNormalization(net.Add(linear(mixed, 32, 32), x), np.ones(32), net.weight(32))
    return net.model(net.Gather(net.Add(linear(net.Gelu(linear(x, 32, 48)), 48, 32), x), place, axis=1))


@ir_context()
def rows_of_products(model):
    narrowed = pyqpipe.run_passes(model, "fuse,layout").program
    return [shape_of(op.output)[1] for op in narrowed.ops() if isinstance(op, ops.MatMul | ops.Attention)]


@pytest.mark.parametrize(
    ("tokens", "place", "activations"),
    [
        (7, 3, None),
        ("tokens", -1, {"scales": "dynamic"}),
        pytest.param(7, [0], {}, marks=pytest.mark.long),
        pytest.param("tokens", 0, None, marks=pytest.mark.long),
    ],
)
def test_one_row_gives_the_same_answer(tokens, place, activations):
    proto = classifier(tokens, place)
    samples = random_inputs(proto, tokens=5)
    model = pyqpipe.load(proto) if activations is None else quantize(proto, w8a8(**activations), samples)
    assert rows_of_products(model).count(1) == 5  # all but the keys and the values
    [expected] = (run_onnx(proto, samples[0]) if activations is None else simulated(model, samples[0])).values()
    [actual] = pyqpipe.Session(pyqpipe.compile(model)).run(samples[0]).values()
    assert actual.shape == expected.shape
    assert snr(actual, expected) > (100 if activations is None else 45)


def test_the_middle_of_a_free_length_is_left_alone():
    assert 1 not in rows_of_products(pyqpipe.load(classifier("tokens", 2)))
