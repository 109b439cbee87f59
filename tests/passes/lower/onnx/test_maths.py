"""The elementary functions against NumPy, over their whole ranges and at the special values."""

import math

import numpy as np
import onnx
import pytest

import pyqpipe
from devices import need

FUNCTIONS = {
    **{name: getattr(np, name.lower()) for name in ("Exp", "Log", "Sin", "Cos", "Tanh", "Sinh", "Cosh", "Round")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Softplus": lambda x: np.logaddexp(0, x),
}
TYPES = {"float": np.float32, "double": np.float64}
SPECIAL = [0, -0.0, 1, -1, 0.5, -2, 2.5, 3, 64, -65, 88.5, -100, 1e-40, np.inf, -np.inf, np.nan]


@pytest.fixture(scope="module", params=TYPES)
def results(request):
    kind, rng = f"{request.param}[1024]", np.random.default_rng(0)
    sizes = 10 ** np.concatenate([rng.uniform(-20, 8, 256), rng.uniform(-2, 2, 512)]) * rng.choice([-1, 1], 768)
    x = np.concatenate([sizes, np.repeat(SPECIAL, 16)]).astype(TYPES[request.param])
    y = np.concatenate([rng.uniform(-3, 3, 384), rng.integers(-4, 5, 384), np.tile(SPECIAL, 16)]).astype(x.dtype)
    outputs, nodes = (
        ", ".join(f"{kind} {name}_x" for name in FUNCTIONS),
        [*(f"{name}_x = {name}(x)" for name in FUNCTIONS), "power = Pow(x, y)", "rest = Mod<fmod = 1>(x, y)"],
    )
    body = f"({kind} x, {kind} y) => ({outputs}, {kind} power, {kind} rest) {{ {' '.join(nodes)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {body}')
    return x, y, pyqpipe.Session(pyqpipe.compile(model), 1).run({"x": x, "y": y})


def assert_close(got, function, *operands, steps):
    """IREE's threads take subnormal numbers for 0, so those are left out."""
    about = np.finfo(got.dtype)
    normal = np.all([~(abs(each) < about.tiny) | (each == 0) for each in operands], axis=0)
    with np.errstate(all="ignore"):
        wanted = function(*(each.astype(np.float64) for each in operands)).astype(got.dtype)
    np.testing.assert_allclose(got[normal], wanted[normal], steps * about.eps, about.tiny * 2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_right_to_its_last_digits(results, name):
    x, _, outputs = results
    if name in ("Sin", "Cos"):  # near their zeros, only the absolute error is small
        with np.errstate(invalid="ignore"):
            wanted = FUNCTIONS[name](x.astype(np.float64))
        np.testing.assert_allclose(outputs[f"{name}_x"], wanted, atol=8 * np.finfo(x.dtype).eps)
    else:
        assert_close(outputs[f"{name}_x"], FUNCTIONS[name], x, steps=64 if name in ("Sigmoid", "Softplus") else 8)


def test_rotary_angles_keep_their_digits_where_fma_is_not_fused():
    need("vulkan:generic")
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[512] x) => (float[512] y) { y = Sin(x) }'
    session = pyqpipe.Session(pyqpipe.compile(onnx.parser.parse_model(text), "vulkan:generic"))
    x = (10 ** np.random.default_rng(0).uniform(0, 5, 512)).astype(np.float32)
    np.testing.assert_allclose(session.run({"x": x})["y"], np.sin(x.astype(np.float64)), 0, 2e-6)


def test_pow_follows_c(results):
    """The error of the logarithm grows with the result's exponent."""
    x, y, outputs = results
    assert_close(outputs["power"], np.power, x, y, steps=512)


def test_a_remainder_is_exact(results):
    x, y, outputs = results
    assert_close(outputs["rest"], np.fmod, x, y, steps=0)


def test_a_long_sum_keeps_its_digits():
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[n] x) => (float[1] y) { y = ReduceSum(x) }'
    session = pyqpipe.Session(pyqpipe.compile(onnx.parser.parse_model(text)), 1)
    for length in 0, 1, 2049, 4_000_000:
        np.testing.assert_allclose(session.run({"x": np.full(length, 0.1, np.float32)})["y"], [length / 10], 1e-4)
