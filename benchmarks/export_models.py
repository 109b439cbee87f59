"""Downloads the benchmark's models and saves them as float32 ONNX, for one image or one row of 128 tokens.

    python benchmarks/export_models.py --out DIR [MODEL ...]

`bert-long` takes 512 tokens.
`distilgpt2-past` is for generation: it takes any number of new tokens, and the keys and values of those before.
It needs torch, transformers, onnx and onnxscript, but not pyqpipe.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download

TOKENS, LONG = 128, 512

# Eager attention exports as plain MatMuls and a Softmax.
_EAGER = {"attn_implementation": "eager"}

# The repository, the task and the settings of each model that is exported from PyTorch.
FROM_TORCH: dict[str, tuple[str, str, dict[str, Any]]] = {
    "resnet18": ("microsoft/resnet-18", "ImageClassification", {}),
    "resnet50": ("microsoft/resnet-50", "ImageClassification", {}),
    "vit": ("google/vit-base-patch16-224", "ImageClassification", _EAGER),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification", _EAGER),
    "distilgpt2": ("distilbert/distilgpt2", "CausalLM", _EAGER | {"use_cache": False}),
    "bert": ("google-bert/bert-base-uncased", "SequenceClassification", _EAGER),  # with an untrained head
    "bert-long": ("google-bert/bert-base-uncased", "SequenceClassification", _EAGER),
    "mobilenet": ("", "ImageClassification", {}),
    "resnet50-batch16": ("microsoft/resnet-50", "ImageClassification", {}),
}
WITH_PAST = {"distilgpt2-past": "distilbert/distilgpt2"}
FROM_ONNX = dict.fromkeys(("minilm", "minilm-batch16", "minilm-dynamic"), "Xenova/all-MiniLM-L6-v2")


class OnlyLogits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, values: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return (self.model(values) if mask is None else self.model(values, attention_mask=mask)).logits


class WithPast(torch.nn.Module):
    """The last token's logits, and each layer's keys and values with those of the new tokens added."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> list[torch.Tensor]:
        cache = transformers.DynamicCache()
        for keys, values in zip(past[::2], past[1::2], strict=True):
            layer = transformers.DynamicLayer()
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values  # `update` would export a concatenation with an empty tensor.
            cache.layers.append(layer)
        seen, total = past[0].shape[2], past[0].shape[2] + ids.shape[1]
        positions = torch.arange(seen, total)
        mask = torch.where(torch.arange(total) <= positions[:, None], 0.0, torch.finfo(torch.float32).min)
        hidden = self.model.transformer(
            ids, past_key_values=cache, attention_mask=mask[None, None], position_ids=positions[None], use_cache=True
        ).last_hidden_state
        present = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        return [self.model.lm_head(hidden[:, -1]), *present]


def with_past(name: str, path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(WITH_PAST[name], dtype=torch.float32, **_EAGER)
    heads = model.config.num_attention_heads
    parts = [f"{layer}.{part}" for layer in range(model.config.num_hidden_layers) for part in ("key", "value")]
    past = [torch.zeros(1, heads, 5, model.config.hidden_size // heads) for _ in parts]
    program = torch.onnx.export(
        WithPast(model).eval(),
        (torch.arange(3)[None], past),
        input_names=["input_ids", *(f"past.{part}" for part in parts)],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=({1: torch.export.Dim("tokens")}, [{2: torch.export.Dim("past")}] * len(parts)),
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
    program.save(path, external_data=False)


def batch_size(name: str) -> int:
    return int(name.partition("-batch")[2] or 1)


def random_mobilenet() -> torch.nn.Module:
    """MobileNetV2 with random weights. Its batch norms take the statistics of some noise, or the signal would die."""
    model = transformers.MobileNetV2ForImageClassification(
        transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def from_torch(name: str, path: Path) -> None:
    repository, task, settings = FROM_TORCH[name]
    torch.manual_seed(0)
    kind = getattr(transformers, f"AutoModelFor{task}")
    settings = settings | {"dtype": torch.float32, "use_kernels": False}  # kernels from a hub would not export
    model = kind.from_pretrained(repository, **settings) if repository else random_mobilenet()
    if task == "ImageClassification":
        example = {"pixel_values": torch.zeros(batch_size(name), 3, 224, 224)}
    else:
        # Half of the row is padding: a mask of all ones could be left out of the graph.
        positions = torch.arange(tokens := LONG if name.endswith("-long") else TOKENS)[None]
        example = {"input_ids": positions + 1000, "attention_mask": (positions < tokens // 2).long()}
    program = torch.onnx.export(
        OnlyLogits(model).eval(),
        tuple(example.values()),
        input_names=list(example),
        output_names=["logits"],
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
    program.save(path, external_data=False)


def from_onnx(name: str, path: Path) -> None:
    """Take the published file, and fix its batch size and length unless it is to stay dynamic."""
    model = onnx.load(hf_hub_download(FROM_ONNX[name], "onnx/model.onnx"))
    if name.endswith("-dynamic"):
        onnx.save(model, path)
        return
    for value in *model.graph.input, *model.graph.output:
        batch, length, *_ = value.type.tensor_type.shape.dim
        batch.dim_value, length.dim_value = batch_size(name), TOKENS
    model.graph.ClearField("value_info")
    onnx.save(onnx.shape_inference.infer_shapes(model, data_prop=True), path)


def main() -> None:
    kinds = (FROM_TORCH, from_torch), (WITH_PAST, with_past), (FROM_ONNX, from_onnx)
    known = {name: export for names, export in kinds for name in names}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"{', '.join(known)} (default: all)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no model {unknown[0]!r}; choose from {', '.join(known)}")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names or known:
        with tempfile.TemporaryDirectory(dir=options.out) as scratch:
            draft = Path(scratch, f"{name}.onnx")
            known[name](name, draft)
            onnx.checker.check_model(draft)
            print(draft.replace(options.out / draft.name), flush=True)


if __name__ == "__main__":
    main()
