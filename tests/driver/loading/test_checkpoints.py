import json

import numpy as np
import pytest

import pyqpipe
from checkpoints import CONFIGS, config_of, logits_of, random_tensors, write_checkpoint
from pyqpipe.simulation.onnx_runtime import simulate
from qpipe_dialect.context import ir_context

IDS = np.random.default_rng(0).integers(0, 256, 150)


def simulated(model, ids=IDS):
    return simulate(model.program).run({"input_ids": ids[None]})["logits"][0]


@pytest.mark.parametrize(
    ("kind", "dtype", "shards"), list(zip(CONFIGS, ["bfloat16", "float16", "float32"] * 2, [1, 3] * 3, strict=False))
)
def test_each_architecture_gives_the_right_logits(kind, dtype, shards, tmp_path):
    config = config_of(kind)
    tensors = write_checkpoint(tmp_path, config, random_tensors(config, dtype), shards=shards)
    model = pyqpipe.load(tmp_path)
    assert not model.notices
    np.testing.assert_allclose(simulated(model), logits_of(config, tensors, IDS), atol=3e-4)


def test_a_tied_head_is_one_weight_and_the_tokenizer_travels(tmp_path):
    tensors = dict(random_tensors(config := config_of("llama", novelty=1)))
    write_checkpoint(tmp_path, config, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    model = pyqpipe.load(tmp_path, {"input_ids": (1, 8)})
    assert "lm_head.weight" not in model.program.store
    assert "novelty" in model.notices[0]
    pyqpipe.compress(model, "w8").save(tmp_path / "small.mlir")
    small = pyqpipe.load(tmp_path / "small.mlir")
    np.testing.assert_allclose(simulated(small, IDS[:8]), logits_of(config, tensors, IDS[:8]), atol=0.5)
    with ir_context():
        assert json.loads(small.program.attached("language.json"))["stop_tokens"] == [257, 258]


def test_a_name_downloads_only_what_is_read(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, config_of("gpt2"), shards=2)
    asked = []

    def download(repository, revision, allow_patterns):
        asked.append((repository, revision, allow_patterns))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert pyqpipe.load("hf:owner/name-0.5B@v1").signature.outputs[0].shape == (1, "tokens", 261)
    assert {each[:2] for each in asked} == {("owner/name-0.5B", "v1")}
    assert asked[-1][2] == ["config.json", "model-0.safetensors", "model-1.safetensors"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]},
            'model_type to "gemma2".*gpt2, llama, mistral',
        ),
        ({"architectures": ["LlamaForMultipleChoice"]}, "LlamaForMultipleChoice"),
        ({"hidden_act": "xielu"}, 'hidden_act to "xielu"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling.type to "dynamic"'),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "mrope_section": [1]}}, "rope_scaling.mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"num_key_value_heads": 3}, "divide the 4 heads"),
        ({"hidden_size": "48"}, "hidden_size.*positive number"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[80, 48\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"mlp_bias": False}, "does not use, such as model.layers.0.mlp.down_proj.bias"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(changes, message, tmp_path):
    write_checkpoint(tmp_path, config_of("llama") | changes, random_tensors(config_of("llama")))
    with pytest.raises(pyqpipe.Error, match=message):
        pyqpipe.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "config.json is not JSON"),
        ("model-1.safetensors", "version https://git-lfs", "model-1.safetensors is damaged"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "not a file in the model's folder"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "b"}}', "b is missing"),
    ],
)
def test_a_damaged_file_is_named(name, content, message, tmp_path):
    write_checkpoint(tmp_path, config_of("gpt2"), shards=2)
    (tmp_path / name).write_text(content)
    with pytest.raises(pyqpipe.Error, match=message):
        pyqpipe.load(tmp_path)
