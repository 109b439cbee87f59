"""Compiles real models for each kind of device and compares the files' sizes. Validates MiniLM on Vulkan.

    python benchmarks/targets.py --models DIR --data DIR sizes [MODEL ...]
    python benchmarks/targets.py --models DIR --data DIR validate [MODEL ...]

export_models.py makes the models, and datasets.py describes the data. What is in the work folder is used again.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import pyqpipe
from datasets import prepare
from pyqpipe.compiler import ptx
from pyqpipe.support.tables import aligned

PRESETS = {"sizes": ["w8a8", "w4"], "validate": ["w8a8", "lut4"]}
MODELS = {"sizes": ["resnet50", "distilbert", "minilm", "vit"], "validate": ["minilm"]}
TARGETS = {"sizes": ["vulkan:generic", "cuda:sm_80"], "validate": ["vulkan"]}
NEEDS_INT64 = {"distilbert"}  # for its GatherND


def first_samples(name: str, split: str, count: int, options: argparse.Namespace) -> dict[str, np.ndarray]:
    with np.load(prepare(name, split, options.data, options.work)) as arrays:
        return {key: array[:count].copy() for key, array in arrays.items()}


def compressed(name: str, preset: str, options: argparse.Namespace) -> Path:
    """Samples change no file's size, so `sizes` takes few, and none for weights."""
    count = 100 if options.step == "validate" else 8 if preset == "w8a8" else 0
    path = options.work / f"{name}.{preset}.{count}.mlir"
    if not path.exists():
        samples = first_samples(name, "calib", count, options) if count else None
        pyqpipe.compress(options.models / f"{name}.onnx", preset, samples).save(path)
    return path


def sizes(name: str, preset: str, options: argparse.Namespace) -> list[str]:
    files = []
    for target in "cpu", *options.target:
        if target == "vulkan:generic" and name in NEEDS_INT64:
            target += "64"
        path = options.work / f"{name}.{preset}.{target.replace(':', '-')}.vmfb"
        if not path.exists():
            compiled = pyqpipe.compile(compressed(name, preset, options), target)
            print(name, preset, target, ptx.assemble(compiled) if target.startswith("cuda") else "compiled", flush=True)
            compiled.save(path)
        files.append(path.stat().st_size)
    return [name, preset, f"{files[0] / 1e6:.1f}", *(f"{size / files[0]:.3f}" for size in files[1:])]


def validate(name: str, preset: str, options: argparse.Namespace) -> bool:
    samples = first_samples(name, "eval", options.samples, options)
    small, original = compressed(name, preset, options), options.models / f"{name}.onnx"
    report = pyqpipe.validate(small, original, samples, ["cpu", *options.target])
    print(f"{name}, {preset}\n{report}\n", flush=True)
    return report.passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=list(PRESETS))
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="holds MODEL.onnx")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="keeps what is made")
    parser.add_argument("--target", action="append", help="to compare with the CPU; may be repeated")
    parser.add_argument("--preset", action="append", help="may be repeated")
    parser.add_argument("--samples", type=int, default=8, help="to validate on (default: 8)")
    options = parser.parse_intermixed_args()
    options.target = options.target or TARGETS[options.step]
    presets = options.preset or PRESETS[options.step]
    cases = [(name, preset) for name in options.names or MODELS[options.step] for preset in presets]
    try:
        options.work.mkdir(parents=True, exist_ok=True)
        if options.step == "validate":
            results = [validate(*case, options) for case in cases]
            sys.exit(0 if all(results) else 1)
        head = ["model", "preset", "cpu, MB", *(f"{target} / cpu" for target in options.target)]
        print("\n".join(aligned([head, *(sizes(*case, options) for case in cases)])))
    except (pyqpipe.Error, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
