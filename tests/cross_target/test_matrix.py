"""Small models by presets by targets. docs/validation.md describes the switches."""

import functools
import os
import tomllib
from pathlib import Path

import pytest

import pyqpipe
from devices import need, runs_here
from pyqpipe.recipe import PRESETS
from small_models import MODELS, samples

TARGETS = {
    "cpu": "cpu",
    "arm": "cpu:arm64-dotprod",
    "vulkan": "vulkan",
    "cuda": "cuda" if runs_here("cuda") else "cuda:sm_80",
}
KNOWN = {name: tomllib.loads((Path(__file__).parent / f"known_failures/{name}.toml").read_text()) for name in TARGETS}

# What `make test` has time for: each model on a GPU. CPUs have tests of their own.
PART = {
    "cpu": ["transformer-w8a8"],
    "arm": [],
    "vulkan": ["residual-w8a8", "depthwise-w4", "embedding-lut4"],
    "cuda": ["transformer-w8a8", "odd_sizes-w4"],
}


def cases():
    for model in MODELS:
        for preset in PRESETS:
            for target in TARGETS:
                known = KNOWN[target].get(f"{model}-{preset}")
                if known or f"{model}-{preset}" in PART[target] or os.environ.get("PYQPIPE_FULL_MATRIX"):
                    failure = pytest.mark.xfail(reason=known, strict=True, raises=(AssertionError, pyqpipe.Error))
                    yield pytest.param(model, preset, target, marks=[failure] if known else [])


@functools.cache
def loaded(name):
    model = MODELS[name]()
    return model, pyqpipe.load(model, check_float=False)


@functools.cache
def compressed(name, preset):
    model, original = loaded(name)
    calibration = samples(model, 16, seed=1) if pyqpipe.Recipe(preset).activations.needs_statistics else None
    return pyqpipe.compress(original, preset, calibration, check=False)


@pytest.mark.parametrize(("name", "preset", "target"), list(cases()))
def test_matrix(name, preset, target):
    need(TARGETS[target])
    (model, original), folder = loaded(name), os.environ.get("PYQPIPE_BUNDLES")
    bundle = folder and Path(folder, f"{name}-{preset}-{target}.pyz")
    # Random weights have many near ties, so top-1 agreement says nothing here.
    options = {"min_agreement": 0} if len(original.signature.outputs[0].shape) < 4 else {}
    data = samples(model, 2, seed=2)
    report = pyqpipe.validate(compressed(name, preset), original, data, TARGETS[target], bundle=bundle, **options)
    (result,) = report.targets
    if runs_here(TARGETS[target]):
        assert result.passed and result.compiler.ops, str(report)
    else:
        assert result.status == "compiled only" and "ptxas assembled" in result.remark, str(report)


def test_the_lists_name_cases():
    names = {f"{model}-{preset}" for model in MODELS for preset in PRESETS}
    for failures in KNOWN.values():
        assert failures.keys() <= names and all(failures.values())
    assert all(names.issuperset(part) for part in PART.values())
