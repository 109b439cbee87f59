"""Which weights are compressed, along which axes, and what is said of the others."""

import json

import numpy as np
import onnxruntime
import pytest
from typer.testing import CliRunner

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from pyqpipe import Error, Recipe
from pyqpipe.cli import app
from quantized import decoded, skips

PRESETS = ["fp16", "w8", "w4", "lut4", "lut6", "nf4"]


def linear(weight):
    """The weight's rows are the output channels."""
    net = Net()
    return net.model(net.Gemm(net.input("x", [2, weight.shape[1]]), net.constant(weight, name="w"), transB=1))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def exported(model, tmp_path, inputs):
    model.save(tmp_path / "small.onnx")
    return next(iter(run_onnx(tmp_path / "small.onnx", inputs).values()))


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("preset", PRESETS)
def test_a_mask_is_no_weight(preset, lowest, tmp_path):
    net, mask = Net(), np.triu(np.full((77, 77), lowest, np.float32), 1)
    scores = net.MatMul(net.input("x", [77, 64]), net.weight(64, 77, name="w"))
    model = net.model(net.Softmax(net.Add(scores, net.constant(mask, name="mask")), axis=-1))
    small = pyqpipe.compress(model, preset)
    assert list(skips(small)) == ["mask"]
    np.testing.assert_array_equal(decoded(small)["mask"], mask)
    probabilities = exported(small, tmp_path, random_inputs(model)[0])
    assert not np.triu(probabilities, 1).any() and np.allclose(probabilities.sum(1), 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite_are_left_and_reported(value):
    weight = normal(64, 64)
    weight[3, 5] = value
    for recipe in *PRESETS, Recipe(prune={"sparsity": 0.5}):
        small = pyqpipe.compress(linear(weight), recipe)
        assert skips(small) == {"w": "it holds NaN or infinity"}
        np.testing.assert_array_equal(decoded(small)["w"], weight)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("weights", [{"granularity": "channel"}, {"granularity": "block"}, {"channel_scales": True}])
def test_a_channel_of_zeros_stays_zero(weights, symmetric):
    weight = normal(32, 64)
    weight[0] = 0
    recipe = Recipe(weights={**weights, "bits": 4, "symmetric": symmetric, "min_size": 0})
    small = pyqpipe.compress(linear(weight), recipe)
    scale = small.program.store["w.scale"]
    assert np.isfinite(scale).all() and (scale > 0).all()
    assert np.abs(decoded(small)["w"][0]).max() <= (1e-38 if "channel_scales" in weights else 0)  # a table has no 0
    assert snr(decoded(small)["w"], weight) > 17


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 8), (4, 4)])
def test_a_transposed_convolution_has_its_channels_on_axis_one(inputs, outputs, tmp_path):
    net, weight = Net(), normal(inputs, outputs, 3, 3) * np.float32(10.0 ** -np.arange(outputs))[:, None, None]
    bias = np.float32(10.0 ** -np.arange(outputs))
    model = net.model(net.ConvTranspose(net.input("x", [1, inputs, 5, 5]), net.constant(weight, name="w"), bias))
    small, (x,) = pyqpipe.compress(model, Recipe("w8", weights={"min_size": 0})), random_inputs(model, 1)
    assert small.program.store["w.scale"].shape == (1, outputs, 1, 1)
    (expected,), actual = run_onnx(model, x).values(), exported(small, tmp_path, x)
    assert min(snr(actual[0, channel], expected[0, channel]) for channel in range(outputs)) > 35


def test_a_ragged_group_is_compressed_and_the_callers_model_is_unchanged():
    weight = normal(20, 200) * np.float32(2.0 ** np.arange(20))[:, None]
    model = pyqpipe.load(linear(weight))
    text, small = str(model), pyqpipe.compress(model, Recipe("lut4", weights={"block_size": 16}))
    assert min(map(snr, decoded(small)["w"], weight)) > 16
    assert str(model) == text
    np.testing.assert_array_equal(decoded(model)["w"], weight)


@pytest.mark.parametrize(
    ("weight", "recipe", "reason"),
    [
        (normal(32, 64), Recipe("w8"), "at most 2048 elements"),
        (normal(64, 64), Recipe("lut4", weights={"bits": 8, "granularity": "channel"}), "no smaller"),
        (normal(64, 64), Recipe(prune={"sparsity": 0.01}), "no smaller"),
        (normal(64, 64), Recipe(weights={"table": "unique"}), "more than 256 distinct values"),
        (normal(64, 64) * 1e5, Recipe("fp16"), "overflow float16"),
        (normal(64, 64) * 1e-9, Recipe("fp16"), "underflow float16"),
        (normal(2000, 3), Recipe(prune={"n": 2, "m": 4}), "fewer than m = 4"),
    ],
)
def test_what_is_left_alone_keeps_its_bytes(weight, recipe, reason):
    small = pyqpipe.compress(linear(weight), recipe)
    assert reason in skips(small)["w"]
    np.testing.assert_array_equal(decoded(small)["w"], weight)


def test_a_unique_table_is_lossless_in_the_fewest_bits():
    weight = np.float32([0.1, -0.3, 0.7, 1e-9, 5])[np.random.default_rng(0).integers(0, 5, (64, 64))]
    small = pyqpipe.compress(linear(weight), Recipe("lut4", weights={"table": "unique"}))
    assert pyqpipe.inspect(small).weights[0].encoding == "3-bit table of float32 per tensor"
    np.testing.assert_array_equal(decoded(small)["w"], weight)


@pytest.mark.parametrize("answer", [None, ([0, 1], [0]), ([np.nan], np.zeros(4096, int)), ([0, 1], np.full(4096, 2))])
def test_a_custom_function_is_checked(answer):
    with pytest.raises(Error, match="w: the function"):
        pyqpipe.compress(linear(normal(64, 64)), Recipe(weights={"function": lambda values: answer}))


def test_structured_pruning_follows_the_channel_axes():
    weight = normal(48, 64)
    kept = decoded(pyqpipe.compress(linear(weight), Recipe(prune={"n": 3, "m": 4})))["w"] != 0
    assert (kept.reshape(48, 16, 4).sum(2) == 1).all()
    kept = decoded(pyqpipe.compress(linear(weight), Recipe(prune={"sparsity": 0.75, "block_size": 4})))["w"] != 0
    assert set(kept.reshape(12, 4, 64).sum(1).flat) == {0, 4} and kept.mean() == 0.25


def test_a_second_call_keeps_the_zeros_and_reports_what_it_cannot_change():
    pruned = pyqpipe.compress(linear(normal(64, 64)), Recipe(prune={"sparsity": 0.75}))
    both = pyqpipe.compress(pruned, "lut4")
    assert pyqpipe.inspect(both).weights[0].encoding.startswith("sparse 4-bit table")
    np.testing.assert_array_equal(decoded(both)["w"] == 0, decoded(pruned)["w"] == 0)
    assert "w: is compressed already, and keeps its encoding" in pyqpipe.compress(both, "w8").notices


@pytest.mark.parametrize("tie", ["transpose", "transposed copy", "copy"])
@pytest.mark.parametrize("preset", ["w8", "w4", "lut4"])
def test_a_tied_output_layer_is_stored_once_in_eight_bit_blocks(preset, tie, tmp_path):
    net, values = Net(), normal(100, 64)
    table = net.constant(values, name="table")
    x = net.Gather(table, net.input("ids", [5], np.int64), name="look")
    if tie == "copy":
        model = net.model(net.Gemm(x, values, transB=1, name="head"))
    else:
        model = net.model(net.MatMul(x, net.Transpose(table) if tie == "transpose" else values.T, name="head"))
    small, ids = pyqpipe.compress(model, preset), np.arange(5)
    (info,) = pyqpipe.inspect(small).weights
    assert (info.encoding, info.bytes) == ("int8 in blocks of 1x32", 6400 + 400)
    assert {name for _, name in info.consumers} == {"look", "head"}
    assert snr(exported(small, tmp_path, {"ids": ids}), values[ids] @ values.T) > 40


def test_a_shared_weight_follows_its_most_exacting_reader():
    net = Net()
    shared = net.weight(64, 64, name="w")
    model = net.model(net.MatMul(net.MatMul(net.input("x", [1, 64]), shared, name="a"), shared, name="b"))
    small = pyqpipe.compress(model, Recipe("w4", overrides=[{"name": "b", "weights": "float16"}]))
    assert [info.encoding for info in pyqpipe.inspect(small).weights] == ["float16"]
    assert "w: is shared, and is stored once as b asks" in small.notices


@pytest.mark.parametrize("preset", PRESETS)
def test_onnx_runtimes_optimizer_takes_a_weight_that_is_read_both_ways(preset, tmp_path):
    net, x = Net(), normal(2, 96)
    shared = net.weight(96, 64, name="w")
    model = net.model(net.MatMul(net.MatMul(net.input("x", [2, 96]), shared), net.Transpose(shared)))
    small = pyqpipe.compress(model, preset)
    (weight,) = decoded(small).values()
    small.save(tmp_path / "small.onnx")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "small.onnx").run(None, {"x": x})
    assert snr(actual, x @ weight @ weight.T) > 35  # it may round x


def test_the_inspect_command(tmp_path):
    pyqpipe.compress(linear(normal(64, 64)), "w4").save(path := tmp_path / "small.mlir")
    text, data = (CliRunner().invoke(app, ["inspect", str(path), *more]).stdout for more in ([], ["--json"]))
    assert "int4 with zero points in blocks of 1x32" in text
    (info,) = json.loads(data)["weights"]
    assert (info["name"], info["shape"], info["bytes"]) == ("w", [64, 64], 2048 + 256 + 64)
