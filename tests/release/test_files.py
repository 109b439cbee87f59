"""Files that a release stored open whole, and give the answers that they gave then. `write_files.py` made them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyqpipe
from command_line import command
from devices import runs_here
from models import snr
from pyqpipe.compiler import runners
from pyqpipe.session import hardware

RELEASE = Path(__file__).parent / "0.1.0"
SAMPLES, ANSWERS = (dict(np.load(RELEASE / f"{name}.npz")) for name in ("samples", "answers"))
SAME = 50  # dB. Another processor adds floats in another order, which may flip a tie.
on_x86 = pytest.mark.skipif(hardware.machine() != "x86_64", reason="the file is for x86")


def answer(model):
    return pyqpipe.Session(pyqpipe.compile(model)).run(SAMPLES)["y"]


def weights(model):
    return sorted((array.dtype.name, array.tobytes()) for array in model.program.store.values())


@pytest.mark.parametrize("name", ANSWERS)
def test_models(name):
    assert snr(answer(RELEASE / name), ANSWERS[name]) > SAME


def test_a_plan_is_carried_out():
    assert snr(answer(pyqpipe.run_passes(RELEASE / "plan.mlir", "rewrite")), ANSWERS["mixed.mlir"]) > SAME


def test_a_recipe_and_statistics_give_the_same_weights():
    small = pyqpipe.compress(RELEASE / "model.onnx", RELEASE / "mixed.toml", RELEASE / "model.stats")
    assert weights(small) == weights(pyqpipe.load(RELEASE / "mixed.mlir"))


@pytest.mark.parametrize("path", sorted(RELEASE.glob("*.vmfb")), ids=lambda path: path.stem)
def test_compiled_files(path, capfd):
    compiled = pyqpipe.Compiled(path)
    assert compiled.target == path.stem.replace("-", ":", 1)
    assert [spec.name for spec in compiled.signature.inputs] == list(SAMPLES)
    if not runs_here(compiled.target):
        pytest.skip(f"{compiled.target} does not run here")
    assert snr(runners.start(compiled).run(SAMPLES)["y"], ANSWERS["w8a8.mlir"]) > SAME
    # That release's shaders break one of Vulkan's rules. The validation layer may say so, and nothing else.
    reports = re.split("Validation (?:Error|Warning)", capfd.readouterr().out)[1:]
    assert all("NoSignedWrap" in report for report in reports)


@on_x86
def test_outputs(tmp_path):
    command("run", RELEASE / "cpu-x86-64-v2.vmfb", "--input", RELEASE / "samples.npz", "-o", tmp_path / "y.npz")
    assert snr(np.load(tmp_path / "y.npz")["y"], np.load(RELEASE / "outputs.npz")["y"]) > SAME


def test_ranges(tmp_path):
    files = "--ranges", tmp_path / "ranges.json", "-o", tmp_path / "small.mlir"
    command("recalibrate", RELEASE / "w8a8.mlir", "--calibration", RELEASE / "samples.npz", *files)
    old, new = (json.loads((folder / "ranges.json").read_bytes()) for folder in (RELEASE, tmp_path))
    assert (new["format"], list(new["nodes"])) == (old["format"], list(old["nodes"]))
    for node, ranges in old["nodes"].items():
        assert new["nodes"][node] == {key: pytest.approx(value, abs=1e-4) for key, value in ranges.items()}


@on_x86
def test_a_bundle():
    done = subprocess.run([sys.executable, RELEASE / "bundle.pyz"], capture_output=True, text=True)
    assert done.returncode == 0 and "passed" in done.stdout, done.stdout + done.stderr
