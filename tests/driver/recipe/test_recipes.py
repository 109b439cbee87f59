"""Reading, checking and writing recipes."""

import glob
import pickle
import random
import re

import pytest

import pyqpipe
from models import Net
from pyqpipe import Error, Recipe
from pyqpipe.recipe import PRESETS
from qpipe_passes.plan.options import Node

TEXT = """base = "w8a8"
compute = "float32"

[weights]
method = "affine"   # not = TRUE
rounding = "auto"
table = "kmeans"
bits = 4
granularity = "block"
block_size = 32
symmetric = false
min_size = 2048

[prune]
sparsity = 0.5

[activations]
scales = "static"
observer = "percentile"
symmetric = false

[[override]]
name = "*class=True*"
weights = { bits = 8 }
activations = "none"

[[override]]
op_type = "MatMul"
weights = { bits = 2, signed = false }
"""
LAYER, HEAD, TABLE = Node("layer", "MatMul", "w"), Node("class=True", "MatMul", "v"), Node("look", "Gather", "table")


def load(tmp_path, data):
    (path := tmp_path / "recipe.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return Recipe.of(path)


def two_layers():
    net = Net()
    x = net.Relu(net.MatMul(net.input("x", [1, 64]), net.weight(64, 64, name="w0"), name="encoder"))
    return net.model(net.MatMul(x, net.weight(64, 64, name="w1"), name="classifier"))


def test_a_name_beats_an_op_type_which_beats_the_sections(tmp_path):
    recipe = load(tmp_path, TEXT)
    assert [recipe.weights_for(node).bits for node in (Node("c", "Conv", "k"), LAYER, HEAD)] == [4, 2, 8]
    assert not recipe.weights_for(HEAD).signed and recipe.weights_for(HEAD).prune.method == "magnitude"
    assert [recipe.activations_for(node).scales for node in (LAYER, HEAD)] == ["static", "none"]


def test_none_also_stops_pruning():
    recipe = Recipe("w8", prune={"sparsity": 0.5}, overrides=[{"name": "w", "weights": "none"}])
    assert not recipe.weights_for(LAYER).is_on and recipe.weights_for(HEAD).prune.sparsity == 0.5


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"float", "fp16"}))
def test_presets_keep_embeddings_at_eight_bits(preset):
    options = Recipe.of(preset.upper()).weights_for(TABLE)
    assert (options.method, options.bits) == ("blocks" if preset == "w4a8" else "affine", 8)
    assert Recipe(preset, overrides=[{"op_type": "gather", "weights": {"bits": 4}}]).weights_for(TABLE).bits == 4
    assert not Recipe(preset, weights="none").weights_for(TABLE).is_on


def test_files_as_editors_write_them(tmp_path):
    clean, shouted = load(tmp_path, TEXT), TEXT.upper().replace("*CLASS=TRUE*", "*class=True*")
    for data in TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), TEXT.replace("\n", "\r\n"):
        assert load(tmp_path, data) == clean
    quoted = re.sub(r"= ([0-9.]+|false)", r'= "\1"', f"format = 1\n{TEXT}")
    typed = TEXT.replace('"percentile"', '" \uff50ercentile."').replace(" = ", "\xa0=\xa0")
    for text in TEXT.replace("\n", "\r"), f"```toml\n{TEXT}```\n", quoted, typed:
        assert load(tmp_path, text) == clean
    for node in LAYER, HEAD, TABLE:
        assert load(tmp_path, shouted).weights_for(node) == clean.weights_for(node)
        assert load(tmp_path, shouted).activations_for(node) == clean.activations_for(node)


@pytest.mark.parametrize(("written", "named"), [("e\u0301 \xa0", "\xe9 \xa0"), ("\xe9", "e\u0301")])
def test_a_name_matches_however_its_accents_are_stored(tmp_path, written, named):
    recipe = load(tmp_path, f'[[override]]\nname = "{written}"\nweights = "float16"')
    assert [recipe.weights_for(Node(name, "MatMul", "w")).method for name in (named, "e")] == ["float16", "none"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "w8a"', "Did you mean 'w8a8'"),
        ("[weight]\nbits = 4", "Did you mean 'weights'"),
        ("[weights]\nblocksize = 4", "Did you mean 'block_size'"),
        ("[weights]\nsparsity = 0.5", "belongs under prune"),
        ("bits = 4", "belongs under weights"),
        ('[weights]\nmethod = "palletize"', "Did you mean 'palettize'"),
        ("[weights]\nbits = 9", "Choose from: 1, 2, 3, 4, 5, 6, 7, 8"),
        ("[weights]\nbits = 5", 'use method = "blocks"'),
        ('base = "lut4"\n[weights]\nbits = 7', 'Use method = "blocks"'),
        ("[weights]\nbits = true", "cannot be True"),
        ("[weights]\nbits = 4\nBITS = 8", "twice"),
        ("[weights]\nbits = 3", 'use method = "palettize"'),
        ("[weights]\nblock_size = 0", "must be from 1"),
        ('[weights]\nfunction = "f"', "Python function"),
        ('[weights]\ntable = "custom"', "needs a function"),
        ('[weights]\ntable = "uniform"\nvector_size = 2', "cannot hold vectors"),
        ('[weights]\ntable = "unique"\nrounding = "gptq"', "rounds nothing"),
        ("[prune]\nsparsity = 50", "from 0 to 1"),
        ("[prune]\nsparsity = nan", "from 0 to 1"),
        ("[prune]\nsparsity = 0.5\nn = 2", "Choose one way"),
        ("[prune]\nn = 4\nm = 4", "n under m"),
        ('base = "w8a8"\ncompute = "float16"', "cannot go with quantized activations"),
        ('[override]\nname = "x"', "two pairs of brackets"),
        ('[[override]]\nweights = "none"', "needs a name or an op_type"),
        ('[[override]]\nname = "x"', "changes nothing"),
        ('[[override]]\nname = "x"\nweights = { bits = 6 }', r"override\]\] 1 cannot be built"),
        ('format = 2\nbase = "w8"', "Upgrade"),
        ('format = "one"\nbase = "w8"', "whole number"),
        ('[weights]\nmin_size = "2.048"', "whole number, not '2.048'"),
        ("", "empty"),
        ("base = w8", "not valid TOML.*line 1"),
        ("x = " + "[" * 5000, "nested too deeply|not valid TOML"),
        (b"\xff\x00\xfe", "not UTF-8"),
    ],
    ids=lambda each: repr(each)[:40],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(Error, match=f"recipe.toml: .*({message})"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"name": "*clasifier*", "weights": "none"}, "Did you mean 'classifier'"),
        ({"op_type": "MatMull", "weights": "none"}, "Did you mean 'MatMul'"),
        ({"op_type": "Relu", "weights": "none"}, "matches no node that has a weight"),
        ({"op_type": "Rellu", "compute": "float32"}, "Did you mean 'Relu'"),
        ({"name": "w1", "weights": {"bits": 3}}, "recipe for classifier cannot be built"),
        ({"name": "w1", "weights": {"rounding": "gptq"}}, "needs sample inputs"),
    ],
)
def test_what_does_not_fit_the_model_is_refused_before_calibration(override, message):
    recipe = Recipe("w8a8", overrides=[{"name": "encoder", "weights": {"bits": 4}}, override])
    with pytest.raises(Error, match=message):
        pyqpipe.compress(two_layers(), recipe)


def test_selector():
    def encodings(selector):
        small = pyqpipe.compress(two_layers(), Recipe("w8", selector=selector))
        return [weight.encoding for weight in pyqpipe.inspect(small).weights]

    assert encodings(lambda node: re.match("enc", node.name)) == ["int8 per channel", "float32"]
    assert encodings(lambda node: node.shape == (64, 64) and {"weights": "float16"}) == ["float16"] * 2
    with pytest.raises(Error, match="selector's answer for encoder"):
        encodings(lambda node: {"bits": 4})
    with pytest.raises(Error, match="cannot be written"):
        Recipe(selector=bool).to_toml()


@pytest.mark.parametrize("name", ["a[0]*", 'say "x" = TRUE \\ #', "größe/层\U0001f600", "line\nbreak\x7f\t"])
def test_saved_recipes_read_back(tmp_path, name):
    first = load(tmp_path, TEXT)
    recipe = first.with_overrides({"name": glob.escape(name), "weights": "float16", "prune": {"threshold": 1e-7}})
    recipe.save(path := tmp_path / "saved.toml")
    assert Recipe.load(path) == recipe == pickle.loads(pickle.dumps(recipe)) != first
    methods = [Recipe.load(path).weights_for(Node(each, "MatMul", "w")).method for each in (name, "a0")]
    assert methods == ["float16", "affine"]


def test_damaged_recipes_are_read_or_refused_briefly(tmp_path):
    rng, tokens = random.Random(0), re.findall(r'"[^"]*"|[\w.]+|\W', TEXT)
    words = [at for at, token in enumerate(tokens) if not token.isspace()]
    odd = ["[]", "{}", "[1]", "[[{}]]", "-1", "inf", "9" * 5000, '""', "1979-05-27", "{ a.b = 1 }", "\0", '"\\ud800"']
    outcomes = []
    for _ in range(1500):
        damaged = list(tokens)
        for at in rng.sample(words, rng.randint(1, 2)):
            damaged[at] = rng.choice(rng.choice([odd, tokens, [""]]))
        data = bytearray("".join(damaged).encode())
        if rng.random() < 0.2:
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            recipe = load(tmp_path, bytes(data[: rng.choice([None, None, rng.randrange(len(data))])]))
            assert load(tmp_path, recipe.to_toml()) == recipe
            recipe.check([LAYER, HEAD, TABLE])
            outcomes.append("read")
        except Error as error:
            assert len(str(error)) < 500 and "\n" not in str(error)
            outcomes.append("refused")
    assert set(outcomes) == {"read", "refused"}
