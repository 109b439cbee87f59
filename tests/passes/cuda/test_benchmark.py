"""The GPU benchmark's own logic, with the kernels emulated."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from models import Net

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.mark.long
def test_the_folder_runs_by_itself_and_times_only_right_results(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(BENCHMARKS)
    import gpu
    import gpu_run

    def as_onnx(model, example_inputs):  # PyTorch's exporter takes seconds
        net = Net()
        x = net.input("x", example_inputs["x"].shape)
        return net.model(net.MatMul(x, model.layers[0].weight.numpy().T))

    monkeypatch.setattr(gpu, "load", as_onnx)
    gpu.write_case(tmp_path, "tiny", 9, "w8a8", "emulated")
    report = gpu_run.measure(tmp_path, 1)
    assert report["ms"].keys() == {"pyqpipe", "pytorch"} and report["snr"]["pyqpipe"] > 100

    expected = dict(np.load(tmp_path / "expected.npz"))
    expected["cpu"][3] *= 1.2
    np.savez(tmp_path / "expected.npz", **expected)
    without = "import sys, runpy; sys.modules.update(dict.fromkeys(['torch_mlir', 'onnx', 'qpipe_passes']))"
    code = f"{without}; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", code, tmp_path, "--json", tmp_path / "report.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "pyqpipe: WRONG" in done.stdout and "pytorch: not timed" in done.stdout, done.stderr
    assert "ms" not in json.loads((tmp_path / "report.json").read_text())
