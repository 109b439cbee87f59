"""GPTQ from end to end. Inputs are strongly correlated, so it beats the nearest rounding only if rows line up."""

import numpy as np
import pytest

import pyqpipe
from models import Net, run_onnx, snr
from pyqpipe import Recipe
from pyqpipe.calibration.measurements import Probed
from qpipe_passes.weights import gptq

SHAPES = {"image": (16, 6, 7), "tokens": (9, 48)}
TABLE = {"method": "palettize", "bits": 4}
ENCODINGS = {
    "blocks": {},
    "int8": {"weights": {"bits": 8, "rounding": "gptq", "granularity": "channel", "symmetric": True}},
    "tensor": {"weights": {"granularity": "tensor", "signed": False}},
    "table": {"weights": {**TABLE, "block_size": 16, "channel_scales": True}},
    "uniform": {"weights": {**TABLE, "table": "uniform"}},
    "int8_table": {"weights": {**TABLE, "int8_table": True}},
    "vectors": {"weights": {**TABLE, "bits": 6, "vector_size": 2}},
    "pruned": {"prune": {"sparsity": 0.5}},
    "pruned_table": {"weights": TABLE, "prune": {"n": 2, "m": 4}},
}


def samples(count, seed):
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    pixels, words = fixed.standard_normal((3, 16)), fixed.standard_normal((3, 48))
    for _ in range(count):
        image = np.moveaxis(rng.standard_normal((6, 7, 3)) @ pixels, -1, 0)
        clean = {"image": image, "tokens": rng.standard_normal((9, 3)) @ words}
        yield {name: np.float32(x + 0.1 * rng.standard_normal(x.shape))[None] for name, x in clean.items()}


def layers():
    net = Net()
    image, tokens = (net.input(name, [1, *shape]) for name, shape in SHAPES.items())
    rows, shared = net.Reshape(tokens, [9, 48]), net.weight(48, 35, name="shared")
    return net.model(
        net.Conv(image, net.weight(21, 16, 3, 2), pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2], name="conv"),
        net.Conv(image, net.weight(20, 8, 3, 3), group=2, name="grouped"),
        net.ConvTranspose(image, net.weight(16, 9, 2, 2), strides=[2, 2], name="transposed"),
        net.Gemm(net.Transpose(rows), net.weight(35, 48), transA=1, transB=1, name="gemm"),
        net.MatMul(net.weight(35, 48), net.Transpose(tokens, perm=[0, 2, 1]), name="left"),
        net.MatMul(tokens, net.weight(2, 48, 35), name="stacked"),
        net.MatMul(tokens, shared, name="first"),
        net.Gemm(net.Neg(rows), net.Transpose(shared), transB=1, name="second"),
        *(net.MatMul(tokens, net.weight(48, 35), name=name) for name in ENCODINGS),
    )


RECIPE = Recipe(
    "w4", weights={"min_size": 0}, overrides=[{"name": name, **each} for name, each in ENCODINGS.items() if each]
)


@pytest.fixture(scope="module")
def guided():
    return pyqpipe.compress(layers(), RECIPE, samples(60, 1))


def test_it_beats_the_nearest_rounding_on_other_samples(guided, tmp_path):
    nearest = pyqpipe.compress(layers(), RECIPE.with_overrides({"name": "*", "weights": {"rounding": "nearest"}}))
    assert not guided.notices and not nearest.notices
    assert guided.summary().bytes_after == pytest.approx(nearest.summary().bytes_after, rel=0.01)
    (inputs,), results = samples(1, 2), []
    for model in guided, nearest:
        model.save(tmp_path / "small.onnx")
        results.append(run_onnx(tmp_path / "small.onnx", inputs))
    gains = {
        name: snr(results[0][name], y) - snr(results[1][name], y) for name, y in run_onnx(layers(), inputs).items()
    }
    assert min(gains.values()) > 4, gains
    zeros = {info.consumers[0][1]: info.sparsity for info in pyqpipe.inspect(guided).weights}
    assert zeros["pruned"] >= 0.5 <= zeros["pruned_table"]


@pytest.mark.long
def test_little_memory_takes_more_passes_and_gives_the_same_bytes(guided, monkeypatch):
    passes, gather = [], Probed.hessians
    monkeypatch.setattr(gptq, "MEMORY", 1_150_000)
    monkeypatch.setattr(Probed, "hessians", lambda *given, **named: passes.append(1) or gather(*given, **named))
    small = pyqpipe.compress(layers(), RECIPE, samples(60, 1))
    assert len(passes) > 1
    np.testing.assert_equal(dict(small.program.store), dict(guided.program.store))


def test_each_fallback_is_reported():
    net = Net()
    x, ids = net.input("x", [1, 64]), net.input("ids", [1], np.int64)
    model = net.model(
        net.Gather(net.weight(64, 64, name="table"), ids),
        net.MatMul(net.Relu(x), net.weight(64, 64, name="dead")),
        net.MatMul(net.Log(x), net.weight(64, 64, name="nan")),
    )
    recipe, inputs = Recipe(weights={"bits": 4}), {"x": -np.ones((1, 64), np.float32), "ids": np.int64([0])}
    small, nearest = pyqpipe.compress(model, recipe, [inputs]), pyqpipe.compress(model, recipe)
    reasons = {line.split(":")[0]: line for line in small.notices if "not by GPTQ" in line}
    assert "embedding" in reasons["table"] and "only zeros" in reasons["dead"] and "NaN" in reasons["nan"]
    assert any("no samples were given" in line for line in nearest.notices)
    np.testing.assert_equal(dict(small.program.store), dict(nearest.program.store))
