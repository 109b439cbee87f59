"""The modules with which sentence-transformers makes one vector of a text's tokens. They become part of the model."""

from collections.abc import Callable, Sequence

import numpy as np
from torch_mlir import ir

from pyqpipe.loading.checkpoints import blocks, files
from pyqpipe.loading.checkpoints.blocks import Layers, node, width_of
from pyqpipe.loading.checkpoints.files import Checkpoint
from pyqpipe.loading.checkpoints.settings import Settings
from qpipe_dialect.errors import Error
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import dtype_of, shape_of

VECTORS = "sentence_embedding"

_FLAGS = {  # in the order in which several are joined
    **{"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens"},
    **{"weightedmean": "weightedmean_tokens", "lasttoken": "lasttoken"},
}
_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": "none",
    **{f"torch.nn.modules.activation.{name}": name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU")},
}


def _total(name: str, x: ir.Value, op_type: str = "ReduceSum") -> ir.Value:
    """Over the tokens."""
    return node(name, op_type, x, np.array([1]), shape=(shape_of(x)[0], width_of(x)), keepdims=0)


def pool(name: str, mode: str, hidden: ir.Value, mask: ir.Value) -> ir.Value:
    """The mask alone says where a text lies, so it may be padded on either side."""

    def column(part: str, x: ir.Value) -> ir.Value:
        return node(f"{name}/{part}", "Unsqueeze", x, np.array([2]), shape=(*shape_of(x), 1))

    hidden = hidden if dtype_of(hidden) == np.float32 else blocks.to_float(f"{name}/hidden", hidden)
    weights = blocks.to_float(f"{name}/mask", mask)
    if mode == "max":
        lowered = node(f"{name}/Add", "Add", hidden, column("hiding", blocks.lowest_where_zero(name, weights)))
        return _total(name, lowered, "ReduceMax")
    if mode in ("cls", "lasttoken", "weightedmean"):
        place = node(f"{name}/CumSum", "CumSum", weights, np.int64(1), reverse=int(mode == "lasttoken"))
        if mode != "weightedmean":
            is_first = node(f"{name}/Equal", "Equal", place, np.float32(1), dtype=np.bool_)
            place = blocks.to_float(f"{name}/first", is_first)
        weights = node(f"{name}/weights", "Mul", weights, place)
    weights = column("Unsqueeze", weights)
    count = node(f"{name}/Max", "Max", _total(f"{name}/count", weights), np.float32(1e-9))
    count = node(f"{name}/Sqrt", "Sqrt", count) if mode == "mean_sqrt_len_tokens" else count
    return node(name, "Div", _total(f"{name}/sum", node(f"{name}/Mul", "Mul", hidden, weights)), count)


def _pooling(name: str, settings: Settings, hidden: ir.Value, mask: ir.Value) -> ir.Value:
    settings.only(word_embedding_dimension=width_of(hidden), embedding_dimension=width_of(hidden), include_prompt=True)
    flagged = [mode for mode, flag in _FLAGS.items() if settings.flag(f"pooling_mode_{flag}")]
    named = settings.get("pooling_mode") or flagged or "mean"
    modes = named if isinstance(named, list) else [named]
    if not all(isinstance(mode, str) and mode in _FLAGS for mode in modes):
        raise settings.refusal("pooling_mode", f"It knows {', '.join(_FLAGS)}.")
    if len(modes) == 1:
        return pool(name, modes[0], hidden, mask)
    parts = [pool(f"{name}.{at}", mode, hidden, mask) for at, mode in enumerate(modes)]
    return node(name, "Concat", *parts, shape=(shape_of(hidden)[0], len(parts) * width_of(hidden)), axis=1)


def _dense(name: str, settings: Settings, layers: Layers, x: ir.Value) -> ir.Value:
    settings.only(in_features=width_of(x), use_residual=False)
    product = layers.dense(f"{name}.linear", x, settings.count("out_features"), settings.flag("bias", True))
    kind = _ACTIVATIONS[settings.choice("activation_function", _ACTIVATIONS, "torch.nn.modules.activation.Tanh")]
    return product if kind == "none" else blocks.activate(f"{name}.activation_function", product, kind)


def _layer_norm(name: str, settings: Settings, layers: Layers, x: ir.Value) -> ir.Value:
    settings.only(dimension=width_of(x))
    return layers.layer_norm(f"{name}.norm", x, 1e-5)


def _normalize(name: str, settings: Settings, layers: Layers, x: ir.Value) -> ir.Value:
    square = node(f"{name}/square", "Mul", x, x)
    total = node(f"{name}/sum", "ReduceSum", square, np.array([1]), shape=(shape_of(x)[0], 1))
    return node(name, "Div", x, node(f"{name}/Max", "Max", node(f"{name}/Sqrt", "Sqrt", total), np.float32(1e-12)))


def _dropout(name: str, settings: Settings, layers: Layers, x: ir.Value) -> ir.Value:
    settings.get("dropout")
    return x


_AFTER_POOLING: dict[str, Callable[[str, Settings, Layers, ir.Value], ir.Value]] = {
    "Dense": _dense,
    "Dropout": _dropout,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
}


def list_modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The kind and the folder of each module after the transformer."""
    listed = files.read_json(checkpoint.folder / files.MODULES, list)
    found = []
    for at, module in enumerate(listed):
        kind, folder = (str(module.get(key)) if isinstance(module, dict) else "" for key in ("type", "path"))
        known = ["Transformer"] if at == 0 else ["Pooling"] if at == 1 else list(_AFTER_POOLING)
        if not kind.startswith("sentence_transformers.") or kind.rpartition(".")[2] not in known:
            raise Error(
                f"{files.MODULES} has the module {kind[:80]!r} in place {at}, which pyqpipe cannot honour. "
                f"There it knows sentence-transformers' {', '.join(known)}."
            )
        if not (files.is_plain_name(folder) if at else folder in ("", ".")):
            raise Error(f"{files.MODULES} keeps its {kind} in {folder!r}. Save it again with sentence-transformers.")
        found.append((kind.rpartition(".")[2], folder))
    return found[1:]


def add_modules(
    checkpoint: Checkpoint, modules: Sequence[tuple[str, str]], store: WeightStore, hidden: ir.Value, mask: ir.Value
) -> ir.Value:
    checkpoint.fetch([f"{folder}/{name}" for _, folder in modules for name in (files.CONFIG, files.WEIGHTS)])
    x = hidden
    for kind, folder in modules:
        settings = checkpoint.settings(f"{folder}/{files.CONFIG}", needed=kind not in ("Normalize", "Dropout"))
        settings.only(module_input_name=VECTORS, module_output_name=VECTORS)
        if kind == "Pooling":
            x = _pooling(folder, settings, hidden, mask)
        else:
            tensors = checkpoint.tensors([f"{folder}/{files.WEIGHTS}"] * (kind in ("Dense", "LayerNorm")))
            x = _AFTER_POOLING[kind](folder, settings, layers := Layers(tensors, store), x)
            layers.check_all_read()
        settings.refuse_unread()
    return x


def truncate(x: ir.Value, width: int) -> ir.Value:
    """As in sentence-transformers, the shorter vector is not normalized again."""
    ends = (np.array([number]) for number in (0, width, 1))
    return x if width >= width_of(x) else node("truncate_dim", "Slice", x, *ends, shape=(shape_of(x)[0], width))
