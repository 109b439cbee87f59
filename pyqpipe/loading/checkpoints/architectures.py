"""Each architecture, as a function from token ids to logits. Defaults are those of transformers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from pyqpipe.loading.checkpoints import blocks
from pyqpipe.loading.checkpoints.blocks import ACTIVATIONS, Layers
from pyqpipe.loading.checkpoints.rope import read_rope
from pyqpipe.loading.checkpoints.settings import Settings

_FULL, _SLIDING = "full_attention", "sliding_attention"


def _decoder(
    config: Settings,
    layers: Layers,
    ids: ir.Value,
    longest: int,
    *,
    windows: Callable[[int], int] = lambda _: 0,
    biased: Sequence[str] = (),
    features: int | None = None,
    head_norms: bool = False,
) -> ir.Value:
    """Llama and its kin. `windows` gives that of a layer, or 0."""
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    key_heads, features = (
        config.count("num_key_value_heads", heads),
        config.count("head_dim", features or width // heads),
    )
    if heads % key_heads:
        raise config.refusal("num_key_value_heads", f"It must divide the {heads} heads.")
    if features % 2:
        raise config.refusal("head_dim", "Rotary positions need an even number of features in a head.")
    inner, vocabulary = config.count("intermediate_size"), config.count("vocab_size")
    epsilon, activation = config.number("rms_norm_eps", 1e-6), config.choice("hidden_act", ACTIVATIONS, "silu")

    def linear(block: str, name: str, x: ir.Value, outputs: int) -> ir.Value:
        return layers.linear(f"{block}.{name}_proj", x, outputs, name in biased)

    x = layers.embed("model.embed_tokens", ids, vocabulary, width)
    turns = blocks.rotation(blocks.positions(ids), *read_rope(config, features, longest))
    for number in range(config.count("num_hidden_layers")):
        layer = f"model.layers.{number}"
        block, normal = f"{layer}.self_attn", layers.rms_norm(f"{layer}.input_layernorm", x, epsilon)
        sizes = {"q": heads, "k": key_heads, "v": key_heads}
        inputs = {name: linear(block, name, normal, count * features) for name, count in sizes.items()}
        for name in "qk" if head_norms else ():
            inputs[name] = layers.head_norm(f"{block}.{name}_norm", inputs[name], features, epsilon)
        mixed = blocks.attention(block, [*inputs.values()], heads, features**-0.5, turns, windows(number))
        x = blocks.add(x, linear(block, "o", mixed, width))

        block, normal = f"{layer}.mlp", layers.rms_norm(f"{layer}.post_attention_layernorm", x, epsilon)
        gate = blocks.activate(f"{block}.act_fn", linear(block, "gate", normal, inner), activation)
        gated = blocks.node(f"{block}/Mul", "Mul", gate, linear(block, "up", normal, inner))
        x = blocks.add(x, linear(block, "down", gated, width))
    normal = layers.rms_norm("model.norm", x, epsilon)
    return layers.head(normal, vocabulary, "model.embed_tokens", config.flag("tie_word_embeddings"))


def _window(config: Settings) -> int:
    return 0 if config.get("sliding_window", 4096) is None else config.count("sliding_window", 4096)


def _qwen_windows(config: Settings) -> Callable[[int], int]:
    window, count = _window(config) * config.flag("use_sliding_window"), config.count("num_hidden_layers")
    if not isinstance(first := config.get("max_window_layers", 28), int):
        raise config.refusal("max_window_layers", "It must be a whole number.")
    if (kinds := config.get("layer_types")) is None:
        return lambda number: window * (number >= first)
    known = [_FULL, _SLIDING] if window else [_FULL]
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in known for kind in kinds):
        raise config.refusal("layer_types", f"Each of the {count} layers must have {' or '.join(known)}.")
    return lambda number: window * (kinds[number] == _SLIDING)


def _llama(config: Settings, layers: Layers, ids: ir.Value, longest: int) -> ir.Value:
    config.only(sliding_window=None, layer_types=None)
    biased = [*"qkvo" * config.flag("attention_bias"), *("gate", "up", "down") * config.flag("mlp_bias")]
    return _decoder(config, layers, ids, longest, biased=biased)


def _mistral(config: Settings, layers: Layers, ids: ir.Value, longest: int) -> ir.Value:
    config.only(layer_types=None, attention_bias=False, mlp_bias=False)
    return _decoder(config, layers, ids, longest, windows=lambda _: _window(config))


def _qwen2(config: Settings, layers: Layers, ids: ir.Value, longest: int) -> ir.Value:
    config.only(use_mrope=False)
    return _decoder(config, layers, ids, longest, windows=_qwen_windows(config), biased=[*"qkv"])


def _qwen3(config: Settings, layers: Layers, ids: ir.Value, longest: int) -> ir.Value:
    windows, biased = _qwen_windows(config), [*"qkvo" * config.flag("attention_bias")]
    return _decoder(config, layers, ids, longest, windows=windows, biased=biased, features=128, head_norms=True)


def _gpt2(config: Settings, layers: Layers, ids: ir.Value, longest: int) -> ir.Value:
    width, heads, vocabulary = (
        config.count("n_embd", 768),
        config.count("n_head", 12),
        config.count("vocab_size", 50257),
    )
    if width % heads:
        raise config.refusal("n_head", f"It must divide the width of {width}.")
    epsilon, inner = config.number("layer_norm_epsilon", 1e-5), config.count("n_inner", 4 * width)
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0

    places = layers.embed("transformer.wpe", blocks.positions(ids), longest, width)
    x = blocks.add(layers.embed("transformer.wte", ids, vocabulary, width), places)
    for number in range(config.count("n_layer", 12)):
        layer = f"transformer.h.{number}"
        normal = layers.layer_norm(f"{layer}.ln_1", x, epsilon)
        inputs = layers.conv1d(f"{layer}.attn.c_attn", normal, width, (".query", ".key", ".value"))
        divisor = number + 1 if config.flag("scale_attn_by_inverse_layer_idx") else 1
        mixed = blocks.attention(f"{layer}.attn", inputs, heads, scale / divisor)
        x = blocks.add(x, *layers.conv1d(f"{layer}.attn.c_proj", mixed, width))

        [wide] = layers.conv1d(f"{layer}.mlp.c_fc", layers.layer_norm(f"{layer}.ln_2", x, epsilon), inner)
        active = blocks.activate(f"{layer}.mlp.act", wide, activation)
        x = blocks.add(x, *layers.conv1d(f"{layer}.mlp.c_proj", active, width))
    normal = layers.layer_norm("transformer.ln_f", x, epsilon)
    return layers.head(normal, vocabulary, "transformer.wte", config.flag("tie_word_embeddings", True))


@dataclass(frozen=True)
class Architecture:
    build: Callable[[Settings, Layers, ir.Value, int], ir.Value]
    longest: int  # the most tokens that it takes, unless the next setting gives them
    longest_name: str = "max_position_embeddings"


ARCHITECTURES = {  # by model_type
    "gpt2": Architecture(_gpt2, 1024, "n_positions"),
    "llama": Architecture(_llama, 2048),
    "mistral": Architecture(_mistral, 131072),
    "qwen2": Architecture(_qwen2, 32768),
    "qwen3": Architecture(_qwen3, 32768),
}
