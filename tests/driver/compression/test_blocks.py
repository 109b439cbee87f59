"""The preset w4a8, from the recipe to each target."""

import functools

import numpy as np
import pytest

import pyqpipe
from devices import need, runs_here
from models import Net, random_inputs, run_onnx, snr
from pyqpipe.compiler import ptx
from qpipe_passes.numerics.levels import Levels


@functools.cache
def tiny():
    """A tied embedding, an outlier in each row, and a ragged depth."""
    net = Net()
    table = net.constant(net.rng.standard_normal((90, 72)) / 8, name="table")
    x = net.Mul(net.Gather(table, net.input("ids", ["n"], np.int64)), np.where(np.arange(72) == 3, 30.0, 1.0))
    x = net.Relu(net.Gemm(x, net.weight(96, 72, name="up"), net.weight(96), transB=1))
    return net.model(net.MatMul(net.MatMul(x, net.weight(96, 72, name="down")), net.Transpose(table)))


def mixed():
    return pyqpipe.Recipe(
        "w4a8", overrides=[{"name": "up", "weights": {"bits": 5}}, {"name": "table", "weights": {"bits": 6}}]
    )


@pytest.mark.parametrize("target", [pytest.param("vulkan", marks=pytest.mark.long), "cuda"])
def test_mixed_widths_match_their_simulation(target, tmp_path):
    need(target)
    small = pyqpipe.compress(tiny(), mixed())
    assert small.summary().integer_share == 1
    compiled, [inputs] = pyqpipe.compile(small, target), random_inputs(tiny(), 1, integers=90, n=9)
    if not runs_here(target):
        assert "assembled its PTX" in ptx.assemble(compiled)
        return
    small.save(tmp_path / "small.onnx", exact=True)
    [actual] = pyqpipe.Session(compiled).run(inputs).values()
    assert snr(actual, *run_onnx(tmp_path / "small.onnx", inputs).values()) > 100
    assert snr(actual, *run_onnx(tiny(), inputs).values()) > 17


@pytest.mark.parametrize("bits", range(2, 9))
def test_each_bit_halves_the_error_and_the_size_is_as_planned(bits, tmp_path):
    net = Net()
    weight = net.rng.standard_normal((100, 64)).astype(np.float32) * np.logspace(-20, 10, 64, dtype=np.float32)
    weight[:, 5] = weight[:32, 6] = 0
    model = net.model(net.MatMul(net.input("x", [100, 100]), net.constant(weight)))
    small = pyqpipe.compress(model, pyqpipe.Recipe("w4a8", weights={"bits": bits}))
    small.save(tmp_path / "small.onnx", exact=True)
    [decoded] = run_onnx(tmp_path / "small.onnx", {"x": np.eye(100, dtype=np.float32)}).values()
    sizes = np.logspace(-20, 10, 64)
    assert snr(decoded[:, 20:] / sizes[20:], weight[:, 20:] / sizes[20:]) > 6 * bits - 3
    assert not decoded[:, 5].any() and not decoded[:32, 6].any()
    assert 0 <= small.summary().bytes_after - (800 * bits + 64 * (4 + 4)) <= 36


@pytest.mark.parametrize("bits", range(2, 9))
def test_indices_are_those_of_the_nearest_level(bits):
    levels, values = Levels(bits), np.random.default_rng(bits).uniform(-140, 140, 5000)
    assert (levels.indices(values) == np.abs(values[:, None] - levels.values).argmin(1)).all()
    assert bits == 8 or np.ptp(levels.values.astype(int)) < 128  # so AVX2 takes its fastest exact dot product


def test_what_cannot_run_in_blocks_keeps_a_float_input_and_says_why():
    net = Net()
    x = net.Flatten(net.Conv(net.input("x", [2, 40, 3, 3]), net.weight(48, 40, 3, 3), name="conv"))
    x = net.MatMul(net.MatMul(x, net.weight(48, 64), name="odd"), net.weight(64, 64), name="plain")
    changes = [
        {"name": "odd", "weights": {"block_size": 24}},
        {"name": "plain", "weights": {"method": "affine", "bits": 8}},
    ]
    small = pyqpipe.compress(model := net.model(x), pyqpipe.Recipe("w4a8", overrides=changes))
    reasons = {skip.name: skip.reason for skip in small.summary().skips}
    assert reasons.keys() == {"conv", "odd"} and "matmul" in reasons["conv"] and "blocks of 32" in reasons["odd"]
    [inputs] = random_inputs(model, 1)
    assert snr(pyqpipe.Session(pyqpipe.compile(small)).run(inputs)[x], run_onnx(model, inputs)[x]) > 17


@pytest.mark.parametrize(
    "changes", [{"weights": {"bits": 1}}, {"weights": {"granularity": "tensor"}}, {"prune": {"sparsity": 0.5}}]
)
def test_impossible_options_are_refused(changes):
    with pytest.raises(pyqpipe.Error, match="blocks"):
        pyqpipe.Recipe("w4a8", **changes)
