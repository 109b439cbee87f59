"""Measures how much accuracy `w8a8` keeps, and what that costs beside plain min/max.

    python benchmarks/accuracy.py --models DIR --data DIR [--step build|judge|time ...] [MODEL ...]

export_models.py makes the models, and datasets.py describes the data. Each step reads what the one before it left in
the work folder. Every model gets the same preset.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np

import peers
import pyqpipe
import quality
from datasets import prepare
from pyqpipe.samples import read_samples
from pyqpipe.support.files import writing
from timing import interleaved_medians, processor

MODELS = ("resnet50", "distilbert", "minilm", "vit")
RECIPES = {
    "w8a8": pyqpipe.Recipe("w8a8"),
    "minmax": pyqpipe.Recipe("w8a8", activations={"scales": "static", "equalize": False, "correct_bias": False}),
    "w8a8-dynamic": pyqpipe.Recipe("w8a8-dynamic"),
}


def command(*arguments: object) -> tuple[dict, float]:
    """Runs pyqpipe. Returns its report, and the CPU seconds of it and its children."""
    before = os.times()
    line = [Path(sysconfig.get_path("scripts"), "pyqpipe"), *map(str, arguments), "--json"]
    report = json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)
    after = os.times()
    return report, after.children_user + after.children_system - before.children_user - before.children_system


def vmfb(name: str, recipe: str, options: argparse.Namespace) -> Path:
    return options.work / f"{name}.{recipe}.vmfb"


def build(name: str, options: argparse.Namespace) -> None:
    """All recipes share one calibration, whose time counts for each."""
    model, statistics, calibrating = options.models / f"{name}.onnx", options.work / f"{name}.stats", 0.0
    if any(RECIPES[recipe].activations.needs_statistics for recipe in options.recipes):
        samples = prepare(name, "calib", options.data, options.work)
        _, calibrating = command("calibrate", model, "--calibration", samples, "-o", statistics)
    for recipe in options.recipes:
        RECIPES[recipe].save(path := options.work / f"{recipe}.toml")
        data = ("--calibration", statistics) if RECIPES[recipe].activations.needs_statistics else ()
        report, seconds = command("compile", model, "--recipe", path, *data, "-o", vmfb(name, recipe, options))
        print(
            f"{name} {recipe}: built in {seconds + calibrating * bool(data):.0f} CPU seconds, "
            f"{report['bytes_after'] / report['bytes_before']:.1%} of the size, "
            f"{report['integer_share']:.1%} of all multiplies in integers"
        )


def start(path: Path) -> peers.Runner:
    session = pyqpipe.Session(path, threads=1)
    return lambda inputs: next(iter(session.run(inputs).values()))


def judge(name: str, options: argparse.Namespace) -> None:
    """The reference is ONNX Runtime in float32. Its answers are kept."""
    model, kept = options.models / f"{name}.onnx", options.work / f"{name}.answers.npy"
    inputs = pyqpipe.Compiled(vmfb(name, options.recipes[0], options)).signature.inputs
    samples = read_samples(prepare(name, "eval", options.data, options.work), inputs)

    def answers(run: peers.Runner) -> np.ndarray:
        return np.concatenate([quality.answer(name, batch.inputs, run(batch.inputs)) for batch in samples])

    if peers.is_stale(kept, model):
        with writing(kept) as (temporary,):
            np.save(temporary, answers(peers.Peer(peers.FLOAT, model).start(1)))
    reference, known = np.load(kept), [batch.labels for batch in samples if batch.labels is not None]
    labels = np.concatenate(known) if known else None
    if labels is not None:
        print(f"{name} float: accuracy {np.mean(reference.argmax(1) == labels):.2%} on {len(labels)} samples")
    for recipe in options.recipes:
        figures = quality.compare(name, answers(start(vmfb(name, recipe, options))), reference, labels)
        print(f"{name} {recipe}: " + "; ".join(f"{key} {value:.5g}" for key, value in figures.items()))


def time(name: str, options: argparse.Namespace) -> None:
    files = {recipe: vmfb(name, recipe, options) for recipe in options.recipes}
    inputs = pyqpipe.Compiled(files[options.recipes[0]]).signature.inputs
    batch = next(iter(read_samples(prepare(name, "calib", options.data, options.work), inputs)))
    times = interleaved_medians(
        {key: partial(start(path), batch.inputs) for key, path in files.items()}, options.rounds
    )
    for recipe, seconds in times.items():
        ratio = f", {seconds / times['minmax']:.3f} times min/max" if "minmax" in times else ""
        print(f"{name} {recipe}: {seconds * 1e3:.2f} ms at one thread{ratio}")


def main() -> None:
    steps = {step.__name__: step for step in (build, judge, time)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=MODELS, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="holds MODEL.onnx")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="keeps what is made")
    parser.add_argument("--step", action="append", choices=steps, help="may be repeated (default: all)")
    parser.add_argument("--recipe", action="append", choices=RECIPES, help="may be repeated (default: w8a8 and minmax)")
    parser.add_argument("--rounds", type=int, default=10, help="turns that each file gets (default: 10)")
    options = parser.parse_args()
    options.recipes = options.recipe or ["w8a8", "minmax"]
    if unknown := [name for name in options.names if name not in MODELS]:
        parser.error(f"no model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    print(f"On {processor()[0]}")
    try:
        options.work.mkdir(parents=True, exist_ok=True)
        for name in options.names:
            for step in options.step or steps:
                steps[step](name, options)
    except (pyqpipe.Error, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
