"""Folders of images and files of sentences, through the API and the command line."""

import json

import numpy as np
import onnx
import pytest

import pyqpipe
from command_line import command
from models import Net
from pyqpipe.samples import read_samples
from pyqpipe.session.signature import TensorSpec
from pyqpipe.session.usage import Carried, Usage

Image = pytest.importorskip("PIL.Image", reason="Pillow is not installed")
pytest.importorskip("tokenizers", reason="tokenizers is not installed")

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "good", "bad", "film", "größe"]
IDS = [TensorSpec(name, "int64", (1, 6)) for name in ("input_ids", "attention_mask", "token_type_ids")]


def pixels(seed, height=8, width=12):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def save(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels(seed)).save(folder / name)
    return folder


def read(source, *specs):
    samples = read_samples(source, specs)
    batches = list(samples)
    inputs = {spec.name: np.concatenate([batch.inputs[spec.name] for batch in batches]) for spec in specs}
    labels = None if batches[0].labels is None else np.concatenate([batch.labels for batch in batches]).tolist()
    return inputs, labels, " ".join(samples.notices)


def image(*shape, dtype="float32"):
    return TensorSpec("x", dtype, shape)


def test_images_are_cropped_at_the_centre_and_normalized_in_natural_order(tmp_path):
    save(tmp_path, "2.png", "10.PNG")
    (tmp_path / "notes.md").write_text("")
    inputs, labels, notices = read(pyqpipe.Images(tmp_path, normalize="imagenet"), image("batch", 3, 8, 8))
    expected = (np.stack([pixels(0), pixels(1)])[:, :, 2:10] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_array_equal(inputs["x"], expected.transpose(0, 3, 1, 2).astype(np.float32), strict=True)
    assert labels is None and "notes.md" in notices


def test_a_bare_folder_says_what_it_assumed(tmp_path):
    inputs, _, notices = read(save(tmp_path, "a.png"), image(1, 8, 12, 3))
    np.testing.assert_allclose(inputs["x"][0], pixels(0) / 255, rtol=1e-6)
    assert "from 0 to 1" in notices


@pytest.mark.parametrize(
    ("options", "size", "box"),
    [({"resize": 16}, (24, 16), (10, 6, 14, 10)), ({"resize": (4, 4)}, (4, 4), None), ({}, (6, 4), (1, 0, 5, 4))],
)
def test_resizing(tmp_path, options, size, box):
    source = pyqpipe.Images(save(tmp_path, "a.png"), crop=4, bgr=True, interpolation="bicubic", **options)
    expected = Image.fromarray(pixels(0)).resize(size, Image.Resampling.BICUBIC).crop(box)
    actual = read(source, image(1, "height", "width", 3, dtype="uint8"))[0]["x"][0]
    np.testing.assert_array_equal(actual, np.asarray(expected)[..., ::-1], strict=True)


def test_grey_deep_transparent_and_turned_images(tmp_path):
    grey = pixels(0, 8, 8)[..., 0]
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "clear.png")
    upright = Image.Exif()
    upright[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=upright)
    for channels in 1, 3:
        actual = read(pyqpipe.Images(tmp_path, normalize="none"), image("batch", channels, 8, 8))[0]["x"]
        np.testing.assert_allclose(actual, np.broadcast_to(grey, (4, channels, 8, 8)), rtol=1e-6)


@pytest.mark.parametrize(
    ("names", "files", "expected"),
    [
        (["dog/a.png", "cat/b.png", "dog/c.png"], {}, [0, 1, 1]),
        (["7/a.png", "12/b.png"], {}, [7, 12]),
        (["a.png", "b.png"], {"labels.csv": "\ufeffFile,Label\r\nb.png,4\r\na.png,9\r\n"}, [9, 4]),
        (["a.png", "b.png"], {"labels.txt": "3\n1\n"}, [3, 1]),
        (["a.png", "b.png"], {"Labels.CSV": "label, file\n2, b.png\n0, a.png"}, [0, 2]),
        (["a.png", "b.png"], {"labels.txt": "b.png 3\na.png 1\n"}, [1, 3]),
        (["a.png", "b.png"], {"labels.csv": "file,label\na.png,cat\n"}, None),
    ],
)
def test_labels_of_images(tmp_path, names, files, expected):
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    _, labels, notices = read(save(tmp_path, *names), image(1, 3, 8, 8))
    assert labels == expected
    assert ("Ignored" in notices) == (expected is None)


@pytest.mark.parametrize(
    ("classes", "folders", "expected"),
    [
        (["1", "10", "2"], ["1", "2", "10"], [0, 2, 1]),
        (["cat", "dog"], ["0", "1"], [0, 1]),
        (["cat", "dog"], ["cats", "dog"], [0, 1]),
        (["normal", "nsfw"], ["nsfw", "safe"], [None, None]),  # Sorted, they would be the wrong way round.
    ],
)
def test_folders_go_by_the_models_own_classes(classes, folders, expected, tmp_path):
    source = pyqpipe.Images(save(tmp_path, *(f"{name}/a.png" for name in folders)))
    prepared = source.prepare([image(1, 3, 8, 8)], Carried(Usage(labels=classes)))
    assert [label for _, _, label in prepared.sources] == expected


def test_a_table_may_name_the_models_classes(tmp_path):
    (save(tmp_path, "a.png", "b.png") / "labels.csv").write_text("file,label\na.png,Dog\nb.png,cat\n")
    prepared = pyqpipe.Images(tmp_path).prepare([image(1, 3, 8, 8)], Carried(Usage(labels=["cat", "dog"])))
    assert [label for _, _, label in prepared.sources] == [1, 0]


def test_linked_folders_are_read_once(tmp_path):
    save(tmp_path, "photos/a.png", "elsewhere/b.png")
    (tmp_path / "photos/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "photos")
    assert len(read(tmp_path / "photos", image(1, 3, 8, 8))[0]["x"]) == 2


def test_a_limit_spreads_over_the_classes(tmp_path):
    save(tmp_path, *(f"{label}/{name}.png" for label in range(3) for name in "ab"))
    assert read(pyqpipe.Images(tmp_path, limit=3), image(1, 3, 8, 8))[1] == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "spec", "message"),
    [
        ({"mean": (123.7, 116.3, 103.5)}, image(1, 3, 8, 8), "by 255"),
        ({"std": 0}, image(1, 3, 8, 8), "above 0"),
        ({"mean": (0.5, 0.5)}, image(1, 3, 8, 8), "3 channel"),
        ({"normalize": "imagnet"}, image(1, 3, 8, 8), "imagenet"),
        ({"normalize": "imagenet"}, image(1, 3, 8, 8, dtype="uint8"), "cannot be normalized"),
        ({"resize": 4}, image(1, 3, 8, 8), "do not cover"),
        ({"resize": 0}, image(1, 3, 8, 8), "from 1 to"),
        ({"crop": 4}, image(1, 3, 8, 8), "but the model takes"),
        ({}, image(1, 40), "1 or 3 channels"),
        ({}, image(1, 3, 8, 8), r"b\.png cannot be read as an image"),
    ],
)
def test_bad_images_and_options(tmp_path, options, spec, message):
    (tmp_path / "b.png").write_bytes((save(tmp_path, "a.png") / "a.png").read_bytes()[:90])
    with pytest.raises(pyqpipe.Error, match=message):
        read(pyqpipe.Images(tmp_path, **options), spec)


@pytest.fixture
def tokenizer(tmp_path):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    settings = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": word, "special": True, **flags} for n, word in enumerate(WORDS[:4])],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    return tmp_path / "tokenizer.json"


@pytest.mark.parametrize(
    ("name", "text", "labels"),
    [
        ("a.txt", "\ufeffgood größe\r\n\r\na bad bad bad bad film\r\n", None),
        ("a.tsv", "Sentence\tLabel\ngood größe\t1\na bad bad bad bad film\t0\n", [1, 0]),
        ("a.csv", 'id,text\n1,good größe\n2,"a bad bad\nbad bad film"\n', None),
        ("a.jsonl", '{"text": "good größe", "label": 1}\n{"text": "a bad bad bad bad film", "label": 0}', [1, 0]),
    ],
)
def test_sentences_are_padded_and_cut(tmp_path, tokenizer, name, text, labels):
    (tmp_path / name).write_text(text, "utf-8")
    inputs, found, notices = read(pyqpipe.Sentences(tmp_path / name, tokenizer), *IDS)
    assert inputs["input_ids"].tolist() == [[1, 5, 8, 2, 3, 3], [1, 4, 6, 6, 6, 2]]
    assert inputs["attention_mask"].tolist() == [[1, 1, 1, 1, 0, 0], [1] * 6]
    assert found == labels and "cut to 6 tokens" in notices


def test_the_tokenizer_says_on_which_side_to_pad_and_to_cut(tmp_path, tokenizer):
    padding = {"direction": "Left", "pad_id": 3, "pad_type_id": 1, "pad_token": "[PAD]", "strategy": "BatchLongest"}
    cut = {"direction": "Left", "max_length": 512, "strategy": "OnlySecond", "stride": 0}
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text()) | {"padding": padding, "truncation": cut}))
    (tmp_path / "a.txt").write_text("good film\ngood a bad bad bad film")
    inputs = read(pyqpipe.Sentences(tmp_path / "a.txt", tokenizer), *IDS, TensorSpec("positions", "int64", (1, 6)))[0]
    assert inputs["input_ids"].tolist() == [[3, 3, 1, 5, 7, 2], [1, 6, 6, 6, 7, 2]]
    assert inputs["attention_mask"].tolist() == [[0, 0, 1, 1, 1, 1], [1] * 6]
    assert inputs["token_type_ids"].tolist() == [[1, 1, 0, 0, 0, 0], [0] * 6]
    assert inputs["positions"].tolist() == [[0, 0, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5]]


def test_typography_that_changes_the_tokens_is_named(tmp_path, tokenizer):
    tokenizer.write_text(tokenizer.read_text().replace('"film"', '"-"'))
    for text, is_named in ("good \u2013", True), ("good\xa0-", False):
        (tmp_path / "a.txt").write_text(text, "utf-8")
        assert (
            "curly quotes and dashes" in read(pyqpipe.Sentences(tmp_path / "a.txt", tokenizer), *IDS)[2]
        ) == is_named


def test_a_pair_for_a_model_of_any_length(tmp_path, tokenizer):
    (tmp_path / "a.tsv").write_text("sentence1\tsentence2\ngood\ta film\n")
    specs = [TensorSpec(name, "int32", ("batch", "length")) for name in ("ids", "segment_ids", "position_ids")]
    inputs = read(pyqpipe.Sentences(tmp_path / "a.tsv", tmp_path), *specs)[0]
    assert [array.tolist() for array in inputs.values()] == [[[1, 5, 2, 4, 7, 2]], [[0, 0, 0, 1, 1, 1]], [[*range(6)]]]


@pytest.mark.parametrize(
    ("name", "content", "specs", "message"),
    [
        ("a.csv", b"review,stars\ngood,5\n", IDS, "no column `sentence` or `text`, only 'review'"),
        ("a.jsonl", b'{"text": "a"}\n[1]\n', IDS, "line 2, is no JSON object"),
        ("a.txt", b"gr\xf6\xdfe", IDS, "not UTF-8"),
        ("a.txt", b"\n", IDS, "holds no samples"),
        ("a.txt", b"a", [*IDS, image(1, 3, 8, 8)], "cannot fill the model's input x"),
        ("a.txt", b"film", [TensorSpec("ids", "int64", (1, 6), (0, 4))], "own tokenizer"),
        ("tokenizer.json", b"{}", IDS, "is not a tokenizer"),
    ],
)
def test_bad_sentences(tmp_path, tokenizer, name, content, specs, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(pyqpipe.Error, match=message):
        read(pyqpipe.Sentences(tmp_path / name, tokenizer), *specs)


def test_the_command_line_gives_the_statistics_of_the_same_arrays(tmp_path, tokenizer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    save(tmp_path / "photos", "a.png", "b.png")
    net = Net()
    onnx.save(net.model(net.Conv(net.input("x", [1, 3, 8, 12]), net.weight(128, 3, 3, 3))), "conv.onnx")
    np.save("arrays.npy", (np.stack([pixels(0), pixels(1)]).transpose(0, 3, 1, 2) / 255 - 0.5) / 0.25)
    options = "--resize", "8x12", "--mean", "0.5,0.5,0.5", "--std", "0.25"
    assert command("calibrate", "conv.onnx", "--calibration", "photos", *options, "-o", "a.stats").code == 0
    assert command("calibrate", "conv.onnx", "--calibration", "arrays.npy", "-o", "b.stats").code == 0
    assert (tmp_path / "a.stats").read_bytes() == (tmp_path / "b.stats").read_bytes()

    (tmp_path / "a.txt").write_text("a good film\n")
    net = Net()
    pyqpipe.compile(net.model(net.Neg(net.input("ids", [1, "length"], np.int64)))).save("text.vmfb")
    run = "run", "text.vmfb", "-o", "out.npz", "--input"
    assert command(*run, "a.txt", "--tokenizer", tokenizer, "--max-tokens", 4).code == 0
    assert np.load("out.npz")["neg0_out"].tolist() == [[-1, -4, -5, -2]]
    for arguments, message in [
        (["a.txt"], "add --tokenizer"),
        (["a.txt", "--tokenizer", "none.json"], "no tokenizer"),
        (["a.txt", "--tokenizer", tokenizer, "--resize", 8], "--resize is for images"),
        (["arrays.npy", "--normalize", "imagenet"], "none are given"),
        (["photos", "--resize", "big"], "cannot be read"),
    ]:
        result = command(*run, *arguments)
        assert result.code == 2 and message in result.err
