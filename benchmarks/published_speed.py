"""Times the published models in `float` and `w8a8` beside ONNX Runtime, with their sizes left free.

python benchmarks/published_speed.py FOLDER [NAME ...] --work DIR

published.py downloads the files. What is built stays in DIR, so that a second run only times. Each tool calibrates on
the one input that is timed, so the int8 models say nothing of accuracy.
"""

import argparse
import logging
import sys
from functools import partial
from pathlib import Path

import numpy as np
from onnxruntime import quantization

import peers
import pyqpipe
from published import noise, page, phonemes, piper, voice
from pyqpipe.support.files import writing
from timing import interleaved_medians, processor


def decoder(tokens, earlier):
    cache = {f"past_key_values.{n}.{part}": noise(1, 12, earlier, 64) for n in range(6) for part in ("key", "value")}
    mask, ids = np.ones((1, earlier + tokens), np.int64), np.arange(300, 300 + tokens)[None]
    return cache | {"input_ids": ids, "attention_mask": mask, "use_cache_branch": np.array([earlier > 0])}


INPUTS = {
    "silero": {
        "576 samples": lambda: {"input": voice(1, 576, 16000), "state": noise(2, 1, 128), "sr": np.array(16000)}
    },
    "ocr-detector": {"320 x 640": lambda: {"x": page(1, 320, 640)}},
    "ocr-recognizer": {"48 x 320": lambda: {"x": page(1, 48, 320)}},
    "piper": {"64 phonemes": partial(piper, 64)},
    "distilgpt2-merged": {"32 tokens": partial(decoder, 32, 0), "1 token after 64": partial(decoder, 1, 64)},
    "kokoro": {
        "12 phonemes": lambda: {"input_ids": phonemes(12), "style": noise(1, 256) / 10, "speed": np.float32([1])}
    },
}


def _dynamic(source, out, _samples):
    """Its integer convolutions are slower than its float ones."""
    options = {"op_types_to_quantize": ["MatMul", "Gemm", "LSTM"], "extra_options": {"EnableSubgraph": True}}
    quantization.quantize_dynamic(source, out, per_channel=True, weight_type=quantization.QuantType.QInt8, **options)


def _static(source, out, samples):
    options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
    peers.prepare(source, out, False)
    # With all ops, it rounds the durations and positions from which Piper and Kokoro compute their sizes.
    kinds = None if source.stem.startswith("ocr") else ["Conv", "ConvTranspose", "MatMul", "Gemm"]
    quantization.quantize_static(out, out, peers.Reader(samples), op_types_to_quantize=kinds, **options)


def theirs(source, samples, work):
    """The forms that ONNX Runtime can make and run. Any other leaves a note, and is not tried again."""
    yield peers.Peer("float", source)
    logging.getLogger().setLevel(logging.ERROR)
    for kind, quantize in ("dynamic", _dynamic), ("static", _static):
        peer = peers.Peer(kind, work / f"{source.stem}.{kind}.onnx", exact_setting=peers.saturates())
        if not (note := peer.path.with_suffix(".failed")).exists() and not peer.path.exists():
            try:
                with writing(peer.path) as (temporary,):
                    quantize(source, temporary, samples)
                peer.start(1)(samples[0])
            except Exception as error:
                note.write_text(" ".join(str(error).split())[:200])
        if note.exists():
            print(f"{source.stem}: ONNX Runtime has no {kind} int8: {note.read_text()}", file=sys.stderr)
        else:
            yield peer


def ours(source, preset, samples, work):
    if not (path := work / f"{source.stem}.{preset}.vmfb").exists():
        model = pyqpipe.load(source, check_float=False)
        pyqpipe.compile(model if preset == "float" else pyqpipe.compress(model, preset, samples, check=False)).save(
            path
        )
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(INPUTS))
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=10, help="0 only builds")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    print(f"{processor()[0]}, threads: {options.threads}\n")
    print("| ms | Input | `float` | ONNX Runtime | Ratio | `w8a8` | Its best | Ratio |\n" + "|---" * 8 + "|")
    for name in options.names or INPUTS:
        source, feeds = options.folder / f"{name}.onnx", {size: make() for size, make in INPUTS[name].items()}
        samples = list(feeds.values())[:1]
        files = {preset: ours(source, preset, samples, options.work) for preset in ("float", "w8a8")}
        others = list(theirs(source, samples, options.work))
        if not options.rounds:
            continue
        runners = {f"our {preset}": pyqpipe.Session(path, options.threads).run for preset, path in files.items()}
        runners |= {peer.name: peer.start(options.threads) for peer in others}
        for size, feed in feeds.items():
            calls = {key: partial(run, feed) for key, run in runners.items()}
            ms = {key: 1e3 * each for key, each in interleaved_medians(calls, options.rounds).items()}
            best = min((peer.name for peer in others), key=ms.get)
            floats = f"{ms['our float']:.3g} | {ms['float']:.3g} | {ms['our float'] / ms['float']:.2f}"
            codes = f"{ms['our w8a8']:.3g} | {ms[best]:.3g}, {best} | {ms['our w8a8'] / ms[best]:.2f}"
            print(f"| {name} | {size} | {floats} | {codes} |", flush=True)


if __name__ == "__main__":
    main()
