"""From a checkpoint to answers, through `build`, `run`, `Encoder` and `Classifier`."""

import json
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import pytest
from PIL import Image

import pyqpipe
from command_line import command
from encoders import WIDTH, WORDS, Tiny, ids_of, modules, random_texts
from models import Net, run_onnx
from pyqpipe.commands.choices import hold_out, pick_recipes
from pyqpipe.samples import read_samples
from pyqpipe.session.answering.batching import by_length

TINY, TEXTS = Tiny(), random_texts(40)


def built(folder, *arguments):
    with mock.patch("pyqpipe.benchmarking.glance._SECONDS", 0.01):
        result = command("build", folder, "-o", folder / "model.vmfb", *arguments)
    assert result.code == 0, result.out + result.err
    return result


def vectors(texts):
    means = np.array([TINY(ids_of(text, 32)).mean(0) for text in texts])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    files = modules("Normalize") | {"sentence_bert_config.json": {"max_seq_length": 32}}
    files["config_sentence_transformers.json"] = {"prompts": {"query": "query: "}}
    folder = TINY.write(tmp_path_factory.mktemp("sentences"), files)
    (folder / "texts.txt").write_text("\n".join(TEXTS))
    with mock.patch("psutil.cpu_percent", return_value=[90, 80]):
        return folder, built(folder, "--data", folder / "texts.txt", "--recipe", "float", "--threads", 1).out


def test_it_ends_with_code_that_runs_and_needs_no_compiler(sentences):
    lines = sentences[1].splitlines()
    assert [line[2:11].strip() for line in lines if line[:2] == "  " and line[2] != " "] == [
        *("Recipe", "Size", "Speed", "To float", "Run it", "Python")
    ]
    assert "cosine 1.00000" in sentences[1] and "top-1" not in sentences[1] and "ONNX Runtime" in sentences[1]
    assert "only 0.3 cores were idle" in sentences[1]
    checks = [
        f"import sys; assert vectors.shape == (2, {WIDTH})",
        "assert not {'torch_mlir', 'onnx', 'onnxruntime', 'torch', 'iree.compiler', 'rich'} & sys.modules.keys()",
    ]
    subprocess.run([sys.executable, "-c", "\n".join([*(line[11:] for line in lines[-2:]), *checks])], check=True)


@pytest.mark.parametrize("threads", [1, 2])
def test_vectors_come_in_the_texts_order(sentences, threads):
    encoder, texts = pyqpipe.Encoder(sentences[0] / "model.vmfb", threads), ["", "cat " * 99, *random_texts(150)]
    np.testing.assert_allclose(encoder.encode(iter(texts)), vectors(texts), atol=1e-4)
    np.testing.assert_allclose(encoder.encode("a cat"), vectors(["a cat"])[0], atol=1e-4, strict=False)
    np.testing.assert_allclose(encoder.encode(np.array(["x"]), prompt_name="query"), vectors(["query: x"]), atol=1e-4)
    assert encoder.encode([]).shape == (0, WIDTH)


def test_bad_texts_and_the_wrong_class_are_named(sentences):
    encoder = pyqpipe.Encoder(file := sentences[0] / "model.vmfb", 1)
    for call, message in (
        (lambda: encoder.encode(["a", None]), "Input 1 is None"),
        (lambda: encoder.encode(b"a"), "Input 0 is b'a'"),
        (lambda: encoder.encode(["a\ud800"]), "not valid Unicode"),
        (lambda: encoder.encode(["a"], prompt_name="qery"), "no prompt 'qery'.*query"),
        (lambda: pyqpipe.Classifier(file), "names no classes. Run it in an Encoder"),
    ):
        with pytest.raises(pyqpipe.Error, match=message):
            call()


def test_a_newcomers_slips_get_the_remedy(sentences, photos, tmp_path):
    for name in "owner/model-v1.5", "https://example.org/owner/model-v1.5":
        assert "write hf:owner/model-v1.5." in command("build", name, "-o", tmp_path / "out.vmfb").err
    assert "hf:" not in command("build", "models/lost.onnx", "-o", tmp_path / "out.vmfb").err
    assert "takes images" in command("run", photos[0] / "model.vmfb", "--input", sentences[0] / "texts.txt").err
    assert "takes text" in command("run", sentences[0] / "model.vmfb", "--input", photos[0] / "photos").err


def test_run_and_validate_take_text_with_no_flags(sentences, tmp_path):
    folder, file = sentences[0], sentences[0] / "model.vmfb"
    assert command("run", file, "--input", folder / "texts.txt", "-o", tmp_path / "out.npz").code == 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["sentence_embedding"], vectors(TEXTS), atol=1e-4)
    assert "-o OUT.npz" in command("run", file, "--input", folder / "texts.txt").err
    assert command("validate", file, "--reference", folder, "--data", folder / "texts.txt", "--min-snr", 80).code == 0


def test_calls_hold_each_text_once_within_their_limits():
    lengths = np.random.default_rng(0).integers(1, 90, 500).tolist()
    for padding in 0, 32:
        calls = list(by_length(lengths, 80, 7, padding))
        assert sorted(place for call in calls for place in call) == list(range(500))
        for own in ([lengths[place] for place in call] for call in calls):
            assert len(own) <= 7 and len(own) * max(own) - sum(own) <= padding
            assert len(own) == 1 or len(own) * max(own) <= 80


def test_no_sample_is_on_both_sides_and_the_recipe_fits_the_model(sentences):
    model = pyqpipe.load(sentences[0])
    sides = hold_out(model, read_samples(TEXTS * 2, model), 200)
    first, second = ({each.inputs["input_ids"].tobytes() for each in side} for side in sides)
    assert not first & second and len(first | second) == len(set(TEXTS)) and len(second) == 10
    picked = [
        pick_recipes(each, has_samples=has_samples, has_budget=False)[0].recipe
        for each, has_samples in ((model, True), (model, False), (pyqpipe.compress(model, "w8"), True))
    ]
    assert picked == ["w8a8", "w8a8-dynamic", "float"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A checkpoint that has only ONNX, with all sizes free, and photographs in a folder for each class."""
    folder, net, rng = tmp_path_factory.mktemp("photos"), Net(), np.random.default_rng(0)
    x = net.input("pixel_values", ["batch_size", "num_channels", "height", "width"])
    net.Gemm(net.Flatten(net.Conv(x, net.weight(4, 3, 4, 4), strides=[4, 4])), net.weight(16, 2))
    net.nodes[-1].output[0] = "logits"
    onnx.save(source := net.model("logits"), folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"model_type": "resnet", "id2label": {0: "dog", 1: "cat, tabby"}}))
    settings = {"size": 8, "crop_pct": 0.8, "resample": 2, "image_mean": [0.4, 0.5, 0.6], "image_std": 0.25}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    logits = {}
    for number in range(12):
        image = Image.fromarray(rng.integers(0, 256, (20, 30, 3), np.uint8))
        pixels = np.asarray(image.resize((15, 10), Image.Resampling.BILINEAR))[1:9, 3:11]
        pixels = ((pixels / 255 - [0.4, 0.5, 0.6]) * 4).transpose(2, 0, 1)[None].astype(np.float32)
        [row] = run_onnx(source, {"pixel_values": pixels})["logits"]
        (path := folder / "photos" / ("dog", "Cat")[row.argmax()] / f"{number}.png").parent.mkdir(
            exist_ok=True, parents=True
        )
        image.save(path)
        logits[path] = row
    return folder, logits, json.loads(built(folder, "--data", folder / "photos", "--recipe", "float", "--json").out)


def test_images_are_prepared_and_named_as_the_checkpoint_says(photos):
    folder, logits, fields = photos
    assert fields["validation"]["targets"][0]["compression"]["outputs"][0]["accuracy"] == 100
    classifier, powers = pyqpipe.Classifier(folder / "model.vmfb", 2), np.exp([*logits.values()])
    np.testing.assert_allclose(classifier.scores(logits.keys()), powers / powers.sum(1, keepdims=True), atol=1e-5)
    names = {str(path): ("dog", "cat, tabby")[row.argmax()] for path, row in logits.items()}
    for path in list(names)[:3]:
        forms = path, Image.open(path), np.asarray(Image.open(path))
        assert [classifier.classify(form).label for form in forms] == [names[path]] * 3
    printed = json.loads(command("run", folder / "model.vmfb", "--input", folder / "photos", "--json").out)
    assert {each["input"]: each["label"] for each in printed["answers"]} == names


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_processor_type": "DetrImageProcessor"}, "DetrImageProcessor"),
        ({"size": {"shortest_edge": 8, "longest_edge": 12}}, "longest_edge"),
        ({"image_processor_type": "BitImageProcessor", "do_center_crop": False}, "size.*differ in size"),
        ({"image_processor_type": "BitImageProcessor", "size": 100}, "crop_size"),
        ({"resample": 5}, "resample"),
        ({"do_pad": True}, "do_pad"),
        ({"include_top": True}, "include_top"),
    ],
)
def test_preprocessing_that_is_not_honoured_is_refused_by_name(settings, message, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(pyqpipe.Error, match=f"preprocessor_config.json.*{message}"):
        pyqpipe.load(tmp_path)


@pytest.mark.long
def test_options_travel_and_a_recipe_that_fails_gives_way(photos, tmp_path):
    folder = photos[0]
    options = "--data", folder / "photos", "--shape", "pixel_values=2x3x8x8", "--normalize", "clip", "--min-snr", 100
    result = command("build", folder / "model.onnx", *options, "-o", file := tmp_path / "model.vmfb", "--json")
    fields = json.loads(result.out)  # Only in w8a8 does so small a weight get rounded.
    assert fields["recipe"]["recipe"] == "w8" and any("w8a8 was tried first" in each for each in fields["notices"])
    [own, given] = (
        next(iter(read_samples(source, pyqpipe.Compiled(file)))).inputs["pixel_values"]
        for source in (folder / "photos", pyqpipe.Images(folder / "photos", normalize="clip"))
    )
    np.testing.assert_array_equal(own, given)


@pytest.mark.long
def test_a_reranker_in_int8_with_a_fixed_shape(tmp_path):
    tiny = Tiny("bert", "ForSequenceClassification", ["score"], sentence_transformers={"activation_fn": None})
    tiny.config["sbert_ce_default_activation_function"] = "torch.nn.modules.linear.Identity"
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    (tmp_path / "pairs.txt").write_text("\n".join(map("\t".join, pairs)))
    assert (
        "w8a8, because"
        in built(tiny.write(tmp_path), "--data", tmp_path / "pairs.txt", "--shape", "input_ids=3x96").out
    )
    ranker, expected = pyqpipe.Classifier(tmp_path / "model.vmfb"), []
    for first, second in ((ids_of(query), ids_of(passage)[1:]) for query, passage in pairs):
        expected.append(tiny(first + second, [0] * len(first) + [1] * len(second))[0])
    np.testing.assert_allclose(ranker.scores(pairs), expected, atol=0.15)
    assert ranker.scores(pairs[0]) == ranker.scores(pairs)[0]
    with pytest.raises(pyqpipe.Error, match="judges pairs"):
        ranker.scores(["a", "b", "c"])


@pytest.mark.long
def test_a_tagger_with_relative_positions(tmp_path):
    built((tiny := Tiny("mpnet", "ForTokenClassification")).write(tmp_path), "--recipe", "float")
    texts = ["the cat " * 70, *TEXTS]
    for text, tags in zip(texts, pyqpipe.Classifier(tmp_path / "model.vmfb").classify(texts), strict=True):
        rows = zip(ids_of(text), tiny(ids_of(text)), strict=True)
        assert [tag[:2] for tag in tags] == [(WORDS[token], tiny.labels[row.argmax()]) for token, row in rows][1:-1]
    with pytest.warns(UserWarning, match="Input 1 fills the model's 150 tokens"):
        assert len(pyqpipe.Classifier(tmp_path / "model.vmfb").classify(["a", "cat " * 200])[1]) == 148
    (tmp_path / "one.txt").write_text("the cat")
    labels = [tiny.labels[row.argmax()] for row in tiny(ids_of("the cat"))]
    assert (
        command("run", tmp_path / "model.vmfb", "--input", tmp_path / "one.txt").out
        == f"the/{labels[1]} cat/{labels[2]}\n"
    )
