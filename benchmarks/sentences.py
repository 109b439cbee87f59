"""`Encoder` beside sentence-transformers, on 2,000 texts of mixed length.

    python benchmarks/sentences.py --data DIR --work DIR [--threads 1 2] [--paragraphs 200]

The texts are STS-B's sentences, and so many of WikiText-2's paragraphs; datasets.py describes the data. Each tool
calibrates on other sentences. Files that are already in the work folder are kept.

sentence-transformers runs on PyTorch, and on the int8 models that its other back ends use: ONNX Runtime's dynamic one
and OpenVINO's static one. Those take the place of its PyTorch module, so that it tokenizes, batches and pools for all.
A pilot picks each one's batch size. Since a machine's speed drifts, the tools take turns on tenths of the texts, which
are cut by their length in characters, as sentence-transformers sorts them.
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["USE_HUB_KERNELS"] = "0"

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from transformers.modeling_outputs import BaseModelOutput

import other_peers
import peers
import pyqpipe
from timing import processor

NAME, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
COUNT, PARTS, BATCHES = 2000, 10, (8, 32)
INPUTS = ("input_ids", "attention_mask", "token_type_ids")

Encode = Callable[[list[str]], np.ndarray]


def read_texts(data: Path, paragraphs: int) -> tuple[list[str], list[str]]:
    """For calibration, and for timing."""
    with (data / "stsb/dev.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    lines = (line.strip() for line in (data / "wikitext2/valid.txt").read_text("utf-8").splitlines())
    long = [line for line in lines if line and not line.startswith("=")][:paragraphs]
    texts = [text for row in rows[:299:-1] for text in row[:2]][: COUNT - len(long)] + long
    return [row[0] for row in rows[:200]], np.random.default_rng(0).permutation(texts).tolist()


def on_back_end(run: peers.Runner | None) -> SentenceTransformer:
    model = SentenceTransformer(NAME, device="cpu")

    def forward(**inputs: torch.Tensor) -> BaseModelOutput:
        assert run
        return BaseModelOutput(torch.from_numpy(run({name: inputs[name].numpy() for name in INPUTS})))

    if run:
        model[0].auto_model.forward = forward
    return model


def seconds(encode: Encode, texts: list[str]) -> float:
    start = time.perf_counter()
    encode(texts)
    return time.perf_counter() - start


def prepare(options: argparse.Namespace, calibration: list[str], texts: list[str]) -> list[peers.Peer]:
    """Builds what is missing, and prints each tool's closeness to sentence-transformers' own vectors."""
    (work := options.work).mkdir(parents=True, exist_ok=True)
    if not (work / "minilm.vmfb").exists():
        (work / "texts.txt").write_text("\n".join(calibration), "utf-8")
        command = "build", f"hf:{NAME}", "--data", work / "texts.txt", "-o", work / "minilm.vmfb"
        subprocess.run([sys.executable, "-m", "pyqpipe", *command], check=True)
    plain, source = on_back_end(None), Path(hf_hub_download(EXPORT, "onnx/model.onnx"))
    samples = [dict(plain.tokenizer([text], return_tensors="np")) for text in calibration]
    if not (dynamic := work / "dynamic.onnx").exists():
        peers.quantize_dynamic(source, dynamic)
    found = [
        peers.Peer("ONNX Runtime int8", dynamic, disabled_optimizers=("MatMulAddFusion",)),
        other_peers.openvino_int8(source, samples, work, transformer=True),
    ]
    if not (saved := work / f"float-{options.paragraphs}.npy").exists():
        np.save(saved, plain.encode(texts))
    encoders = {"pyqpipe": pyqpipe.Encoder(work / "minilm.vmfb", 1).encode}
    encoders |= {peer.name: on_back_end(peer.start(1)).encode for peer in found}
    for name, encode in encoders.items() if options.closeness else ():
        cosines = (encode(texts) * np.load(saved)).sum(1)
        print(f"{name}: a mean cosine of {cosines.mean():.4f}, and {cosines.min():.4f} at the least", flush=True)
    return found


def race(file: Path, found: list[peers.Peer], texts: list[str], threads: int, rounds: int) -> None:
    torch.set_num_threads(threads)
    models = {"PyTorch float32": on_back_end(None)} | {peer.name: on_back_end(peer.start(threads)) for peer in found}
    ordered, size = sorted(texts, key=len), len(texts) // PARTS
    parts = [ordered[start : start + size] for start in range(0, len(texts), size)]
    pilot = [text for part in parts for text in part[size // 2 :][: max(BATCHES)]]
    calls: dict[str, Encode] = {"pyqpipe": pyqpipe.Encoder(file, threads).encode}
    for name, model in models.items():
        model.encode(texts[:4])
        rows = min(BATCHES, key=lambda rows: seconds(partial(model.encode, batch_size=rows), pilot))
        calls[f"{name} in batches of {rows}"] = partial(model.encode, batch_size=rows)
    totals = np.sum([[seconds(call, part) for call in calls.values()] for part in parts * rounds], 0) / rounds
    for name, total in zip(calls, totals, strict=True):
        print(f"{threads} thread(s), {name}: {total:.1f} s, {total / totals[0]:.2f} times pyqpipe's time", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--paragraphs", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--closeness", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    calibration, texts = read_texts(options.data, options.paragraphs)
    print(processor()[0])
    found = prepare(options, calibration, texts)
    for threads in options.threads:
        race(options.work / "minilm.vmfb", found, texts, threads, options.rounds)


if __name__ == "__main__":
    main()
