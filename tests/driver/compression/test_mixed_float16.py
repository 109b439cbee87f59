"""Recipes in which only some nodes compute in float16."""

import numpy as np
import pytest

import pyqpipe
from models import Net
from pyqpipe.analysis.analyze import describe
from pyqpipe.analysis.page import page


def two_layers():
    net = Net()
    x = net.MatMul(net.input("x", [1, 64]), net.weight(64, 64), name="first")
    return pyqpipe.load(net.model(net.MatMul(x, net.weight(64, 64), name="second")))


def test_float16_beside_int8_is_refused_for_its_real_cause_with_an_iterator_too():
    half = {"name": "second", "activations": "none", "weights": "float16", "compute": "float16"}
    samples = list(np.random.default_rng(0).standard_normal((4, 1, 64), np.float32))
    recipe, model = pyqpipe.Recipe("w8a8", overrides=[half]), two_layers()
    with pytest.raises(pyqpipe.Error, match="has quantized activations"):
        pyqpipe.compress(model, recipe, iter(samples), check=False)


def test_the_report_says_what_stays_in_float32():
    recipe = pyqpipe.Recipe("fp16", compute="float16", overrides=[{"name": "first", "compute": "float32"}])
    model = two_layers()
    assert "<p>Not in float16, because" in page(describe(model, pyqpipe.compress(model, recipe), None), "model")
