"""Tiny random checkpoints of the BERT family, and their outputs by NumPy."""

import json
import math
import string

import numpy as np
from safetensors.numpy import save_file

WIDTH, HEADS, INNER, DEPTH, POSITIONS = 48, 3, 80, 2, 160
WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", ".", ":", *string.ascii_lowercase, "A", "the", "cat", "query"]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
KINDS = ("bert", "distilbert", "electra", "mpnet", "roberta")
_BERT = "attention.self.query attention.self.key attention.self.value attention.output.dense attention.output.LayerNorm"
_REST = " intermediate.dense output.dense output.LayerNorm"
_LAYER = {
    "mpnet": "attention.attn.q attention.attn.k attention.attn.v attention.attn.o attention.LayerNorm" + _REST,
    "distilbert": "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm ffn.lin1 ffn.lin2 "
    "output_layer_norm",
}
_POOLERS = {"bert": ("bert.pooler.dense", "classifier"), "distilbert": ("pre_classifier", "classifier")}
_erf = np.vectorize(math.erf)


def _gelu(x):
    return x * (1 + _erf(x / 2**0.5)) / 2


class Tiny:
    """Running it makes up each tensor that it has not met, so the tensors are just those that the model reads."""

    def __init__(self, kind="bert", head="Model", labels=("no", "yes", "maybe"), **changes):
        self.kind, self.head, self.labels, self.tensors = kind, head, labels, {}
        self._rng, self._base = np.random.default_rng(0), "" if head == "Model" else f"{kind}."
        sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": INNER}
        sizes |= {"num_hidden_layers": DEPTH, "layer_norm_eps": 1e-3}
        if kind == "distilbert":
            sizes = {"dim": WIDTH, "n_heads": HEADS, "hidden_dim": INNER, "n_layers": DEPTH}
        name = {"distilbert": "DistilBert", "mpnet": "MPNet"}.get(kind, kind.title())
        self.config = {"model_type": kind, "architectures": [name + head], "vocab_size": len(WORDS), "pad_token_id": 1}
        self.config |= sizes | {"max_position_embeddings": POSITIONS, "id2label": dict(enumerate(labels))}
        self.config |= ({"embedding_size": 32} if kind == "electra" else {}) | changes
        self([0, 2])

    def tensor(self, name, *shape, mean=0.0):
        if name not in self.tensors:
            spread = 1.5 / shape[-1] ** 0.5 if shape[1:] else 0.25
            self.tensors[name] = (mean + spread * self._rng.standard_normal(shape)).astype(np.float32)
        return self.tensors[name].astype(np.float64)

    def linear(self, name, x, width):
        return x @ self.tensor(f"{name}.weight", width, x.shape[-1]).T + self.tensor(f"{name}.bias", width)

    def _norm(self, name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(
            x.var(-1, keepdims=True) + self.config.get("layer_norm_eps", 1e-12)
        )
        return x * self.tensor(f"{name}.weight", x.shape[-1], mean=1) + self.tensor(f"{name}.bias", x.shape[-1])

    def _bias(self, count):
        def bucket(offset):
            passed = sum(abs(offset) >= least for least in (12, 16, 23, 32, 46, 64, 91))
            return min(abs(offset), 8) + passed + 16 * (offset > 0)

        table = self.tensor(f"{self._base}encoder.relative_attention_bias.weight", 32, HEADS)
        return table[[[bucket(key - query) for key in range(count)] for query in range(count)]].transpose(2, 0, 1)

    def hidden(self, ids, types=None):
        kind, name, width = self.kind, f"{self._base}embeddings", self.config.get("embedding_size", WIDTH)
        places = np.arange(len(ids)) + 2 * (kind in ("mpnet", "roberta"))
        x = self.tensor(f"{name}.word_embeddings.weight", len(WORDS), width)[ids]
        x = x + self.tensor(f"{name}.position_embeddings.weight", POSITIONS, width)[places]
        if kind not in ("distilbert", "mpnet"):
            x = x + self.tensor(f"{name}.token_type_embeddings.weight", 2, width)[0 if types is None else types]
        x = self._norm(f"{name}.LayerNorm", x)
        x = x if width == WIDTH else self.linear(f"{name}_project", x, WIDTH)
        bias = self._bias(len(ids)) if kind == "mpnet" else 0
        for number in range(DEPTH):
            layer = f"{self._base}{'transformer' if kind == 'distilbert' else 'encoder'}.layer.{number}"
            *inputs, mixed, first, wide, narrow, last = (
                f"{layer}.{n}" for n in _LAYER.get(kind, _BERT + _REST).split()
            )
            query, key, value = (self.linear(each, x, WIDTH).reshape(len(ids), HEADS, -1) for each in inputs)
            weights = np.exp(np.einsum("qhf,khf->hqk", query, key) / (WIDTH / HEADS) ** 0.5 + bias)
            context = np.einsum("hqk,khf->qhf", weights / weights.sum(-1, keepdims=True), value).reshape(x.shape)
            x = self._norm(first, x + self.linear(mixed, context, WIDTH))
            x = self._norm(last, x + self.linear(narrow, _gelu(self.linear(wide, x, INNER)), WIDTH))
        return x

    def __call__(self, ids, types=None):
        """Of one text, with no padding."""
        x = self.hidden(ids, types)
        if self.head == "ForSequenceClassification":
            inner, last = _POOLERS.get(self.kind, ("classifier.dense", "classifier.out_proj"))
            activation = {"distilbert": lambda y: np.maximum(y, 0), "electra": _gelu}.get(self.kind, np.tanh)
            return self.linear(last, activation(self.linear(inner, x[0], WIDTH)), len(self.labels))
        if self.head == "ForTokenClassification":
            return self.linear("classifier", x, len(self.labels))
        return self.linear("qa_outputs", x, 2) if self.head == "ForQuestionAnswering" else x

    def write(self, folder, files=None):
        """`files` holds more JSON files, by their paths."""
        settings = {"tokenizer_class": "BertTokenizer", "model_max_length": 150}
        for name, content in ({"config.json": self.config, "tokenizer_config.json": settings} | (files or {})).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content))
        (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")
        save_file(self.tensors, folder / "model.safetensors", {"format": "pt"})
        return folder


def modules(*kinds, **pooling):
    """The files of sentence-transformers, with these modules after the pooling."""
    listed = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(("Transformer", "Pooling", *kinds))
    ]
    return {"modules.json": listed, "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, **pooling}}


def ids_of(text, most=150):
    """Of lower-case words. One that is not in the vocabulary is spelt."""
    pieces = []
    for word in text.lower().replace(":", " :").split():
        known = max((each for each in WORDS if word.startswith(each)), key=len)
        pieces += [known, *(f"##{letter}" for letter in word[len(known) :])]
    return [0, *map(WORDS.index, pieces[: most - 2]), 2]


def random_texts(count, most_words=12):
    rng, words = np.random.default_rng(0), ["the", "cat", "sat", "on", "a", "mat", "Dog", "query", "x", "zebra"]
    return [" ".join(rng.choice(words, rng.integers(1, most_words))) for _ in range(count)]
