"""Bad input gives one short message with its cause and remedy, exit code 2, and no output."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from command_line import command
from models import Net
from pyqpipe.compiler import iree_compile
from small_models import tiny

GOOD = np.ones((8, 64), np.float32)
MAKERS = {"compress": "out.mlir", "compile": "out.vmfb", "calibrate": "out.stats"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(tiny().model, "model.onnx")
    np.savez("data.npz", x=GOOD)
    return tmp_path


def arguments(name):
    if name == "validate":
        return name, "model.onnx", "--reference", "model.onnx", "--data", "data.npz", "--bundle", "out.pyz"
    recipe = () if name == "calibrate" else ("--recipe", "w8a8")
    return name, "model.onnx", *recipe, "--calibration", "data.npz", "-o", MAKERS[name]


@pytest.fixture
def refused(folder, capfd):
    def check(arguments, *words):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        code, out, err = command(*arguments)
        assert (code, out) == (2, "") and capfd.readouterr() == ("", "")
        assert err.startswith("Error: ") and err.count("\n") == 1 and len(err) < 400
        assert err.count(". ") >= 1, "it gives no remedy"
        assert all(word in err for word in words), err
        assert {path: path.read_bytes() for path in folder.iterdir()} == before

    return check


@pytest.mark.parametrize("name", [*MAKERS, "validate"])
class TestEachCommand:
    def test_a_missing_model(self, name, folder, refused):
        (folder / "model.onnx").unlink()
        refused(arguments(name), "model.onnx")

    @pytest.mark.parametrize("size", [0, 10, 20_000])
    def test_a_truncated_model(self, name, size, folder, refused):
        (folder / "model.onnx").write_bytes(tiny().model.SerializeToString()[:size])
        refused(arguments(name), "model.onnx")

    @pytest.mark.parametrize(
        ("arrays", "words"),
        [
            ({"y": GOOD, "z": GOOD}, ["no input", "x."]),
            ({"x": GOOD[:, :63]}, ["'x'", "63", "64"]),
            ({"x": GOOD.astype(np.complex64)}, ["'x'", "complex64", "float32"]),
            ({"x": GOOD.astype(str)}, ["'x'", "float32"]),
            ({"x": np.where(np.arange(8)[:, None] == 5, np.nan, GOOD)}, ["'x'", "sample 5", "NaN"]),
            ({"x": GOOD[:0]}, ["no samples"]),
        ],
        ids=["name", "shape", "complex", "text", "nan", "none"],
    )
    def test_bad_samples(self, name, arrays, words, refused):
        np.savez("data.npz", **arrays)
        refused(arguments(name), "data.npz", *words)

    def test_a_crash_of_the_compiler(self, name, tmp_path_factory, monkeypatch, refused):
        tool = tmp_path_factory.mktemp("tools") / "iree-compile"
        tool.write_text('#!/bin/sh\necho half > "$3"\nseq 100000\nulimit -c 0\nkill -SEGV $$\n')
        tool.chmod(0o755)
        monkeypatch.setattr(iree_compile, "find_tool", lambda _: str(tool))
        refused(arguments(name), "iree-compile crashed", "Segmentation fault")


def test_a_recipe_that_needs_samples_says_so(refused):
    refused(("compile", "model.onnx", "--recipe", "w8a8", "-o", "out.vmfb"), "--calibration")


def test_an_op_of_another_domain(refused):
    net = Net()
    y = net.Mystery(net.input("x", [1, 4]), name="odd", domain="com.example")
    onnx.save(net.model(y), "model.onnx")
    refused(("compile", "model.onnx", "-o", "out.vmfb"), "Mystery", "odd")


def test_an_op_that_cannot_be_compiled_leaves_an_older_output_alone(folder, refused):
    net = Net()
    y = net.Gelu(net.input("x", [2, 3]), approximate="fast", name="odd")
    onnx.save(net.model(y), "model.onnx")
    (folder / "out.vmfb").write_text("older")
    refused(("compile", "model.onnx", "-o", "out.vmfb"), "Gelu", "odd")


def test_an_output_never_replaces_an_input(refused):
    refused(("compress", "model.onnx", "--recipe", "w8", "-o", "model.onnx"), "overwrite")


def test_a_wrong_target_is_refused_before_any_work(refused):
    refused(("compile", "absent.onnx", "--target", "vulcan", "-o", "out.vmfb"), "vulcan", "vulkan")


def test_the_real_process_exits_with_2():
    arguments = sys.executable, "-m", "pyqpipe", "run", "model.onnx", "--input", "data.npz", "-o", "out.npz"
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_targets_says_where_each_runs_or_why_not():
    listing = json.loads(command("targets", "--json").out)
    places = {each["name"]: each for each in listing["targets"]}
    assert all(bool(each["device"]) != bool(each["obstacle"]) for each in places.values())
    assert places[listing["defaults"]["cpu"]]["device"] == "this processor"
    assert all(name in command("targets").out for name in places)
