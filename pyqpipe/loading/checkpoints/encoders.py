"""Encoders of the BERT family, and their heads. Defaults are those of transformers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from pyqpipe.loading.checkpoints import blocks
from pyqpipe.loading.checkpoints.blocks import ACTIVATIONS, Layers, node, width_of
from pyqpipe.loading.checkpoints.settings import Settings
from qpipe_dialect.tensors import shape_of

IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
HIDDEN, LOGITS = "last_hidden_state", "logits"

_BUCKETS, _FARTHEST = 32, 128  # MPNet's relative positions


@dataclass(frozen=True)
class Modules:
    """The names in a layer."""

    layer: str = "encoder.layer"
    attention: str = "attention.self"
    inputs: tuple[str, ...] = ("query", "key", "value")
    mixed: str = "attention.output.dense"
    first_norm: str = "attention.output.LayerNorm"
    wide: str = "intermediate.dense"
    narrow: str = "output.dense"
    last_norm: str = "output.LayerNorm"


@dataclass(frozen=True)
class Sizes:
    width: int
    inner: int
    heads: int
    depth: int
    epsilon: float
    activation: str


def _bert_sizes(config: Settings) -> Sizes:
    counts = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
    width, inner, heads, depth = (config.count(name, default) for name, default in counts.items())
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
    return Sizes(width, inner, heads, depth, config.number("layer_norm_eps", 1e-12), activation)


def _distilbert_sizes(config: Settings) -> Sizes:
    counts = {"dim": 768, "hidden_dim": 3072, "n_heads": 12, "n_layers": 6}
    width, inner, heads, depth = (config.count(name, default) for name, default in counts.items())
    return Sizes(width, inner, heads, depth, 1e-12, config.choice("activation", ACTIVATIONS, "gelu"))


@dataclass(frozen=True)
class Encoder:
    base: str  # what its modules' names start with, in a model that has a head
    pooler: tuple[str, str, str]  # for a class of the whole text: a layer, its activation, and the last layer
    modules: Modules = Modules()
    sizes: Callable[[Settings], Sizes] = _bert_sizes
    types: str = "input"  # "first" if all tokens have type 0, or "none" if there is no such table
    counts_from_pad: bool = False  # positions start after the number of the padding token
    relative_positions: bool = False
    narrow_embeddings: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        return (IDS, MASK, TYPES) if self.types == "input" else (IDS, MASK)

    def pad(self, config: Settings) -> int:
        if not isinstance(pad := 1 if self.relative_positions else config.get("pad_token_id", 1), int):
            raise config.refusal("pad_token_id", "It must be a token's number.")
        return pad

    def longest(self, config: Settings) -> int:
        return config.count("max_position_embeddings", 512) - (self.pad(config) + 1 if self.counts_from_pad else 0)


_ROBERTA_HEAD = "classifier.dense", "tanh", "classifier.out_proj"
_ROBERTA = Encoder("roberta", _ROBERTA_HEAD, types="first", counts_from_pad=True)
_MPNET = Modules(
    attention="attention.attn", inputs=("q", "k", "v"), mixed="attention.attn.o", first_norm="attention.LayerNorm"
)
_DISTILBERT = Modules(
    *("transformer.layer", "attention", ("q_lin", "k_lin", "v_lin"), "attention.out_lin"),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
ENCODERS = {  # by model_type
    "bert": Encoder("bert", ("bert.pooler.dense", "tanh", "classifier")),
    "camembert": _ROBERTA,
    "distilbert": Encoder(
        "distilbert", ("pre_classifier", "relu", "classifier"), _DISTILBERT, _distilbert_sizes, types="none"
    ),
    "electra": Encoder("electra", ("classifier.dense", "gelu", "classifier.out_proj"), narrow_embeddings=True),
    "mpnet": Encoder("mpnet", _ROBERTA_HEAD, _MPNET, types="none", counts_from_pad=True, relative_positions=True),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


def _positions_after(pad: int, ids: ir.Value) -> ir.Value:
    """The padding token stays at its own number."""
    is_pad = node("positions/Equal", "Equal", ids, np.int64(pad), dtype=np.bool_)
    real = node("positions/real", "Where", is_pad, np.int64(0), np.int64(1), dtype=np.int64)
    count = node("positions/CumSum", "CumSum", real, np.int64(1), dtype=np.int64)
    kept = node("positions/Mul", "Mul", count, real, dtype=np.int64)
    return node("positions", "Add", kept, np.int64(pad), dtype=np.int64)


def _relative_bias(layers: Layers, name: str, ids: ir.Value, heads: int) -> ir.Value:
    """[head, query, key]. Half of the buckets are for each direction, and half of those grow with the distance."""
    offsets, exact = np.arange(1 - _FARTHEST, _FARTHEST), _BUCKETS // 4
    far = exact + (exact * np.log2(np.maximum(abs(offsets), exact) / exact) / math.log2(_FARTHEST / exact)).astype(int)
    buckets = np.minimum(abs(offsets), far) + (offsets > 0) * (_BUCKETS // 2)
    keys, tokens = blocks.positions(ids), shape_of(ids)[1]
    queries = node(f"{name}/queries", "Transpose", keys, shape=(tokens, 1), dtype=np.int64, perm=[1, 0])
    apart = node(f"{name}/Sub", "Sub", keys, queries, shape=(tokens, tokens), dtype=np.int64)
    near = node(f"{name}/Clip", "Clip", apart, offsets[0], offsets[-1], dtype=np.int64)
    places = node(f"{name}/places", "Sub", near, offsets[0], dtype=np.int64)
    chosen = node(f"{name}/buckets", "Gather", buckets, places, shape=(tokens, tokens), dtype=np.int64)
    return blocks.turned(f"{name}/Transpose", layers.embed(name, chosen, _BUCKETS, heads), (2, 0, 1))


def _embeddings(
    kind: Encoder, config: Settings, layers: Layers, base: str, inputs: Mapping[str, ir.Value], sizes: Sizes
) -> ir.Value:
    name, ids = f"{base}embeddings", inputs[IDS]
    width = config.count("embedding_size", 128) if kind.narrow_embeddings else sizes.width
    x = layers.embed(f"{name}.word_embeddings", ids, config.count("vocab_size", 30522), width)
    if kind.types != "none":
        table, rows = f"{name}.token_type_embeddings", config.count("type_vocab_size", 2)
        is_given = kind.types == "input"
        x = blocks.add(
            x, layers.embed(table, inputs[TYPES], rows, width) if is_given else layers.row(table, rows, width)
        )
    places = _positions_after(kind.pad(config), ids) if kind.counts_from_pad else blocks.positions(ids)
    rows = config.count("max_position_embeddings", 512)
    x = blocks.add(x, layers.embed(f"{name}.position_embeddings", places, rows, width))
    x = layers.layer_norm(f"{name}.LayerNorm", x, sizes.epsilon)
    return x if width == sizes.width else layers.dense(f"{base}embeddings_project", x, sizes.width)


def encode(kind: Encoder, config: Settings, layers: Layers, inputs: Mapping[str, ir.Value]) -> ir.Value:
    """The last hidden state."""
    config.only(position_embedding_type="absolute", is_decoder=False)
    sizes, names = kind.sizes(config), kind.modules
    if sizes.width % sizes.heads:
        raise config.refusal("n_heads" if "n_heads" in config else "num_attention_heads", "It must divide the width.")
    base = f"{kind.base}." if any(key.startswith(f"{kind.base}.") for key in layers.tensors) else ""
    x, mask = _embeddings(kind, config, layers, base, inputs, sizes), blocks.hiding(inputs[MASK])
    if kind.relative_positions:
        config.only(relative_attention_num_buckets=_BUCKETS)
        bias = _relative_bias(layers, f"{base}encoder.relative_attention_bias", inputs[IDS], sizes.heads)
        mask = node("mask/relative", "Add", mask, bias, shape=(shape_of(mask)[0], *shape_of(bias)))
    for number in range(sizes.depth):
        layer = f"{base}{names.layer}.{number}"
        parts = [layers.dense(f"{layer}.{names.attention}.{name}", x, sizes.width) for name in names.inputs]
        mixed = blocks.full_attention(f"{layer}.{names.attention}", parts, sizes.heads, mask)
        update = layers.dense(f"{layer}.{names.mixed}", mixed, sizes.width)
        x = layers.layer_norm(f"{layer}.{names.first_norm}", blocks.add(x, update), sizes.epsilon)

        wide = layers.dense(f"{layer}.{names.wide}", x, sizes.inner)
        active = blocks.activate(f"{layer}.{names.wide}/activation", wide, sizes.activation)
        update = layers.dense(f"{layer}.{names.narrow}", active, sizes.width)
        x = layers.layer_norm(f"{layer}.{names.last_norm}", blocks.add(x, update), sizes.epsilon)
    return x


def _classes(kind: Encoder, layers: Layers, x: ir.Value, count: int) -> dict[str, ir.Value]:
    inner, activation, last = kind.pooler
    first = node(f"{inner}/first", "Gather", x, np.int64(0), shape=(shape_of(x)[0], width_of(x)), axis=1)
    pooled = blocks.activate(f"{inner}/activation", layers.dense(inner, first, width_of(x)), activation)
    return {LOGITS: layers.dense(last, pooled, count)}


def _span(kind: Encoder, layers: Layers, x: ir.Value, count: int) -> dict[str, ir.Value]:
    both = layers.dense("qa_outputs", x, 2)
    return {
        name: node(name, "Gather", both, np.int64(at), shape=shape_of(x)[:2], axis=2)
        for at, name in enumerate(("start_logits", "end_logits"))
    }


Head = Callable[[Encoder, Layers, ir.Value, int], dict[str, ir.Value]]  # it gets the number of labels last

HEADS: dict[str, Head] = {  # by the end of the model's class
    "Model": lambda kind, layers, x, count: {HIDDEN: x},
    "ForSequenceClassification": _classes,
    "ForTokenClassification": lambda kind, layers, x, count: {LOGITS: layers.dense("classifier", x, count)},
    "ForQuestionAnswering": _span,
}
