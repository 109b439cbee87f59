"""Compiles files that others have quantized, unchanged, and compares with ONNX Runtime on the same files.

    python benchmarks/imported.py --models DIR --data DIR [CASE ...]

export_models.py makes the float models, and datasets.py describes the data. Compare times only within one run.
"""

import argparse
import logging
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import peers
import pyqpipe
import quality
from datasets import TOKENS, prepare
from int8 import Ours
from peers import quantization
from pyqpipe.samples import read_samples
from pyqpipe.session.compiled import Compiled
from pyqpipe.support.files import writing
from timing import interleaved_medians, processor

OURS, THEIRS = "pyqpipe", "ONNX Runtime"
# The float model of each case, and the format in which ONNX Runtime's quantizer writes it, unless it is published.
CASES = {
    "resnet50-qdq": ("resnet50", quantization.QuantFormat.QDQ),
    "resnet50-qoperator": ("resnet50", quantization.QuantFormat.QOperator),
    "minilm-xenova": ("minilm", None),
}


def quantized_file(case: str, model: Path, options: argparse.Namespace) -> Path:
    name, form = CASES[case]
    if form is None:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    path: Path = options.work / f"{case}.onnx"
    if peers.is_stale(path, model):
        logging.getLogger().setLevel(logging.ERROR)  # The quantizer warns of each tensor that it leaves alone.
        with tempfile.TemporaryDirectory(dir=options.work) as scratch, writing(path) as (temporary,):
            prepared = Path(scratch, "prepared.onnx")
            quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
            samples = read_samples(
                prepare(name, "calib", options.data, options.work), pyqpipe.load(model).signature.inputs
            )
            reader = peers.Reader(batch.inputs for batch in samples)
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(prepared, temporary, reader, form, per_channel=True, activation_type=unsigned)
    return path


def benchmark(case: str, options: argparse.Namespace) -> None:
    name = CASES[case][0]
    model, vmfb = options.models / f"{name}.onnx", options.work / f"{case}.vmfb"
    if not model.is_file():
        raise pyqpipe.Error(f"{model} does not exist. Make it with benchmarks/export_models.py.")
    source, notes = quantized_file(case, model, options), []
    if not options.skip_build:
        loaded = pyqpipe.load(source)
        if not options.dynamic and name == "minilm":
            loaded = pyqpipe.load(source, {spec.name: (1, TOKENS) for spec in loaded.signature.inputs})
        pyqpipe.compile(loaded, target="cpu").save(vmfb)
        notes += loaded.notices
    compiled, rival = Compiled(vmfb), peers.Peer(THEIRS, source, exact_setting=peers.saturates())
    samples = read_samples(prepare(name, "eval", options.data, options.work), compiled.signature.inputs)
    cells = {key: {"MB": f"{path.stat().st_size / 1e6:.1f}"} for key, path in {OURS: vmfb, THEIRS: source}.items()}

    if not options.skip_accuracy:
        runners = {
            OURS: Ours(OURS, compiled.path).start(1),
            THEIRS: rival.start(1),
            peers.FLOAT: peers.Peer("", model).start(1),
        }
        rows: dict[str, list[np.ndarray]] = {key: [] for key in runners}
        for batch, _ in zip(samples, range(options.samples or sys.maxsize), strict=False):
            for key, run in runners.items():
                rows[key].append(quality.answer(name, batch.inputs, run(batch.inputs)))
        for key, row in cells.items():
            figures = quality.compare(name, np.concatenate(rows[key]), np.concatenate(rows[peers.FLOAT]), None)
            row |= {label: f"{x:.4f}" if "cosine" in label else f"{x:.2f}" for label, x in figures.items()}
        notes.append(f"Judged against float on {len(rows[OURS])} samples.")
    inputs = next(iter(samples)).inputs
    for threads in options.threads or [1, 2]:
        calls = {
            OURS: partial(Ours(OURS, compiled.path).start(threads), inputs),
            THEIRS: partial(rival.start(threads), inputs),
        }
        times = interleaved_medians(calls, options.rounds)
        for key, seconds in times.items():
            cells[key][f"ms (ratio) at threads={threads}"] = f"{seconds * 1e3:.2f} ({seconds / times[THEIRS]:.2f})"
    print(f"{case}, compiled for {compiled.target}, on {processor()[0]}")
    for key, row in cells.items():
        print(f"  {key:13}", "; ".join(f"{label}: {text}" for label, text in row.items()))
    print(*notes, "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="holds the float models")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="keeps what is made")
    parser.add_argument("--dynamic", action="store_true", help="leave MiniLM's batch size and length open")
    parser.add_argument("--skip-build", action="store_true", help="measure the CASE.vmfb in the work folder")
    parser.add_argument("--skip-accuracy", action="store_true")
    parser.add_argument("--samples", type=int, default=0, help="judge on only the first so many (default: all)")
    parser.add_argument("--threads", type=int, action="append", help="may be repeated (default: 1 and 2)")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contestant gets (default: 15)")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if min(options.rounds, options.samples + 1, *options.threads or ()) < 1:
        parser.error("--rounds, --samples and --threads must be at least 1")
    try:
        options.work.mkdir(parents=True, exist_ok=True)
        for case in options.cases:
            benchmark(case, options)
    except (pyqpipe.Error, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
