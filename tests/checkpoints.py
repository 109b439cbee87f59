"""Tiny random checkpoints, and their logits by NumPy."""

import json
import math

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

VOCABULARY = 261  # the bytes, three special tokens, and two rows that no token has
_DECODER = {
    **{"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": VOCABULARY},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "rms_norm_eps": 1e-3},
}
_LLAMA3 = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
CONFIGS = {
    "llama": _DECODER
    | {"rope_scaling": {"rope_type": "llama3", **_LLAMA3}, "tie_word_embeddings": True, "mlp_bias": True},
    "mistral": _DECODER | {"sliding_window": 9, "head_dim": 20, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "qwen2": _DECODER
    | {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 56, "rope_theta": 1e6}
    | {"use_sliding_window": True, "sliding_window": 140, "max_window_layers": 1},
    "qwen3": _DECODER | {"head_dim": 80, "rope_parameters": _YARN, "attention_bias": True},
    "gpt2": {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": 512, "vocab_size": VOCABULARY}
    | {"scale_attn_by_inverse_layer_idx": True},
}
TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'robot' %}{{ raise_exception('No robots') }}{% endif %}"
    "{{ bos_token + message.role + ':' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)


def config_of(kind, **changes):
    return {"model_type": kind, "eos_token_id": 257, **CONFIGS[kind], **changes}


def shapes_of(config):
    """The name of each layer, the shape of its weight, and the length of any bias."""
    kind, rows = config["model_type"], config["vocab_size"]
    if kind == "gpt2":
        width = config["n_embd"]
        block = {"ln_1": (width,), "ln_2": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
        block |= {"mlp.c_fc": (width, 4 * width), "mlp.c_proj": (4 * width, width)}
        yield from (
            (f"h.{n}.{name}", shape, shape[-1]) for n in range(config["n_layer"]) for name, shape in block.items()
        )
        yield from (("wte", (rows, width), 0), ("wpe", (config["n_positions"], width), 0), ("ln_f", (width,), width))
        return
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    size = config.get("head_dim", width // heads)
    queries, keys = heads * size, config["num_key_value_heads"] * size
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        for name, shape in attention.items():
            biased = config.get("attention_bias") or (kind == "qwen2" and name != "o")
            yield f"{layer}.self_attn.{name}_proj", shape, biased and shape[0]
        for name, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
            yield f"{layer}.mlp.{name}_proj", shape, config.get("mlp_bias") and shape[0]
        yield from ((f"{layer}.{name}_layernorm", (width,), 0) for name in ("input", "post_attention"))
        yield from ((f"{layer}.self_attn.{name}_norm", (size,), 0) for name in "qk" * (kind == "qwen3"))
    yield from (("model.embed_tokens", (rows, width), 0), ("model.norm", (width,), 0))
    if not config.get("tie_word_embeddings"):
        yield "lm_head", (rows, width), 0


def random_tensors(config, dtype=ml_dtypes.bfloat16):
    """Pairs of a name and an array."""
    rng = np.random.default_rng(0)
    for name, shape, bias in shapes_of(config):
        noise = rng.standard_normal(shape, np.float32)
        yield f"{name}.weight", (noise * (1.5 / min(shape) ** 0.5) if shape[1:] else 1 + noise / 4).astype(dtype)
        if bias:
            yield f"{name}.bias", (rng.standard_normal(bias, np.float32) / 4).astype(dtype)


def _tokenizer():
    """A token for each byte, so that most characters take several."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    vocabulary = {chr(byte if byte in plain else next(others)): byte for byte in range(256)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256 + n, "content": text, **flags} for n, text in enumerate(("<s>", "</s>", "<end>"))],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def write_checkpoint(folder, config, tensors=None, *, shards=1):
    """Returns the tensors."""
    tensors = dict(tensors or random_tensors(config))
    settings = {
        "bos_token": "<s>",
        "eos_token": {"content": "<end>", "__type": "AddedToken"},
        "chat_template": TEMPLATE,
    }
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    files = {"config.json": config, "tokenizer.json": _tokenizer(), "tokenizer_config.json": settings}
    places = {key: f"model{f'-{n % shards}' * (shards > 1)}.safetensors" for n, key in enumerate(tensors)}
    if shards > 1:
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    for name in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name, {"format": "pt"})
    return tensors


def _rope(config, size):
    """The frequencies and the factor on the waves, one pair at a time."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind, base = rope.get("rope_type", rope.get("type")), rope.get("rope_theta", config.get("rope_theta", 1e4))
    trained, factor, frequencies = rope.get("original_max_position_embeddings"), rope.get("factor", 1), []
    for pair in range(size // 2):
        frequency, slowed = base ** (-2 * pair / size), 1
        if kind == "llama3":
            ends = rope["low_freq_factor"], rope["high_freq_factor"]
            slowed = np.interp(trained * frequency / math.tau, ends, (1, 0))
        elif kind == "yarn":
            low, high = (size / 2 * math.log(trained / (math.tau * turns)) / math.log(base) for turns in (32, 1))
            slowed = np.interp(pair, (max(math.floor(low), 0), math.ceil(high)), (0, 1))
        frequencies.append(frequency * (1 - slowed) + frequency / factor * slowed)
    return np.array(frequencies), 0.1 * math.log(factor) + 1 if kind == "yarn" else 1


def _cached(x, dtype):
    if dtype != "int8":
        return x.astype(dtype).astype(x.dtype)
    scale = abs(x).max(-1, keepdims=True) / 127
    return np.rint(x / scale) * scale


def _attend(query, key, value, scale, cache, window=None):
    """Of [token, head, feature], one query at a time."""
    result, key, value = np.zeros(query.shape), _cached(key, cache), _cached(value, cache)
    for token, head in np.ndindex(query.shape[:2]):
        seen = slice(max(0, token + 1 - (window or 10**9)), token + 1), head * key.shape[1] // query.shape[1]
        weights = np.exp(key[seen] @ query[token, head] * scale)
        result[token, head] = weights @ value[seen] / weights.sum()
    return result.reshape(len(query), -1)


def _gpt2(config, w, ids, cache):
    def norm(name, x):
        x = x - x.mean(-1, keepdims=True)
        return x / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)]
    for n in range(config["n_layer"]):
        parts = linear(f"h.{n}.attn.c_attn", norm(f"h.{n}.ln_1", x)).reshape(len(ids), 3, config["n_head"], -1)
        x = x + linear(f"h.{n}.attn.c_proj", _attend(*parts.swapaxes(0, 1), parts.shape[3] ** -0.5 / (n + 1), cache))
        y = linear(f"h.{n}.mlp.c_fc", norm(f"h.{n}.ln_2", x))
        x = x + linear(f"h.{n}.mlp.c_proj", y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))))
    return norm("ln_f", x) @ w["wte.weight"].T


def logits_of(config, tensors, ids, cache="float64"):
    """A row for each token, in float64."""
    w, ids = {key: array.astype(np.float64) for key, array in tensors.items()}, np.asarray(ids)
    if config["model_type"] == "gpt2":
        return _gpt2(config, w, ids, cache)

    def norm(name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[f"{name}.weight"]

    def linear(name, x):
        return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

    size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    frequencies, factor = _rope(config, size)
    turns, x = (
        factor * np.exp(1j * np.arange(len(ids))[:, None, None] * frequencies),
        w["model.embed_tokens.weight"][ids],
    )
    for n in range(config["num_hidden_layers"]):
        layer, parts = f"model.layers.{n}", []
        for name in "qkv":
            y = linear(f"{layer}.self_attn.{name}", norm(f"{layer}.input_layernorm", x)).reshape(len(ids), -1, size)
            if name != "v":
                y = norm(f"{layer}.self_attn.{name}_norm", y) if config["model_type"] == "qwen3" else y
                y = (y[..., : size // 2] + 1j * y[..., size // 2 :]) * turns
                y = np.concatenate([y.real, y.imag], -1)
            parts.append(y)
        window = config.get("sliding_window") if n >= config.get("max_window_layers", 0) else None
        x = x + linear(f"{layer}.self_attn.o", _attend(*parts, size**-0.5, cache, window))
        gate, up = (
            linear(f"{layer}.mlp.{name}", norm(f"{layer}.post_attention_layernorm", x)) for name in ("gate", "up")
        )
        x = x + linear(f"{layer}.mlp.down", gate / (1 + np.exp(-gate)) * up)
    return norm("model.norm", x) @ w.get("lm_head.weight", w["model.embed_tokens.weight"]).T
