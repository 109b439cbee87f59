"""`calibrate`, its saved statistics, and `recalibrate`."""

import json

import numpy as np
import onnx
import pytest

import pyqpipe
from command_line import command
from models import Net, random_inputs, run_onnx
from qpipe_passes.numerics.channels import STORED
from quantized import exported, groups, quantize, simulated, statistics_of, w8a8


@pytest.fixture(scope="module")
def linear():
    net = Net()
    hidden = net.Relu(net.MatMul(net.input("x", ["batch", "length", 8]), net.weight(8, 8)), name="relu")
    return net.model(net.MatMul(hidden, net.weight(8, 8)))


@pytest.fixture(scope="module")
def samples(linear):
    return [*random_inputs(linear, 1, batch=1, length=5), *random_inputs(linear, 1, seed=2, batch=2, length=3)]


@pytest.fixture(scope="module")
def calibration(linear, samples):
    return pyqpipe.calibrate(linear, samples)


def assert_same(first, second):
    assert first.tensors.keys() == second.tensors.keys()
    for name, statistics in first.tensors.items():
        other = second.tensors[name]
        np.testing.assert_allclose([statistics.low, statistics.high], [other.low, other.high], rtol=1e-6)
        np.testing.assert_array_equal(statistics.counts, other.counts)
        for key in STORED:  # peaks depend on where a sample ends, and no file has them
            np.testing.assert_allclose(getattr(statistics.channels, key), getattr(other.channels, key), rtol=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_every_batch_counts(order):
    net = Net()
    proto = net.model(net.MatMul(net.input("x", [1, 2]), net.weight(2, 2)))
    statistics = pyqpipe.calibrate(proto, [np.float32([[-3, 8]]), np.float32([[1, 2]])][::order]).tensors["x"]
    assert (statistics.low, statistics.high) == (-3, 8)


def test_batches_of_different_shapes_count_as_one(linear, samples, calibration):
    rows = np.concatenate([sample["x"].reshape(1, -1, 8) for sample in samples], axis=1)
    assert calibration.samples == 3 and set(calibration.tensors) == {"x", "relu_out"}
    assert_same(calibration, statistics_of(pyqpipe.load(linear), [{"x": rows}]))


@pytest.mark.parametrize("batch", [1, 2, 6])
def test_peaks_are_of_two_different_samples_in_any_batches(linear, batch):
    x = np.random.default_rng(0).standard_normal((6, 5, 8), np.float32)
    found = statistics_of(pyqpipe.load(linear), [{"x": x[at : at + batch]} for at in range(0, 6, batch)])
    np.testing.assert_array_equal(found.tensors["x"].channels.peaks, np.sort(np.abs(x).max(1), 0)[-2:])


def test_saved_statistics_merge_and_serve_any_recipe(linear, samples, calibration, tmp_path):
    first, second = (statistics_of(pyqpipe.load(linear), [sample]) for sample in samples)
    second.save(tmp_path / "second.stats")
    assert_same(first.merge(tmp_path / "second.stats"), calibration)
    calibration.save(path := tmp_path / "all.stats")
    for recipe in w8a8(), w8a8(observer="mse", symmetric=True):
        assert exported(pyqpipe.compress(linear, recipe, path)) == exported(
            pyqpipe.compress(linear, recipe, calibration)
        )


def test_statistics_of_another_model_are_refused(calibration, tmp_path):
    net = Net(seed=5)
    hidden = net.Relu(net.MatMul(net.input("x", ["batch", "length", 8]), net.weight(8, 8)), name="relu")
    other = net.model(net.MatMul(hidden, net.weight(8, 8)))
    calibration.save(path := tmp_path / "model.stats")
    with pytest.raises(pyqpipe.Error, match=r"model\.stats are of another model"):
        pyqpipe.compress(other, w8a8(), path)
    assert exported(pyqpipe.compress(other, "w4", path)) == exported(pyqpipe.compress(other, "w4"))  # they go unread
    with pytest.raises(pyqpipe.Error, match="of another model"):
        statistics_of(pyqpipe.load(other), []).merge(calibration)


def test_missing_or_damaged_statistics_are_explained(linear, calibration, tmp_path):
    with pytest.raises(pyqpipe.Error, match="needs sample inputs"):
        pyqpipe.compress(linear, "w8a8")
    calibration.save(path := tmp_path / "model.stats")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(pyqpipe.Error, match="damaged or truncated"):
        pyqpipe.compress(linear, "w8a8", path)
    pyqpipe.load(linear).save(tmp_path / "model.mlir")
    with pytest.raises(pyqpipe.Error, match="holds no statistics"):
        pyqpipe.compress(linear, "w8a8", tmp_path / "model.safetensors")


@pytest.fixture(scope="module")
def branched():
    net = Net()
    clamped = net.Relu(net.Conv(net.input("x", [1, 3, 4, 4]), net.weight(6, 3, 1, 1), name="clamped"), name="relu")
    shared = net.Conv(clamped, net.weight(5, 6, 1, 1), name="shared")
    dense = net.MatMul(net.Reshape(net.Relu(shared), [1, 5, 16]), net.weight(16, 7), name="dense")
    proto = net.model(shared, dense)
    return proto, quantize(proto), random_inputs(proto, 3, seed=7)


def test_recalibration_records_the_ranges_of_the_quantized_model(branched):
    _, model, samples = branched
    result = pyqpipe.recalibrate(model, samples)
    ranges, outputs = pyqpipe.channel_ranges(result), [simulated(model, inputs) for inputs in samples]
    assert {name: len(each["low"]) for name, each in ranges.items()} == {"clamped": 6, "shared": 5, "dense": 7}
    assert ranges["clamped"]["tensor"] == "relu_out" and min(ranges["clamped"]["low"]) >= 0 > min(
        ranges["shared"]["low"]
    )
    assert ranges["clamped"]["input_high"] == max(inputs["x"].max() for inputs in samples)
    for name, axes in ("shared", (0, 1, 3, 4)), ("dense", (0, 1, 2)):
        np.testing.assert_allclose(
            ranges[name]["high"], np.max([each[f"{name}_out"] for each in outputs], axes), atol=1e-5
        )
    np.testing.assert_array_equal(simulated(result, samples[0])["dense_out"], outputs[0]["dense_out"])
    about = {entry.key: entry.value for entry in onnx.load_from_string(exported(result)).metadata_props}
    assert json.loads(about["qpipe.ranges"])["dense"]["low"] == list(ranges["dense"]["low"])


def test_refreshing_follows_the_new_samples(branched):
    proto, model, samples = branched
    smaller = [{"x": inputs["x"] / 16} for inputs in samples]
    result, expected = pyqpipe.recalibrate(model, smaller, refresh=True), run_onnx(proto, smaller[0])["dense_out"]
    assert all(groups(result)[name].scale < groups(model)[name].scale / 4 for name in ("x", "relu_out"))
    old, new = (np.abs(simulated(each, smaller[0])["dense_out"] - expected).mean() for each in (model, result))
    assert new < old / 3


def test_the_commands_merge_statistics_and_write_ranges(branched, tmp_path):
    proto, model, samples = branched
    onnx.save(proto, source := tmp_path / "model.onnx")
    statistics_of(pyqpipe.load(source), samples).save(part := tmp_path / "part.stats")
    merged = command(
        "calibrate", source, "--calibration", part, "--calibration", part, "-o", tmp_path / "all", "--json"
    )
    assert json.loads(merged.out)["samples"] == 6

    model.save(small := tmp_path / "small.mlir")
    np.save(data := tmp_path / "x.npy", samples[0]["x"])
    line = "recalibrate", small, "--calibration", data, "-o", tmp_path / "out.mlir", "--ranges"
    assert command(*line, data).code == 2 and not (tmp_path / "out.mlir").exists()
    assert command(*line, tmp_path / "ranges.json").code == 0
    written = json.loads((tmp_path / "ranges.json").read_text())["nodes"]
    assert written["dense"]["high"] == list(pyqpipe.channel_ranges(tmp_path / "out.mlir")["dense"]["high"])


def test_a_float_model_cannot_be_recalibrated(branched):
    with pytest.raises(pyqpipe.Error, match="no quantized activations"):
        pyqpipe.recalibrate(branched[0], branched[2])
