"""The cures that samples choose, sequential correction, and more bits without samples."""

import numpy as np
import onnx
import pytest

import pyqpipe
from checkpoints import config_of, logits_of, random_tensors, write_checkpoint
from command_line import command
from devices import need
from models import Net, random_inputs, run_onnx, snr
from pyqpipe import Recipe
from pyqpipe.compression import needs
from qpipe_dialect.records import Window
from qpipe_passes.numerics.hessians import patches
from qpipe_passes.numerics.rows import Rows
from quantized import computing_ops, exported, quantize, simulated, statistics_of, w8a8


@pytest.fixture
def no_compile(monkeypatch):
    """Statistics come from ONNX Runtime."""

    def gather(model, batches, _, *, histograms, reservoir):
        return statistics_of(
            model, [each.inputs for each in (batches if reservoir is None else reservoir.passing(batches))]
        )

    monkeypatch.setattr(needs, "gather_statistics", gather)


def closeness(proto, small, inputs):
    return min(snr(simulated(small, inputs)[name], each) for name, each in run_onnx(proto, inputs).items())


def twins():
    """Two layers read equally hard inputs, and only one of them matters to the output."""
    net = Net()
    x = net.input("x", ["batch", 30, 64])
    spiky = (net.Mul(net.Sin(x), net.Exp(net.Mul(net.Slice(x, [at], [at + 1], [2]), 3.0))) for at in (0, 1))
    loud, quiet = (
        net.MatMul(each, net.weight(64, 64), name=name) for each, name in zip(spiky, ("loud", "quiet"), strict=True)
    )
    loud = net.LayerNormalization(loud, net.constant(np.ones(64)), epsilon=1e-12)
    return net.model(net.Add(loud, net.Mul(net.Tanh(quiet), 1e-4)))


def test_a_cure_goes_where_the_outputs_feel_it_and_its_recipe_replays(no_compile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(proto := twins(), "model.onnx")
    seen, unseen = random_inputs(proto, 2, batch=16)
    np.savez("data.npz", **seen)
    given = "compress", "model.onnx", "--calibration", "data.npz"
    result = command(*given, "--save-recipe", "found.toml", "-o", "found.mlir")
    assert "run-time scales for loud: " in result.out and "for quiet" not in result.out
    assert "sequential correction was left out" in result.out  # a bias ruins the rows that are tiny
    assert closeness(proto, pyqpipe.load("found.mlir"), unseen) > 35
    assert closeness(proto, pyqpipe.compress(proto, w8a8(slowdown=0), seen, check=False), unseen) < 10
    assert Recipe.load("found.toml").to_dict()["override"] == [{"name": "loud", "activations": {"scales": "dynamic"}}]
    assert command(*given, "--recipe", "found.toml", "-o", "again.mlir").code == 0
    for suffix in "mlir", "safetensors":
        assert (tmp_path / f"again.{suffix}").read_bytes() == (tmp_path / f"found.{suffix}").read_bytes()


def test_a_recipe_replays_when_no_layer_is_left_in_integers(no_compile):
    net = Net()
    x = net.input("x", ["batch", 64])
    proto = net.model(net.MatMul(net.Exp(net.Mul(x, 2.0)), net.weight(64, 64)))
    (seen,), recipe = random_inputs(proto, 1, batch=16), w8a8(least_snr=100, slowdown=50)
    small = pyqpipe.compress(proto, recipe, seen)
    assert small.summary().integer_share == 0
    assert exported(pyqpipe.compress(proto, recipe.with_cures(small.cures), seen)) == exported(small)


def test_a_checkpoints_weights_take_factors_through_their_transposes(no_compile, tmp_path):
    """One channel of each norm is 50 times the others, and the weights that read it make up for that."""
    tensors = dict(random_tensors(config := config_of("llama", num_hidden_layers=1), np.float32))
    for name, array in tensors.items():
        if name.endswith("layernorm.weight"):
            array[3] *= 50
        elif any(f".{part}_proj.weight" in name for part in ("q", "k", "v", "gate", "up")):
            array[:, 3] /= 50
    write_checkpoint(tmp_path, config, tensors)
    *seen, unseen = ({"input_ids": ids} for ids in np.random.default_rng(0).integers(0, 256, (9, 1, 24)))
    model, expected = pyqpipe.load(tmp_path), logits_of(config, tensors, unseen["input_ids"][0])
    built = (
        pyqpipe.compress(model, w8a8(slowdown=0, least_snr=0, equalize=x), seen, check=False) for x in (True, False)
    )
    equalized, plain = (snr(simulated(each, unseen)["logits"][0], expected) for each in built)
    assert equalized > plain + 15


def network():
    """Channels of very different sizes, a max pool, a depthwise layer and a shortcut."""
    net, sizes = Net(), np.float32(2.0 ** np.arange(-4, 4)).repeat(2)
    first = net.rng.standard_normal((16, 3, 3, 3)) * sizes[:, None, None, None] / 5
    x = net.Relu(net.Conv(net.input("x", ["batch", 3, 12, 12]), first, sizes, pads=[1] * 4))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.Conv(x, net.rng.standard_normal((16, 1, 3, 3)) / sizes[:, None, None, None] / 3, group=16, pads=[1] * 4)
    x = net.Conv(net.Relu(x), net.weight(24, 16, 1, 1))
    return net.model(net.Add(net.Conv(net.Relu(x), net.weight(24, 24, 3, 3), pads=[1] * 4), x))


def smooth_images(count, seed):
    steps = np.random.default_rng(seed).standard_normal((count, 3, 12, 12), np.float32)
    return {"x": steps.cumsum(2).cumsum(3) / 6}


def test_the_estimate_is_close_and_the_order_of_the_samples_does_not_matter(no_compile):
    proto, seen, unseen = network(), smooth_images(24, 0), smooth_images(24, 1)
    small = pyqpipe.compress(proto, "w8a8", seen)
    assert closeness(proto, small, seen) == pytest.approx(small.cures.measured, abs=0.3)
    assert closeness(proto, small, seen) == pytest.approx(small.cures.after, abs=4)
    assert closeness(proto, small, unseen) > closeness(proto, quantize(proto, samples=[seen]), unseen) + 6
    one_by_one = ({"x": each[None]} for each in seen["x"][::-1])
    assert exported(pyqpipe.compress(proto, "w8a8", one_by_one, check=False)) == exported(small)


def test_factors_cross_a_max_pool_and_a_relu_into_the_layer_before(no_compile):
    proto, seen = network(), smooth_images(8, 0)
    small = pyqpipe.compress(proto, w8a8(slowdown=0), seen, check=False)
    assert "Conv Relu Mul Q DQ MaxPool" in computing_ops(small)
    first = next(line for line in str(pyqpipe.run_passes(small, "fuse")).splitlines() if "qpipe.conv" in line)
    assert '"mul"' not in first and '"relu"' not in first
    (actual,), (expected,) = pyqpipe.Session(pyqpipe.compile(small)).run(seen).values(), simulated(small, seen).values()
    assert snr(actual, expected) > 50


@pytest.mark.parametrize("activations", ["none", "static"])
def test_sequential_correction_of_convolutions(activations, no_compile, monkeypatch):
    monkeypatch.setattr(needs, "guard", lambda *_: None)
    proto, seen, unseen = network(), smooth_images(24, 0), smooth_images(24, 1)
    nearest, corrected = (
        pyqpipe.compress(
            proto,
            Recipe(weights={"bits": 4, "min_size": 0, "rounding": each}, activations=activations),
            seen,
            check=False,
        )
        for each in ("nearest", "repair")
    )
    assert closeness(proto, corrected, unseen) > closeness(proto, nearest, unseen) + 4


def test_drawn_rows_are_the_convolutions_patches():
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((2, 3, 7, 6), (1, 3, 5, 9))]
    window = Window((3, 2), (2, 1), (1, 2), (1, 0), (2, 1))
    pads = list(zip(window.before, window.after, strict=True))
    slabs = (slab for each in arrays for slab in patches(each, window.sizes, window.strides, window.dilations, pads))
    expected = np.concatenate([slab.reshape(-1, 18) for slab in slabs])
    np.testing.assert_array_equal(Rows(arrays, 1, window, np.inf, None).of(arrays), expected)
    few = Rows(arrays, 1, window, 20, None)
    assert 8 < len(few.of(arrays)) < 32 and all((expected == row).all(1).any() for row in few.of(arrays))
    np.testing.assert_allclose(few.mean(arrays), expected.mean(0), atol=1e-6)


def test_the_summary_says_why_nothing_was_measured(no_compile):
    proto, seen = network(), smooth_images(3, 0)
    assert "takes 8 different samples" in str(pyqpipe.compress(proto, "w8a8", seen, check=False).summary())
    assert "saved statistics hold no samples" in str(quantize(proto, samples=[seen]).summary())


def wide_layers():
    """Each way in which a residual can meet the two products."""
    net = Net()
    image, x = net.input("image", [1, 6, 5, 5]), net.input("x", [5, 24])
    y = net.Conv(image, net.weight(6, 3, 3, 3), net.weight(6), group=2, pads=[1] * 4)
    y = net.Add(net.Relu(net.Conv(net.Gelu(y), net.weight(6, 1, 3, 3), group=6, pads=[1] * 4)), image)
    z = net.Add(net.Mul(net.Add(net.MatMul(x, net.weight(24, 24)), net.weight(24)), net.weight(24)), x)
    return net.model(y, net.Mul(net.MatMul(net.Relu(z), net.weight(24, 24)), x))


@pytest.mark.parametrize(
    ("target", "symmetric"),
    [("cpu", False), *(pytest.param(each, True, marks=pytest.mark.long) for each in ("cpu", "cpu:portable", "vulkan"))],
)
def test_16_bit_activations_run_on_the_integer_kernels(target, symmetric):
    need(target)
    proto = wide_layers()
    small = quantize(proto, Recipe("w8a16", weights={"min_size": 0}, activations={"symmetric": symmetric}))
    summary, inputs = small.summary(), random_inputs(proto, 3)[2]
    assert summary.integer_share == 1 and summary.multiplies == pyqpipe.load(proto).summary().multiplies
    compiled = pyqpipe.compile(small, target)
    actual, expected = pyqpipe.Session(compiled).run(inputs), simulated(small, inputs)
    assert (target != "cpu" or not compiled.notices) and min(
        snr(actual[name], each) for name, each in expected.items()
    ) > 90
    assert closeness(proto, small, inputs) > 38


def test_a_finer_reader_does_not_get_another_readers_bytes():
    net = Net()
    x = net.Relu(net.MatMul(net.input("x", [4, 8]), net.weight(8, 8)))
    proto = net.model(net.MatMul(x, net.weight(8, 8)), net.MatMul(x, net.weight(8, 8), name="fine"))
    small = quantize(proto, w8a8(overrides=[{"name": "fine", "activations": "none"}], correct_bias=False))
    fine = next(line for line in str(small).splitlines() if 'loc("fine")' in line)
    relu = next(line for line in str(small).splitlines() if "onnx.Relu" in line)
    assert f"({relu.split()[0]}," in fine


def test_without_samples_the_layer_that_needs_them_gets_eight_bits():
    net = Net()
    x = net.MatMul(net.input("x", ["batch", 32]), net.weight(32, 192), name="first")
    for _ in range(3):
        x = net.Add(x, net.Mul(net.MatMul(net.Tanh(x), net.weight(192, 192)), 0.1))
    (inputs,) = random_inputs(proto := net.model(x), 1, batch=50)
    small, nearest = (pyqpipe.compress(proto, each) for each in ("w4", Recipe("w4", weights={"spare": 0})))
    assert [cure.nodes for cure in small.cures.chosen] == [("first",)] and "made up" in str(small.summary())
    assert closeness(proto, small, inputs) > closeness(proto, nearest, inputs) + 10
    assert exported(pyqpipe.compress(proto, Recipe("w4").with_cures(small.cures))) == exported(small)


def test_pixels_from_minus_one_to_one_do_not_lie_on_ties(no_compile):
    net = Net()
    proto = net.model(net.MatMul(net.input("x", ["batch", 300, 64]), net.weight(64, 64)))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 16, 300, 64))
    seen, unseen = ({"x": np.float32(each / 127.5 - 1)} for each in pixels)
    plain, default = (w8a8(equalize=equalize, slowdown=0) for equalize in (False, True))
    plain, default = (closeness(proto, pyqpipe.compress(proto, each, seen), unseen) for each in (plain, default))
    assert default > plain + 1


def test_channels_that_fired_on_no_sample_keep_room_to_fire(no_compile):
    """Like the late layers of a classifier, in which each class has channels of its own."""
    net, rng = Net(), np.random.default_rng(0)
    proto = net.model(net.MatMul(net.Relu(net.input("x", ["batch", 200, 256])), net.weight(256, 64)))
    x = rng.uniform(0, 1, (64, 200, 256)).astype(np.float32)
    for number, sample in enumerate(x):
        sample[:4, number] = 8
    small = pyqpipe.compress(proto, w8a8(slowdown=0), {"x": x[:24]}, check=False)
    assert closeness(proto, small, {"x": x[24:]}) > closeness(proto, small, {"x": x[:24]}) - 1
