"""Checkpoints of the BERT family, their pooling and their tokenizers, against NumPy."""

import json

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import pyqpipe
from encoders import KINDS, WIDTH, WORDS, Tiny, ids_of, modules
from pyqpipe.samples import read_samples
from pyqpipe.session.usage import Carried
from pyqpipe.simulation.onnx_runtime import simulate

LENGTHS = 140, 7


def batch(model, left=False):
    """Two texts, and the inputs that hold them. The second is padded."""
    rng = np.random.default_rng(0)
    mask = np.arange(LENGTHS[0]) < np.array(LENGTHS)[:, None]
    mask = mask[:, ::-1] if left else mask
    ids, types = np.where(mask, rng.integers(2, len(WORDS), mask.shape), 1), rng.integers(0, 2, mask.shape)
    arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": types}
    inputs = {spec.name: arrays[spec.name] for spec in model.signature.inputs}
    texts = [(ids[at, row], types[at, row] if "token_type_ids" in inputs else None) for at, row in enumerate(mask)]
    return texts, inputs


def run(model, inputs):
    return simulate(model.program).run(inputs)


@pytest.mark.parametrize("kind", KINDS)
def test_each_architecture_gives_the_right_logits(kind, tmp_path):
    model = pyqpipe.load((tiny := Tiny(kind, "ForSequenceClassification")).write(tmp_path))
    assert not model.notices
    texts, inputs = batch(model)
    np.testing.assert_allclose(run(model, inputs)["logits"], [tiny(*text) for text in texts], atol=1e-4)


def test_a_span_and_old_names_of_tensors(tmp_path):
    (tiny := Tiny("bert", "ForQuestionAnswering")).write(tmp_path)
    old = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for key, x in tiny.tensors.items()
    }
    save_file(old, tmp_path / "model.safetensors")
    texts, inputs = batch(model := pyqpipe.load(tmp_path))
    outputs = run(model, inputs)
    actual = np.stack([outputs["start_logits"][0], outputs["end_logits"][0]], -1)
    np.testing.assert_allclose(actual, tiny(*texts[0]), atol=1e-4)


def test_every_way_to_pool_and_what_follows(tmp_path):
    ways = {
        "lasttoken": lambda x: x[-1],
        "cls": lambda x: x[0],
        "max": lambda x: x.max(0),
        "mean": lambda x: x.mean(0),
        "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
        "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
    }
    files = modules("Dense", "Dropout", "Normalize", pooling_mode=list(ways))
    files |= {"2_Dense/config.json": {"in_features": 6 * WIDTH, "out_features": 20, "bias": False}}
    (tiny := Tiny("roberta")).write(tmp_path, files | {"config_sentence_transformers.json": {"truncate_dim": 16}})
    weight = np.random.default_rng(0).standard_normal((20, 6 * WIDTH), np.float32) / 100
    save_file({"linear.weight": weight}, tmp_path / "2_Dense/model.safetensors")
    model = pyqpipe.load(tmp_path)
    for left in False, True:
        texts, inputs = batch(model, left)
        dense = np.tanh([weight @ np.concatenate([way(tiny(*text)) for way in ways.values()]) for text in texts])
        expected = (dense / np.linalg.norm(dense, axis=1, keepdims=True))[:, :16]
        np.testing.assert_allclose(run(model, inputs)["sentence_embedding"], expected, atol=1e-5)


def test_a_checkpoints_own_onnx_file_is_pooled_and_gets_its_modules_names(tmp_path):
    plain = pyqpipe.load((tiny := Tiny()).write(tmp_path))
    assert "the mean of the tokens" in plain.notices[0]
    (tmp_path / "onnx").mkdir()
    file = tmp_path / "onnx/model.onnx"
    assert "carries no tokenizer" in plain.save(file)[-1]
    exported = onnx.load(file)
    for node in exported.graph.node:
        if node.name == "encoder.layer.1.output.dense":
            node.name = "/encoder/layer/layer.1/output/dense/MatMul"
    onnx.save(exported, file)
    tiny.write(tmp_path, modules(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False))
    (tmp_path / "model.safetensors").unlink()
    texts, inputs = batch(model := pyqpipe.load(tmp_path))
    assert "own onnx/model.onnx" in model.notices[0]
    np.testing.assert_allclose(run(model, inputs)["sentence_embedding"], [tiny(*text)[0] for text in texts], atol=1e-4)
    readers = {each.name: each.consumers for each in pyqpipe.inspect(model).weights}
    assert readers["encoder.layer.1.output.dense.weight"] == (("MatMul", "encoder.layer.1.output.dense"),)


def tokens(model, source):
    return [batch.inputs["input_ids"][0].tolist() for batch in read_samples(source, model)]


@pytest.mark.parametrize(
    ("files", "text", "expected"),
    [
        ({}, "A Cát [MASK]", [*ids_of("a cat")[:-1], 4, 2]),
        ({}, "the " * 200, ids_of("the " * 200, 150)),
        ({"tokenizer_config.json": {"do_lower_case": False}}, "A cát", [0, WORDS.index("A"), 3, 2]),
        ({"tokenizer_config.json": {"model_max_length": 1e30}}, "the " * 200, ids_of("the " * 200, 160)),
        ({"tokenizer_config.json": {"max_len": 4, "truncation_side": "left"}}, "a b c", ids_of("b c")),
        ({"sentence_bert_config.json": {"max_seq_length": 4}}, "a b c", ids_of("a b")),
        ({"sentence_roberta_config.json": {"max_seq_length": 4}}, "a b c", ids_of("a b")),
        (
            {"tokenizer_config.json": {"do_lower_case": False}, "sentence_bert_config.json": {"do_lower_case": True}},
            "A",
            ids_of("a"),
        ),
        (
            {"config_sentence_transformers.json": {"prompts": {"q": "query: "}, "default_prompt_name": "q"}},
            "cat",
            ids_of("query: cat"),
        ),
    ],
)
def test_texts_are_read_as_the_checkpoint_says(files, text, expected, tmp_path):
    assert tokens(pyqpipe.load(Tiny().write(tmp_path, modules() | files)), [text]) == [expected]


def test_robertas_tokenizer_is_made_from_its_merges(tmp_path):
    words = ["<s>", "<pad>", "</s>", "<unk>", "a", "b", "ab", "Ġ", "Ġab", "<mask>", "#", "##"]
    files = {"vocab.json": {word: at for at, word in enumerate(words)}}
    files["special_tokens_map.json"] = {"mask_token": {"content": "<mask>", "lstrip": True}}
    files["tokenizer_config.json"] = {"mask_token": "<mask>"}
    Tiny("roberta", "ForSequenceClassification").write(tmp_path, files)
    (tmp_path / "merges.txt").write_text("#version: 0.2\n# #\na b\nĠ ab\n", "utf-8")
    expected = [[0, 6, 8, 4, 9, 11, 2], [0, 4, 2, 2, 5, 2]]
    assert tokens(pyqpipe.load(tmp_path), ["ab aba <mask>##", ("a", "b")]) == expected


@pytest.mark.parametrize("labels", ["13", "02"])
def test_classes_that_are_called_1_to_3(labels, tmp_path):
    model = pyqpipe.load(Tiny("bert", "ForSequenceClassification", "123").write(tmp_path))
    (tmp_path / "stars.csv").write_text("text,label\n" + "".join(f"cat,{label}\n" for label in labels))
    samples = read_samples(tmp_path / "stars.csv", model)
    assert [batch.labels.item() for batch in samples] == [0, 2]
    assert bool(samples.notices) == ("0" not in labels)


def test_a_model_of_entailment_takes_only_pairs(tmp_path):
    model = pyqpipe.load(Tiny("bert", "ForSequenceClassification", ["ENTAILMENT", "NEUTRAL"]).write(tmp_path))
    with pytest.raises(pyqpipe.Error, match="a pair is needed"):
        tokens(model, ["the cat"])


def test_the_rules_travel_and_files_give_pairs_and_named_labels(tmp_path):
    pyqpipe.load(Tiny("bert", "ForSequenceClassification").write(tmp_path / "in")).save(tmp_path / "model.mlir")
    model = pyqpipe.load(tmp_path / "model.mlir")
    assert Carried.of(model.attached).usage.labels == ["no", "yes", "maybe"]
    (tmp_path / "pairs.txt").write_text("the\tcat\n")
    [pair] = read_samples(tmp_path / "pairs.txt", model)
    assert pair.inputs["input_ids"].tolist() == [ids_of("the") + ids_of("cat")[1:]]
    assert pair.inputs["token_type_ids"].tolist() == [[0, 0, 0, 1, 1]]
    (tmp_path / "named.csv").write_text("text,label\nthe,Maybe\ncat,0\n")
    assert [batch.labels.item() for batch in read_samples(tmp_path / "named.csv", model)] == [2, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("the\tcat\r\n\r\n", None),
        ('"the"\t"cat"', None),
        ("An export\n\nPassage;Query\ncat;the", None),
        ("the\tcat\nthe cat\na\tb", "line 2 has 1 text"),
        ("the\tcat\t0.5", "line 1 has 3 text"),
    ],
)
@pytest.mark.parametrize("named", [{"activation_fn": "torch.nn.modules.activation.Sigmoid"}, None])
def test_a_reranker_reads_pairs_or_names_the_line(named, text, message, tmp_path):
    model = pyqpipe.load(Tiny("bert", "ForSequenceClassification", ["a"], sentence_transformers=named).write(tmp_path))
    (file := tmp_path / "pairs.txt").write_bytes(text.encode())
    if message:
        with pytest.raises(pyqpipe.Error, match=message):
            tokens(model, file)
    else:
        assert tokens(model, file) == [ids_of("the") + ids_of("cat")[1:]]


def test_a_classifiers_samples_say_whether_it_takes_pairs(tmp_path):
    model, file = pyqpipe.load(Tiny("bert", "ForSequenceClassification").write(tmp_path)), tmp_path / "texts.txt"
    file.write_text("yes\tcat\nthe\tcat\n")
    assert tokens(model, file) == [ids_of(first) + ids_of("cat")[1:] for first in ("yes", "the")]
    assert read_samples(file, model).prepared.carried.usage.text.pairs
    file.write_text("the\tcat\na\n")
    assert tokens(model, file) == [ids_of("the cat"), ids_of("a")]
    assert not read_samples(file, model).prepared.carried.usage.text.pairs
    file.write_text("the\tyes\ncat\t0\n")  # The labels must not become a part of the texts.
    with pytest.raises(pyqpipe.Error, match="no column `sentence` or `text`"):
        tokens(model, file)


def listed(*kinds):
    return {"modules.json": [{"path": f"{at}" * bool(at), "type": kind} for at, kind in enumerate(kinds)]}


FIRST = "sentence_transformers.models.Transformer"


@pytest.mark.parametrize(
    ("changes", "files", "message"),
    [
        ({"position_embedding_type": "relative_key"}, {}, "position_embedding_type"),
        ({"is_decoder": True}, {}, "is_decoder"),
        ({"auto_map": {"AutoModel": "own.Model"}}, {}, "auto_map"),
        ({"num_hidden_layers": 1}, {}, "does not use, such as encoder.layer.1"),
        ({}, modules(pooling_mode="median"), '1_Pooling/config.json sets pooling_mode to "median"'),
        ({}, modules(pooling_mode_median_tokens=True), "pooling_mode_median_tokens"),
        ({}, modules(include_prompt=False), "include_prompt"),
        ({}, modules("Router"), "models.Router"),
        ({}, modules("Dense"), "no 2_Dense/config.json"),
        ({}, listed(FIRST, "sentence_transformers.sparse_encoder.models.SpladePooling"), "SpladePooling"),
        ({}, listed("custom_st.Transformer"), "custom_st.Transformer"),
        ({}, {"sentence_bert_config.json": {"query_length": 32}}, "query_length"),
        ({}, {"sentence_bert_config.json": {"tokenizer_args": {"do_lower_case": False}}}, "tokenizer_args"),
        ({}, {"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({}, {"config_sentence_transformers.json": {"default_prompt_name": "q"}}, "default_prompt_name"),
        ({}, {"tokenizer_config.json": {"model_max_length": "512"}}, "model_max_length"),
        ({}, {"tokenizer_config.json": {"split_special_tokens": True}}, "split_special_tokens"),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh"}, {}, "Tanh"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(changes, files, message, tmp_path):
    Tiny().write(tmp_path, modules() | files)
    (tmp_path / "config.json").write_text(json.dumps(Tiny().config | changes))
    with pytest.raises(pyqpipe.Error, match=message):
        pyqpipe.load(tmp_path)
