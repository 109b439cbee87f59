"""`analyze`, the search for a mix of precisions, the warning of a ruined model, and the report."""

import functools
import json
import re
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import pyqpipe
from command_line import command
from models import Net, random_inputs, run_onnx, snr
from pyqpipe.analysis import ladder, trials
from pyqpipe.compiler import building as compiler
from pyqpipe.support.sizes import parse_size
from quantized import simulated
from small_models import embedding, samples

search = functools.partial(pyqpipe.search, timed=False)

NAMES = ["one", "two", 'a[0]<script>"&', "four", "five"]
PLANTED = NAMES[2]


def chain(gains=(0.5,) * 5, outliers=False):
    """Residual layers. With `outliers`, one has huge weights in two rows, which cancel since their inputs are equal."""
    net = Net()
    x = net.input("x", ["batch", 64])
    for name, gain in zip(NAMES, gains, strict=True):
        source, weight = net.Tanh(x), net.rng.standard_normal((64, 64)) * gain / 8
        if outliers and name == PLANTED:
            source = net.Gather(source, [0, *range(63)], axis=1)
            weight[:2] = [[40], [-40]]
        x = net.Add(net.MatMul(source, net.constant(weight), name=name), x)
    return net.model(x)


def rows(count, seed):
    return {"x": np.random.default_rng(seed).standard_normal((count, 64), np.float32)}


CALIBRATION, OTHERS = rows(128, 1), rows(256, 2)
UNEVEN = (0.1, 1, 0.1, 0.6, 0.1)


def true_snr(small, model, folder, inputs=OTHERS):
    small.save(folder / "exported.onnx", exact=True)
    (actual,), (expected,) = (run_onnx(each, inputs).values() for each in (folder / "exported.onnx", model))
    return snr(actual, expected)


@functools.cache
def planted():
    model = pyqpipe.load(chain(outliers=True))
    return model, pyqpipe.calibrate(model, CALIBRATION)


def test_analyze_ranks_the_planted_layer_first_and_compiles_nothing(monkeypatch):
    model, statistics = planted()
    monkeypatch.setattr(compiler, "iree_compile", None)
    analysis = pyqpipe.analyze(model, "w8a8", statistics, data=OTHERS)
    first, second, *_ = analysis.layers
    assert first.name == PLANTED and first.own_snr < second.own_snr - 15
    accumulated = [layer.accumulated_snr for layer in sorted(analysis.layers, key=lambda layer: layer.position)]
    assert min(accumulated[:2]) > 30 > max(accumulated[2:])
    assert {(plot.layer, plot.role.split()[-1]) for plot in analysis.histograms[:2]} == {
        (PLANTED, "input"),
        (PLANTED, "weight"),
    }
    assert [sum(plot.counts) for plot in analysis.histograms[:2]] == [32 * 64, 64 * 64]


@pytest.mark.parametrize("preset", ["w8a8-dynamic", "w4", "lut4", "fp16"])
def test_own_errors_are_those_of_compressing_one_layer_alone(preset, tmp_path):
    model, inputs = chain(UNEVEN), rows(32, 3)
    small = pyqpipe.compress(model, preset)
    analysis = pyqpipe.analyze(small, reference=model, data=inputs)
    assert analysis.snr == pytest.approx(true_snr(small, model, tmp_path, inputs), abs=0.2)
    assert {layer.name for layer in analysis.layers[:2]} == {"two", "four"}
    for layer in analysis.layers[::4]:
        alone = pyqpipe.compress(
            model, pyqpipe.Recipe(preset, selector=lambda node, name=layer.name: node.name == name)
        )
        assert layer.own_snr == pytest.approx(true_snr(alone, model, tmp_path, inputs), abs=0.05)


def test_a_shared_table_and_samples_of_any_length():
    model = embedding()
    data = [each for tokens in (3, 7) for each in random_inputs(model, 6, integers=100, tokens=tokens)]
    analysis = pyqpipe.analyze(model, "w8", data)
    assert sorted(layer.op_type for layer in analysis.layers) == ["Gather", "MatMul", "MatMul"]
    choice = search(model, "w8", data + samples(model, 8, 3), target_snr=analysis.snr + 15)
    assert choice.held_out.snr > analysis.snr + 15 and len(choice.changed) == 3


@pytest.mark.long
def test_the_search_mends_the_planted_layer_alone_and_its_recipe_reproduces_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model := chain(outliers=True), "model.onnx")
    np.savez("data.npz", **CALIBRATION)
    given = "compress", "model.onnx", "--calibration", "data.npz"
    result = command(*given, "--target-snr", 35, "-o", "found.mlir", "--report", "page.html", "--json")
    report = json.loads(result.out)
    assert list(report["search"]["changed"]) == [PLANTED] and report["search"]["held_out_samples"] == 32
    assert report["integer_share"] == 0.8 and true_snr(pyqpipe.load("found.mlir"), model, tmp_path) > 35
    assert report["files"] == ["found.mlir", "found.safetensors", "found.recipe.toml", "page.html"]

    again = pyqpipe.compress("model.onnx", "found.recipe.toml", "data.npz")
    again.save("again.mlir")
    for suffix in "mlir", "safetensors":
        assert (tmp_path / f"again.{suffix}").read_bytes() == (tmp_path / f"found.{suffix}").read_bytes()


NEAREST = pyqpipe.Recipe("w4", weights={"rounding": "nearest"})


def test_a_target_that_is_met_already_changes_nothing():
    choice = search(chain(), NEAREST, CALIBRATION, target_snr=15)
    assert not choice.changed and choice.recipe == NEAREST


def test_a_size_is_spent_on_the_layers_that_need_it(tmp_path):
    model = chain(UNEVEN)
    pyqpipe.compress(model, NEAREST).save(tmp_path / "base.mlir")
    size = sum(path.stat().st_size for path in tmp_path.iterdir()) + 4200  # two layers take 8 bits
    choice = search(model, NEAREST, CALIBRATION, target_size=size)
    choice.model.save(tmp_path / "base.mlir")
    assert choice.size == sum(path.stat().st_size for path in tmp_path.iterdir()) <= size
    assert choice.changed == {"two": "8 bits", "four": "8 bits"}


@pytest.mark.long
def test_a_size_under_the_recipes_lowers_the_layers_that_bear_it(tmp_path):
    model, recipe = chain(UNEVEN), pyqpipe.Recipe("w8", weights={"rounding": "nearest"})
    pyqpipe.compress(model, recipe).save(tmp_path / "base.mlir")
    size = sum(path.stat().st_size for path in tmp_path.iterdir()) - 2500
    choice = search(model, recipe, CALIBRATION, target_size=size)
    assert (
        choice.size <= size and set(choice.changed.values()) == {"4 bits"} and not {"two", "four"} & {*choice.changed}
    )


def test_a_users_metric_is_judged_on_other_samples_than_the_search_saw():
    model, seen = chain(UNEVEN), []
    (scores,) = run_onnx(model, CALIBRATION).values()

    def closeness(outputs, labels):
        seen.append(frozenset(labels.tolist()))
        return -np.abs(next(iter(outputs.values())) - scores[labels]).mean()

    choice = search(model, NEAREST, CALIBRATION, metric=closeness, max_loss=0.02, labels=np.arange(128))
    assert choice.changed and "one" not in choice.changed
    assert 0 < choice.held_out.float_metric - choice.held_out.metric <= 0.02
    searched, judged = dict.fromkeys(seen)
    assert len(searched) == len(judged) == 32 and not searched & judged and seen[-1] == judged


def test_the_search_says_how_sure_it_is():
    model, truths = chain(UNEVEN), rows(4000, 5)
    few, many = (search(model, NEAREST, rows(count, 4), target_snr=15) for count in (16, 800))
    (actual,), (expected,) = (each.values() for each in (simulated(many.model, truths), run_onnx(model, truths)))
    for choice in few, many:
        assert choice.held_out.interval[0] < snr(actual, expected) < choice.held_out.interval[1]
    assert np.ptp(few.held_out.interval) > 3 * np.ptp(many.held_out.interval) and "95% confidence" in str(few)
    assert not many.notices
    close = search(model, NEAREST, rows(16, 4), data=rows(3, 6), target_snr=few.held_out.snr - 1.5)
    assert close.held_out.interval[0] > few.held_out.snr - 1.5 or "too few to be sure" in close.notices[-1]


def test_the_search_says_when_it_gains_nothing(monkeypatch):
    net = Net()
    model = net.model(net.MatMul(net.Add(net.input("x", ["batch", 64]), net.weight(64)), net.weight(64, 4)))
    monkeypatch.setattr("pyqpipe.analysis.search.in_turns", lambda *_: [[3.0, 2.0], [1.0]])
    choice = pyqpipe.search(model, pyqpipe.Recipe("w8", weights={"min_size": 0}), CALIBRATION, target_snr=20)
    assert choice.speed == 0.5 and "no smaller than float" in str(choice) and "no faster than float" in str(choice)


def test_weights_that_took_long_are_used_again(monkeypatch):
    builder, recipe = trials.Builder(pyqpipe.load(chain()), None), pyqpipe.Recipe("lut4")
    mixed = recipe.with_overrides({"name": "two", "weights": "none"})
    expected = pyqpipe.inspect(pyqpipe.compress(chain(), mixed)).weights
    builder.build(recipe)
    monkeypatch.setattr("qpipe_passes.encodings.palettes.make_tables", None)
    assert pyqpipe.inspect(builder.build(mixed)).weights == expected


def test_a_large_last_step_takes_back_needless_ones():
    def group(*steps):
        return ladder.Group((), tuple(ladder.Step("", 0, cost, noise) for cost, noise in steps))

    groups = group((0, 2), (1, 0)), group((0, 100), (100, 0))
    assert ladder.climb(groups) == [(0, 0), (1, 0), (1, 1)]
    assert ladder.trimmed(groups, (1, 1), noise=5) == (0, 1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(outliers=True), "model.onnx")
    np.savez("data.npz", **CALIBRATION)
    NEAREST.save("nearest.toml")
    return tmp_path


COMPRESS = "compress", "model.onnx", "--recipe", "nearest.toml", "--calibration", "data.npz", "-o", "out.mlir"


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        (["--target-snr", 150], 1, "No mix of precisions reaches 150 dB"),
        (["--target-size", "1kB"], 1, "No mix of precisions fits in 1,000 bytes"),
        (["--target-size", "26kB", "--target-snr", 60], 1, "The closest gives"),
        (["--target-size", "small"], 2, "20MB"),
        (["--target-snr", "nan"], 2, "a number of dB"),
        (["--target-snr", 30, "--save-recipe", "nearest.toml"], 2, "overwrite"),
        (["--report", "out.pdf"], 2, ".html"),
    ],
)
def test_a_target_that_nothing_meets_writes_nothing(options, code, words, folder):
    before = set(folder.iterdir())
    result = command(*COMPRESS, *options)
    assert result.code == code and words in result.err and set(folder.iterdir()) == before


@pytest.mark.parametrize(("text", "count"), [("20MB", 20e6), ("1.5 KiB", 1536), ("25%", 250), (77, 77), (2e6, 2e6)])
def test_sizes(text, count):
    assert parse_size(text, 1000) == count


@pytest.mark.long
def test_compress_names_the_layer_that_ruined_the_model(folder):
    result = command(*COMPRESS)
    assert result.code == 0
    assert re.search(rf"ruined the model: .* dB .*: {re.escape(PLANTED)} \(.*Next, .*--target-snr", result.out)
    assert "ruined" not in command(*COMPRESS, "--no-check").out
    with pytest.warns(UserWarning, match="ruined the model"):
        pyqpipe.compress("model.onnx", NEAREST, ({"x": row[None]} for row in CALIBRATION["x"]))
    assert not pyqpipe.compress(chain(), NEAREST, CALIBRATION).notices


def test_an_offset_in_the_logits_does_not_hide_a_ruined_model():
    net = Net()
    model = net.model(net.Add(net.MatMul(net.input("x", ["batch", 64]), net.weight(64, 100), name="head"), -10.0))
    recipe = pyqpipe.Recipe(weights={"bits": 2, "granularity": "tensor", "rounding": "nearest"})
    with pytest.warns(UserWarning, match=r"top-1 answer on only \d+ of 32.*head"):
        pyqpipe.compress(model, recipe, CALIBRATION)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_is_one_page_in_which_names_stay_text(folder):
    (folder / "skip.toml").write_text('base = "w8a8-dynamic"\n[[override]]\nname = "five"\nweights = "none"\n')
    result = command("analyze", "model.onnx", "--recipe", "skip.toml", "--data", "data.npz", "--report", "page.html")
    assert result.code == 0 and PLANTED in result.out.splitlines()[1]
    page = Page(folder / "page.html")
    assert "script" not in page.tags and not page.attributes & {"src", "href"}
    assert page.tags.count("table") == 2 and page.tags.count("figure") == 8
    assert next(text for text in page.texts if text in NAMES) == PLANTED
    assert any("the recipe leaves it alone" in text for text in page.texts)

    assert command("compress", "model.onnx", "--recipe", "w8", "-o", "out.mlir", "--report", "bare.html").code == 0
    assert any("No samples" in text for text in Page(folder / "bare.html").texts)
