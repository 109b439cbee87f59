"""Measures `w8a8` beside ONNX Runtime: the build's time and memory, the file's size, its answers and its speed.

    python benchmarks/int8.py --models DIR --data DIR [MODEL ...]

export_models.py makes the models, and datasets.py describes the data. Compare times only within one run.
"""

import argparse
import subprocess
import sys
import sysconfig
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import peers
import quality
from datasets import DATASETS, prepare
from pyqpipe.compiled import Compiled
from pyqpipe.files import writing
from pyqpipe.samples import Samples, read_samples
from pyqpipe.session import Session
from qpipe_dialect.errors import Error
from timing import interleaved_medians, measure_command, processor

OURS = "pyqpipe w8a8"

# For each contestant, the text in each column.
Cells = dict[str, dict[str, str]]


def benchmark(name: str, options: argparse.Namespace) -> None:
    model, vmfb = options.models / f"{name}.onnx", options.work / f"{name}.vmfb"
    if not model.is_file():
        raise Error(f"{model} does not exist. Make it with benchmarks/export_models.py.")
    calibration_file = prepare(name, "calib", options.data, options.work)
    notes = []
    if not options.skip_build:
        program = Path(sysconfig.get_path("scripts"), "pyqpipe")
        seconds, peak = measure_command(
            [program, "compile", model, "--recipe", "w8a8", "--calibration", calibration_file, "-o", vmfb]
        )
        notes.append(f"From ONNX to .vmfb: {seconds:.0f} s, and {peak / 1e9:.2f} GB at the peak, over all processes.")
    compiled = Compiled(vmfb)
    calibration = read_samples(calibration_file, compiled.signature.inputs)
    rivals = peers.onnx_runtime(
        model, (batch.inputs for batch in calibration), options.work, transformer=name != "resnet50"
    )

    cells: Cells = defaultdict(dict)
    for contestant, path in {OURS: vmfb, **{peer.name: peer.path for peer in rivals}}.items():
        cells[contestant]["MB"] = f"{path.stat().st_size / 1e6:.1f}"
        cells[contestant]["% of float"] = f"{100 * path.stat().st_size / model.stat().st_size:.1f}"
    if not options.skip_accuracy:
        samples = read_samples(prepare(name, "eval", options.data, options.work), compiled.signature.inputs)
        for contestant, figures in judge(name, compiled, rivals, samples, options).items():
            cells[contestant] |= {key: f"{x:.4f}" if "cosine" in key else f"{x:.1f}" for key, x in figures.items()}
        notes.append(f"Calibrated on {calibration.total} samples, and judged against float on {samples.total} others.")
    inputs = next(iter(calibration)).inputs
    for threads in options.threads:
        runners = {OURS: start(compiled, threads)} | {peer.name: peer.start(threads) for peer in rivals}
        times = interleaved_medians({key: partial(run, inputs) for key, run in runners.items()}, options.rounds)
        best = min((peer.name for peer in rivals[1:] if not peer.saturating), key=times.__getitem__)
        label = "1 thread" if threads == 1 else f"{threads} threads"
        for contestant, seconds in times.items():
            cells[contestant][f"ms (ratio), {label}"] = f"{seconds * 1e3:.2f} ({seconds / times[best]:.2f})"
        notes.append(f"At {label}, pyqpipe takes {times[OURS] / times[best]:.2f} times as long as the best: {best}.")
    show(f"{name}, compiled for {compiled.target}, on {processor()[0]}", cells, notes)


def start(compiled: Compiled, threads: int) -> peers.Runner:
    session, first = Session(compiled, threads), compiled.signature.outputs[0].name
    return lambda inputs: session.run(inputs)[first]


def judge(
    name: str, compiled: Compiled, rivals: list[peers.Peer], samples: Samples, options: argparse.Namespace
) -> dict[str, dict[str, float]]:
    """Each contestant's figures against float. The peers' answers are kept, as they do not change between runs."""

    def collect(run: peers.Runner) -> np.ndarray:
        return np.concatenate([quality.answer(name, batch.inputs, run(batch.inputs)) for batch in samples])

    threads = max(options.threads)
    answers = {OURS: collect(start(compiled, threads))}
    for peer in rivals:
        kept = options.work / f"{peer.path.stem}{'.saturating' if peer.saturating else ''}.answers.npy"
        sources = peer.path, prepare(name, "eval", options.data, options.work)
        if not kept.exists() or any(kept.stat().st_mtime < source.stat().st_mtime for source in sources):
            with writing(kept) as (temporary,):
                np.save(temporary, collect(peer.start(threads)))
        answers[peer.name] = np.load(kept)
    known = [batch.labels for batch in samples if batch.labels is not None]
    labels = np.concatenate(known) if known else None
    return {key: quality.compare(name, rows, answers[peers.FLOAT], labels) for key, rows in answers.items()}


def show(title: str, cells: Cells, notes: list[str]) -> None:
    table = Table("", box=box.MARKDOWN)
    for column in cells[OURS]:
        table.add_column(column, justify="right")
    for contestant, row in cells.items():
        table.add_row(contestant, *row.values())
    Console(width=200, highlight=False).print(title, table, "\n".join(notes) + "\n", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["resnet50", "minilm"], metavar="MODEL", help=", ".join(DATASETS))
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="holds MODEL.onnx")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="keeps what is made")
    parser.add_argument("--skip-build", action="store_true", help="measure the MODEL.vmfb in the work folder")
    parser.add_argument("--skip-accuracy", action="store_true")
    parser.add_argument("--threads", type=int, action="append", help="may be repeated (default: 1 and 2)")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contestant gets (default: 15)")
    options = parser.parse_args()
    options.threads = options.threads or [1, 2]
    if unknown := [name for name in options.names if name not in DATASETS]:
        parser.error(f"no model {unknown[0]!r}; choose from {', '.join(DATASETS)}")
    if min(options.rounds, *options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    try:
        options.work.mkdir(parents=True, exist_ok=True)
        for name in options.names:
            benchmark(name, options)
    except (Error, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
