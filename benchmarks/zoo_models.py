"""Exports the zoo's models as a user would: PyTorch's exporter, default settings, and one fixed shape.

    python benchmarks/zoo_models.py --out DIR [MODEL ...]

It needs torch and transformers, and timm for DETR. A model that is already in DIR is left there.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import nn

from zoo_samples import TOKENS, ZOO


class Selected(nn.Module):
    """Takes inputs by position, and returns only the named outputs."""

    def __init__(self, model: nn.Module, inputs: list[str], outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.model(**dict(zip(self.inputs, values, strict=True)))
        return tuple(results[name] for name in self.outputs)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 8) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self.block, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(self.block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)
        for layer in self.modules():  # PyTorch's default would let the signal fade, and leave only the biases.
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    @staticmethod
    def block(before: int, after: int) -> nn.Module:
        layers = [(nn.Conv2d(each, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()) for each in (before, after)]
        return nn.Sequential(*layers[0], *layers[1])

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        skips = [self.down[0](pixel_values)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return {"logits": self.head(x)}


class Recurrent(nn.Module):
    def __init__(self, features: int = 80, width: int = 256, classes: int = 32) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(features, width, 2, batch_first=True), nn.Linear(width, classes)

    def forward(self, frames: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.head(self.lstm(frames)[0])}


def pretrained(name: str, **settings: object) -> Callable[[str], nn.Module]:
    settings |= {"dtype": torch.float32, "use_kernels": False}  # kernels from a hub would not export
    return lambda repository: getattr(transformers, name).from_pretrained(repository, **settings)


BUILDERS: dict[str, Callable[[str], nn.Module]] = {
    "bert-ner": pretrained("AutoModelForTokenClassification"),
    "roberta": pretrained("AutoModel", add_pooling_layer=False),
    "distilbert-squad": pretrained("AutoModelForQuestionAnswering"),
    "dinov2": pretrained("AutoModel"),
    "whisper-encoder": lambda repository: pretrained("AutoModel")(repository).encoder,
    "t5-encoder": pretrained("T5EncoderModel", attn_implementation="eager"),  # PyTorch cannot export its default
    "wav2vec2": pretrained("AutoModelForCTC"),
    "gpt2": pretrained("AutoModelForCausalLM", use_cache=False),
    "smollm2": pretrained("AutoModelForCausalLM", use_cache=False),
    "detr": pretrained("AutoModelForObjectDetection"),
    "unet": lambda _: UNet(),
    "lstm": lambda _: Recurrent(),
}


def export(name: str, path: Path) -> None:
    torch.manual_seed(0)
    entry = ZOO[name]
    if entry.input == "input_ids":
        # Half of the row is padding: a mask of all ones could be left out of the graph.
        positions = torch.arange(TOKENS)[None]
        example = {"input_ids": positions + 1000, "attention_mask": (positions < TOKENS // 2).long()}
    else:
        example = {entry.input: torch.zeros(1, *entry.shape)}
    model = Selected(BUILDERS[name](entry.repository), list(example), entry.outputs).eval()
    names = {"input_names": list(example), "output_names": list(entry.outputs)}
    torch.onnx.export(model, tuple(example.values()), verbose=False, **names).save(path, external_data=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"{', '.join(ZOO)} (default: all)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ZOO]:
        parser.error(f"no model {unknown[0]!r}; choose from {', '.join(ZOO)}")
    options.out.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in options.names or ZOO:
        if (path := options.out / f"{name}.onnx").exists():
            continue
        try:
            with tempfile.TemporaryDirectory(dir=options.out) as scratch:
                export(name, draft := Path(scratch, path.name))
                print(draft.replace(path), flush=True)
        except (OSError, ImportError, torch.onnx.OnnxExporterError) as error:
            failed = True
            print(f"{name} cannot be exported: {str(error).strip()[:500]}", flush=True)
    parser.exit(int(failed))


if __name__ == "__main__":
    main()
