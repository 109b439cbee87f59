"""Builds the GPU benchmark: for each model and batch size, a folder under 64 MiB to carry to a machine with a GPU.

    python benchmarks/gpu.py --out DIR [CASE ...]      (anywhere; it needs PyTorch, and no GPU)
    python DIR/resnet50-32                             (there; it needs NumPy, PyTorch and iree-base-runtime)

With `--target emulated`, the CUDA kernels are compiled for this processor, to try everything but the GPU.
"""

import argparse
import dataclasses
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

import pyqpipe
import qpipe_dialect
from gpu_models import DISTINCT, FAMILIES, Family, repeated
from gpu_run import snr
from pyqpipe.compiler import build
from pyqpipe.compiler.targets import find_target
from pyqpipe.loading import load
from pyqpipe.validation.end_to_end import EXACT_ENOUGH, limits
from qpipe_passes import pipeline

CASES = {f"{name}-{batch}": (name, batch) for name, family in FAMILIES.items() for batch in family.batches}
_CALIBRATION = 32


def compressed(family: Family, model: torch.nn.Module, batch: int, recipe: str) -> pyqpipe.Model:
    example = {name: torch.from_numpy(array) for name, array in family.batch(batch).items()}
    samples = family.samples(max(batch, _CALIBRATION), seed=2)
    starts = range(0, max(batch, _CALIBRATION) - batch + 1, batch)
    batches = [{name: array[start : start + batch] for name, array in samples.items()} for start in starts]
    return pyqpipe.compress(load(model, example_inputs=example), recipe, batches, check=False)


def on_the_cpu(small: pyqpipe.Model, family: Family, batch: int) -> np.ndarray:
    """The result for each distinct sample, by the CPU's kernels."""
    session, samples = pyqpipe.Session(pyqpipe.compile(small)), family.samples(DISTINCT)
    shifted = (
        {name: np.roll(array, -start, 0) for name, array in samples.items()} for start in range(0, DISTINCT, batch)
    )
    results = [session.run({name: repeated(array, batch) for name, array in each.items()}) for each in shifted]
    return np.concatenate([array for result in results for array in result.values()])[:DISTINCT]


def compile_for(small: pyqpipe.Model, target: str) -> pyqpipe.Compiled:
    if target != "emulated":
        return pyqpipe.compile(small, target)
    return build(pipeline.run(small.program, "fuse"), dataclasses.replace(find_target("cpu"), isa="sm_80"), plain=True)


def write_case(folder: Path, name: str, batch: int, recipe: str, target: str) -> None:
    family, here = FAMILIES[name], Path(__file__).parent
    model = family.model()
    exact = model(*map(torch.from_numpy, family.samples(DISTINCT).values())).numpy()
    small = compressed(family, model, batch, recipe)
    expected, compiled = on_the_cpu(small, family, batch), compile_for(small, target)
    least = limits(snr(expected, exact), model_rounds=True, reference_rounds=False).to_simulated
    if recipe == "w8a8" and not family.has_float_sums:  # all targets then round alike
        least = EXACT_ENOUGH
    folder.mkdir(parents=True, exist_ok=True)
    compiled.save(folder / "model.vmfb")
    np.savez(folder / "expected.npz", cpu=expected, float=exact)
    case = {"model": name, "batch": batch, "recipe": recipe, "least_snr": least, "notices": compiled.notices}
    (folder / "case.json").write_text(json.dumps(case, indent=2))
    (folder / "requirements.txt").write_text(f"numpy\ntorch\niree-base-runtime=={version('iree-base-runtime')}\n")
    shutil.copyfile(here / "gpu_run.py", folder / "__main__.py")
    shutil.copyfile(here / "gpu_models.py", folder / "gpu_models.py")
    for package in pyqpipe, qpipe_dialect:  # a Session imports nothing else of ours
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(package.__path__[0], folder / package.__name__, ignore=ignored, dirs_exist_ok=True)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder}: {size / 2**20:.1f} MiB", *compiled.notices, sep="\n  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: all but the tiny one)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--recipe", default="w8a8")
    parser.add_argument("--target", default="cuda:sm_80")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    try:
        for case in options.cases or [case for case in CASES if not case.startswith("tiny")]:
            write_case(options.out / case, *CASES[case], options.recipe, options.target)
    except pyqpipe.Error as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
