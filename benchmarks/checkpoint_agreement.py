"""Compares checkpoints, as pyqpipe reads them, with the libraries that they were written for.

    python benchmarks/checkpoint_agreement.py sentence-transformers/all-mpnet-base-v2 microsoft/resnet-50 ...

Each side starts from the same texts or images, and does its own preprocessing. pyqpipe's float model runs in ONNX
Runtime, so nothing is compiled. It needs torch, transformers and sentence-transformers, and timm for its models.
"""

import argparse
import os

import numpy as np
from PIL import Image

import pyqpipe
from pyqpipe.samples import read_samples
from pyqpipe.session.answering.classifier import scores_of
from pyqpipe.session.usage import Carried, Usage
from pyqpipe.simulation.onnx_runtime import simulate

os.environ["USE_HUB_KERNELS"] = "0"

TEXTS = [
    *("The cat sat on the mat.", "", "  Spaces,\ttabs and\na new line ", "Ångström's café costs 3,50 €: ﬁne?"),
    *(
        "北京是中国的首都。",
        "Привет, мир! 🙂",
        "A [MASK], a <mask> and a <pad> walk into a bar",
        "word after word, " * 200,
    ),
]
PAIRS = list(zip(TEXTS, [*TEXTS[2:], TEXTS[0], "and a long second text too " * 90], strict=True))
SIZES = (333, 500), (481, 230), (60, 60)


def _photos() -> list[Image.Image]:
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8))
    return [noise.resize(size) for size in SIZES]


def _theirs(name: str, usage: Usage, inputs: list, output: str) -> list[np.ndarray]:
    import sentence_transformers
    import transformers

    if name.startswith("timm/"):
        import timm

        module = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
        return [module(prepare(image)[None])[0].detach().numpy() for image in inputs]
    if usage.text and usage.task == "vectors":
        return list(sentence_transformers.SentenceTransformer(name).encode(inputs, batch_size=1))
    if usage.text and usage.text.pairs and usage.task:
        return list(sentence_transformers.CrossEncoder(name).predict(inputs, batch_size=1)[:, None])
    module = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0]).from_pretrained(name)
    if usage.images:
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        batches = [processor(image, return_tensors="pt") for image in inputs]
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        batches = [tokenizer([text], truncation=True, return_tensors="pt") for text in inputs]
    return [module(**batch)[output][0].detach().numpy() for batch in batches]


def compare(name: str) -> str:
    model = pyqpipe.load(f"hf:{name}")
    usage, simulation = Carried.of(model.attached).usage, simulate(model.program)
    inputs = _photos() if usage.images else PAIRS if usage.text and usage.text.pairs else TEXTS
    output = usage.output or model.signature.outputs[0].name
    ours = [simulation.run(batch.inputs)[output][0] for batch in read_samples(inputs, model)]
    if inputs is PAIRS and usage.task:
        ours = [scores_of(usage, logits) for logits in ours]
    pairs = zip(ours, _theirs(name, usage, inputs, output), strict=True)
    errors = [abs(a - b).max() / abs(b).max() if a.shape == b.shape else np.inf for a, b in pairs]
    notices = "".join(f"\n  {notice}" for notice in model.notices)
    return f"{name}: {output} differs by {max(errors):.1e} of its largest, at input {np.argmax(errors)}{notices}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="OWNER/NAME")
    for name in parser.parse_args().names:
        try:
            print(compare(name), flush=True)
        except pyqpipe.Error as error:
            print(f"Refused: {error}", flush=True)
