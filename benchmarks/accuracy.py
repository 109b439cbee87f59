"""Measures how close `w8a8` stays to float, what each cure adds, and what the cures cost in time.

    python benchmarks/accuracy.py --models DIR --data DIR [--step build|time] [--recipe NAME ...] [MODEL ...]

DIR holds MODEL.onnx, from export_models.py, zoo_models.py or published.py. datasets.py describes the data. Every model
gets the same recipes, and is judged against ONNX Runtime in float32 on samples that took no part in calibration.
"""

import argparse
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import datasets
import peers
import pyqpipe
import quality
import zoo_samples
from pyqpipe.recipe.recipe import PRESETS
from pyqpipe.samples import read_samples
from pyqpipe.simulation.measures import tallies_for
from pyqpipe.simulation.metrics import Comparison
from pyqpipe.simulation.opened import Simulation
from qpipe_passes.plan.cures import Cures
from timing import cpu_seconds, interleaved_medians, processor

MODELS = ("resnet50", "distilbert", "minilm", "vit")
_NEAREST, _FREE = {"rounding": "nearest"}, {"slowdown": 0, "least_snr": 0}
RECIPES = {
    "minmax": pyqpipe.Recipe("w8a8", activations={"scales": "static", "equalize": False, "correct_bias": False}),
    "equalized": pyqpipe.Recipe("w8a8", weights=_NEAREST, activations={**_FREE, "correct_bias": False}),
    "corrected": pyqpipe.Recipe("w8a8", activations=_FREE),
    **{preset: pyqpipe.Recipe(preset) for preset in PRESETS},
}


def samples(name: str, split: str, options: argparse.Namespace) -> dict[str, np.ndarray]:
    source = zoo_samples if name in zoo_samples.ZOO or name in zoo_samples.OCR else datasets
    with np.load(source.prepare(name, split, options.data, options.work)) as arrays:
        return {key: arrays[key][: options.judged if split == "eval" else None] for key in arrays}


def without_each(cures: Cures) -> dict[str, pyqpipe.Recipe]:
    """The same choice, with the layers of one cure left at 8 static bits."""
    base = pyqpipe.Recipe("w8a8", activations=_FREE)
    return {
        f"without {name}": base.with_cures(Cures(tuple(cure for cure in cures.chosen if cure.name != name)))
        for name in dict.fromkeys(cure.name for cure in cures.chosen)
    }


def build(name: str, options: argparse.Namespace) -> None:
    """`w4` gets no samples."""
    path, seen = options.models / f"{name}.onnx", samples(name, "calib", options)
    model = pyqpipe.load(path)
    judged, reference = list(read_samples(samples(name, "eval", options), model)), peers.ort.InferenceSession(path)
    names = [spec.name for spec in model.signature.outputs]
    expected = [dict(zip(names, reference.run(names, batch.inputs), strict=True)) for batch in judged]
    del reference
    pending = [(label, RECIPES[label]) for label in options.recipes]
    while pending:
        (label, recipe), start = pending.pop(0), cpu_seconds()
        small = pyqpipe.compress(model, recipe, seen if recipe.activations.needs_statistics else None, check=False)
        if options.each_cure and label == "w8a8" and small.cures:
            pending += without_each(small.cures).items()
        if options.simulate:
            run, size = Simulation(small.program).answer, small.summary().bytes_after
        else:
            (compiled := pyqpipe.compile(small)).save(options.work / f"{name}.{label}.vmfb")
            session, size = pyqpipe.Session(compiled, threads=1), compiled.size
            run = lambda batch, session=session: session.run(batch.inputs)  # noqa: E731
        facts = [f"{cpu_seconds() - start:.0f} CPU seconds", f"{size / path.stat().st_size:.1%} of the size"]
        whole, tallies, answers = Comparison(), tallies_for(None, model.signature, expected[0], judged[0]), []
        for batch, wanted in zip(judged, expected, strict=True):
            whole.add(actual := run(batch), wanted)
            for tally in tallies:
                tally.add(actual, wanted, batch)
            if name in MODELS:
                answers.append([quality.answer(name, batch.inputs, each[names[0]]) for each in (actual, wanted)])
        facts += [f"{whole.snr:.1f} dB on {sum(batch.count for batch in judged)}", *(each.figure() for each in tallies)]
        if answers:
            ours, theirs = np.concatenate(answers, 1)
            labels = None if judged[0].labels is None else np.concatenate([batch.labels for batch in judged])
            facts += [f"{key} {value:.5g}" for key, value in quality.compare(name, ours, theirs, labels).items()]
            facts += [] if labels is None else [f"float's accuracy {np.mean(theirs.argmax(1) == labels):.1%}"]
        if (cures := small.cures) and cures.after is not None:
            facts += [f"estimated {cures.after:.1f} dB", f"{sum(cure.time for cure in cures.chosen):.1%} more time"]
            facts += [dict(Counter(cure.name for cure in cures.chosen)), cures.measured, cures.remark]
        print(f"{name} {label}: " + "; ".join(map(str, filter(None, facts))), flush=True)


def time(name: str, options: argparse.Namespace) -> None:
    """Against the first recipe, and against ONNX Runtime in float32."""
    files = {recipe: options.work / f"{name}.{recipe}.vmfb" for recipe in options.recipes}
    runners = {recipe: pyqpipe.Session(path, threads=1).run for recipe, path in files.items()}
    runners["ONNX Runtime"] = peers.Peer(peers.FLOAT, options.models / f"{name}.onnx").start(1)
    inputs = {key: array[:1] for key, array in samples(name, "calib", options).items() if key != "labels"}
    times = interleaved_medians({key: partial(run, inputs) for key, run in runners.items()}, options.rounds)
    for key, seconds in times.items():
        print(f"{name} {key}: {seconds * 1e3:.2f} ms at one thread, {seconds / times[options.recipes[0]]:.3f} times")


def main() -> None:
    steps = {step.__name__: step for step in (build, time)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=MODELS, metavar="MODEL", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="holds MODEL.onnx")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="keeps what is made")
    parser.add_argument("--step", action="append", choices=steps, help="may be repeated (default: all)")
    parser.add_argument("--recipe", action="append", choices=RECIPES, help="may be repeated (default: minmax and w8a8)")
    parser.add_argument("--judged", type=int, metavar="N", help="the most samples to judge on")
    parser.add_argument("--simulate", action="store_true", help="judges the simulation, and compiles nothing")
    parser.add_argument("--each-cure", action="store_true", help="also builds w8a8 without each cure that it chose")
    parser.add_argument("--rounds", type=int, default=10, help="turns that each file gets (default: 10)")
    options = parser.parse_args()
    options.recipes = options.recipe or ["minmax", "w8a8"]
    print(f"On {processor()[0]}")
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        for step in options.step or (["build"] if options.simulate else steps):
            steps[step](name, options)


if __name__ == "__main__":
    main()
