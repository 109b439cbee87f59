"""The GPU bundle on Vulkan, with one kernel and a small network."""

import json
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from devices import need

pytestmark = pytest.mark.long

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TARGET, KERNEL = "vulkan:generic64", "kernel-layer_norm_odd"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    need(TARGET)
    nn = pytest.importorskip("torch").nn
    with pytest.MonkeyPatch.context() as patches:
        patches.syspath_prepend(BENCHMARKS)
        import gpu
        from gpu_bundle.networks import NETWORKS, Network

        def make():
            return nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 40))

        def draw(rng):
            return {"input": np.float32(rng.standard_normal((3, 64)))}

        small = Network(make, draw, (4,), NETWORKS["resnet50"].recipe, is_exact=True, portable_batch=4)
        patches.setitem(NETWORKS, "small", small)
        patches.setattr(gpu.gpu_cases, "BUILDERS", {"layer_norm_odd": gpu.gpu_cases.BUILDERS["layer_norm_odd"]})
        gpu.write_bundle(folder := tmp_path_factory.mktemp("bundle"), gpu.writers([KERNEL, "small-4"]), [TARGET])
    for package in "torch_mlir", "onnx", "onnxruntime", "qpipe_passes", "rich":  # the other machine lacks them
        (folder / f"{package}.py").write_text("raise ImportError")
    return folder


@pytest.fixture
def bundle(written, tmp_path):
    return shutil.copytree(written, tmp_path / "bundle")


def run(bundle, *arguments):
    command = [sys.executable, bundle, "--target", "vulkan", "--json", bundle / "report.json", *arguments]
    done = subprocess.run(
        command, cwd=bundle.parent, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True
    )
    assert not done.stderr
    rows = json.loads((bundle / "report.json").read_text())
    return done.returncode, {(row["case"], row["target"]): row for row in rows}


def change(path, names, how):
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {name: how(arrays[name]) for name in names or arrays})


def test_right_answers_are_timed(bundle):
    code, rows = run(bundle, "--ops")
    assert code == 0 and [row["result"] for row in rows.values()] == ["right"] * 3
    assert rows["small-4", TARGET]["ms"] > 0 and rows["small-4", TARGET]["probe"]["result"] == "right"


def test_a_wrong_answer_names_its_first_wrong_op_and_has_no_time(bundle):
    network = bundle / "cases/small-4"
    cuts = json.loads((network / "case.json").read_text())["cuts"]
    change(network / "sketches.npz", list(cuts)[-2:], lambda array: array * np.float32([[1], [1], [1.01]]))
    change(network / "expected.npz", (), lambda array: array * np.float32([[1], [1], [1.01]]))
    change(bundle / "cases" / KERNEL / "expected.npz", (), lambda array: array + 1e-4)
    code, rows = run(bundle)
    assert code == 1 and [row["result"] for row in rows.values()] == ["WRONG"] * 3
    assert rows[KERNEL, TARGET]["detail"].startswith("layer_norm_odd: 35 of 35 differ")
    assert f"the first wrong op is {list(cuts.values())[-2][0]!r}" in rows["small-4", TARGET]["detail"]
    assert not any(row.get("ms") for row in rows.values())


def test_a_case_that_fails_or_hangs_stops_no_other(bundle):
    (bundle / "cases/small-4/vulkan-generic64.vmfb.xz").write_bytes(lzma.compress(b"no model"))
    (stuck := bundle / "cases" / KERNEL / "inputs.npz").unlink()
    os.mkfifo(stuck)  # reading it never ends
    code, rows = run(bundle, KERNEL, "--seconds", "2")
    assert code == 1 and "did not end in 2 s" in rows[KERNEL, TARGET]["detail"]
    code, rows = run(bundle, "small-*")
    assert code == 1 and [row["result"] for row in rows.values()] == ["FAILED", "right"]


def test_a_runtime_for_another_python_is_named_before_any_case_runs(bundle):
    (bundle / "wheels").mkdir()
    (bundle / f"wheels/iree_base_runtime-3.14.0-cp3{sys.version_info.minor + 1}-abi3-linux_x86_64.whl").touch()
    done = subprocess.run([sys.executable, bundle], capture_output=True, text=True)
    assert done.returncode == 2 and f"GPU_PYTHON=3.{sys.version_info.minor}" in done.stderr and not done.stdout
