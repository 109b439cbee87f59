"""Several targets in one validation, faults that it must find, and the bundle."""

import json
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

import pyqpipe
from devices import need, runs_here
from pyqpipe import testing
from pyqpipe.compiler import building as compiler
from pyqpipe.session.drivers import VULKAN
from qpipe_dialect.attributes import read, write
from qpipe_passes.graph import kind, node_name
from small_models import tiny

# The bundle has its own copy of what it needs from pyqpipe, and must import nothing else that is installed here.
BARE_MACHINE = """
import runpy, sys
for name in "torch_mlir onnx onnx_ir onnxruntime iree.compiler safetensors rich typer qpipe_passes".split():
    sys.modules[name] = None
sys.argv.pop(0)
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    ours = [module for name, module in sys.modules.items() if module and name.startswith(("pyqpipe", "qpipe"))]
    assert all(".pyz" in module.__file__ for module in ours), ours
"""


def plant(monkeypatch, factor, where):
    """Lowers the node `second` with a wrong input scale."""
    lowered = compiler.lowered

    def wrong(fused, target, **rest):
        if where(fused, target):
            fused = fused.copy()
            (op,) = (op for op in fused.ops() if kind(op) == "qpipe.matmul" and node_name(op) == "second")
            right = read(op, "quantization")
            write(op, "quantization", replace(right, scale=right.scale * factor))
        return lowered(fused, target, **rest)

    monkeypatch.setattr(compiler, "lowered", wrong)


def check(bundle, *arguments):
    return subprocess.run([sys.executable, "-c", BARE_MACHINE, bundle, *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Vulkan's scale is off by 2%."""
    need("vulkan", "cuda")
    bundle = tmp_path_factory.mktemp("bundle") / "check.pyz"
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant(monkeypatch, 1.02, lambda _, target: target.api == "vulkan")
        return pyqpipe.validate(
            tiny().small, tiny().model, tiny().data, ["cpu", "vulkan", "cuda"], bundle=bundle
        ), bundle


def test_a_wrong_scale_on_one_target_fails_and_names_the_node(planted):
    report, _ = planted
    cpu, vulkan, _ = report.targets
    assert cpu.passed and not report.passed and vulkan.status == "FAILED"
    assert vulkan.compression.passed  # only the check of each op can see so small a fault
    assert [check.node for check in vulkan.compiler.ops if not check.passed] == ["second"]
    assert "the first to diverge is second" in str(report)


def test_one_table_compares_all(planted):
    report, _ = planted
    lines = str(report).splitlines()
    start = next(number for number, line in enumerate(lines) if line.startswith("dB against"))
    head, *rows = (line.split() for line in lines[start : start + 4])
    assert head[2:6] == ["float", "simulated", rows[0][0], rows[1][0]]
    assert [row[0] for row in rows] == [each.target for each in report.targets]
    assert rows[0][4] == rows[1][3] == f"{report.agreements[0].snr:.1f}"


@pytest.mark.skipif(runs_here("cuda"), reason="CUDA runs here")
def test_a_target_that_was_only_compiled_has_not_passed(planted):
    cuda = json.loads(json.dumps(planted[0].to_dict()))["targets"][2]
    assert (cuda["status"], cuda["passed"]) == ("compiled only", False)
    assert check(planted[1], "--target", "cuda").returncode == 1


def test_the_bundle_needs_only_numpy_and_the_runtime(planted):
    result = check(planted[1], "--target", "cpu")
    assert (result.returncode, result.stderr) == (0, "") and "passed" in result.stdout


def test_a_damaged_bundle_is_refused(planted, tmp_path):
    with zipfile.ZipFile(planted[1]) as whole, zipfile.ZipFile(tmp_path / "part.pyz", "w") as part:
        for name in whole.namelist():
            if not name.startswith("calls/1/"):
                part.writestr(name, whole.read(name))
    result = check(tmp_path / "part.pyz")
    assert result.returncode == 2 and "not a whole bundle" in result.stderr


@pytest.mark.long
def test_a_fault_that_extra_outputs_hide_is_found_end_to_end(monkeypatch, tmp_path):
    def is_whole_and_quantized(fused, _):
        return len(fused.terminator.operands) == 1 and any(kind(op) == "qpipe.quantize" for op in fused.ops())

    model, bundle = tiny(), tmp_path / "check.pyz"
    plant(monkeypatch, 1.2, is_whole_and_quantized)
    with pytest.raises(AssertionError, match="no op diverges by itself"):
        testing.assert_valid(model.small, model.model, model.data, bundle=bundle)
    result = check(bundle)
    assert result.returncode == 1 and "FAILED" in result.stdout

    monkeypatch.undo()
    pyqpipe.compile(model.small).save(tmp_path / "mended.vmfb")
    assert check(bundle, "--file", tmp_path / "mended.vmfb").returncode == 0


def test_the_helper_skips_or_fails_what_cannot_run(monkeypatch):
    model = tiny()
    compiled = pyqpipe.compile(model.small, "vulkan:generic")
    monkeypatch.setattr(VULKAN, "gpu", None)
    with pytest.raises(pytest.skip.Exception, match="compiled only, since there is no vulkan device"):
        testing.assert_valid(compiled, model.model, model.data)
    with pytest.raises(AssertionError, match="Nothing ran"):
        testing.assert_valid(compiled, model.model, model.data, must_run=True)
