"""Single integer ops give the same codes on every target, and files hold or refuse the right processors."""

import functools
import shutil
import subprocess

import numpy as np
import pytest

import pyqpipe
from devices import missing, need, runs_here
from models import Net
from programs import Cases, window
from pyqpipe import Error, Session
from pyqpipe.compiler import build
from pyqpipe.compiler.emulator import Emulator
from pyqpipe.compiler.runners import start
from pyqpipe.compiler.targets import find_target
from pyqpipe.session import hardware
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Quantization, Step

X86 = ["x86-64-v2", "x86-64-v3", "x86-64-v4", "avx-vnni", "avx512-vnni"]
ALL_X86 = "cpu:" + "+".join(X86)
on_x86 = pytest.mark.skipif(hardware.machine() != "x86_64", reason="this processor is not x86")


def to_codes(dtype, scale, zero_point):
    return Step("quantize", quantization=Quantization(dtype, scale, zero_point))


@functools.cache
def program():
    with ir_context(), Cases() as cases:
        weight = cases.affine(cases.random((70, 37), np.int8), [0, 1])
        steps, coding = (Step("add"), to_codes("uint8", 0.125, 100)), Quantization("uint8", 0.01, 200)
        cases.add("matmul", cases.contraction(cases.input((40, 70), np.uint8), weight, steps, coding))

        weight = cases.affine(cases.random((9, 5, 3, 3), np.int8) >> 4, [1, 0, 0, 0], bits=4)
        steps, coding = (Step("add"), to_codes("int8", 0.03125, -3)), Quantization("int8", 0.03, 7)
        source = cases.input((1, 9, 9, 5), np.int8)
        cases.add("conv", cases.contraction(source, weight, steps, coding, window((3, 3), 2, 1, 1)))
    return cases


@functools.cache
def compiled(target):
    return build(program().program, find_target(target))


def assert_same_codes(outputs):
    for name, expected in program().expected().items():
        assert len(np.unique(expected)) > 60
        np.testing.assert_array_equal(outputs[name], expected, strict=True)


@pytest.mark.parametrize("target", ["cpu", "cpu:arm64-dotprod", "cpu:arm64", "vulkan:generic", "cuda"])
def test_same_codes(target):
    if target == "cuda" and not runs_here(target):
        pytest.skip("there is no CUDA device")
    need(target)
    assert_same_codes(start(compiled(target)).run(program().inputs))


@on_x86
@pytest.mark.long
def test_a_file_of_several_variants_picks_the_best():
    session = Session(compiled(ALL_X86))
    assert session.variant == find_target("cpu").name
    assert_same_codes(session.run(program().inputs))


def run_on(processor, file, function, folder):
    """Stock `iree-run-module`, on an emulated x86 processor."""
    if not shutil.which("qemu-x86_64"):
        missing("qemu-x86_64 is not installed: apt-get install qemu-user")
    command = ["qemu-x86_64", "-cpu", processor, hardware.runtime_tool("iree-run-module"), "--device=local-sync"]
    command += [f"--module={file.path}", f"--function={function}"]
    if function == "main":
        for name, array in program().inputs.items():
            np.save(folder / name, array)
            command.append(f"--input=@{name}.npy")
        command += [f"--output=@{name}.npy" for name in program().names]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@on_x86
@pytest.mark.parametrize(("processor", "variant"), [("Nehalem", "x86-64-v2"), ("Haswell", "x86-64-v3")])
def test_older_processors_take_their_own_variant(processor, variant, tmp_path):
    assert f"i32={X86.index(variant)}" in run_on(processor, compiled(ALL_X86), "variant", tmp_path).stdout
    assert run_on(processor, compiled(ALL_X86), "main", tmp_path).returncode == 0
    types = {spec.name: spec.dtype for spec in compiled(ALL_X86).signature.outputs}
    assert_same_codes({name: np.load(tmp_path / f"{name}.npy").astype(dtype) for name, dtype in types.items()})


@on_x86
@pytest.mark.parametrize(("processor", "feature"), [("Nehalem", "avx"), ("Haswell", "avxvnni")])
def test_a_missing_feature_is_named_at_load(processor, feature, tmp_path):
    result = run_on(processor, compiled("cpu:avx-vnni"), "main", tmp_path)
    assert result.returncode > 0 and f"needs a processor with {feature};" in result.stderr.replace("\n", ";")


@on_x86
def test_arm_files_are_refused_elsewhere():
    need("cpu:arm64-dotprod")
    with pytest.raises(Error, match="this processor is x86_64"):
        Session(compiled("cpu:arm64-dotprod"))
    with pytest.raises(Error, match="needs a processor with dotprod"):
        Emulator(compiled("cpu:arm64-dotprod"), "cortex-a53").run(program().inputs)


def test_a_model_with_no_kernel_passes_the_guard():
    """In a process of its own, since the runtime learns of the processor from any file that it loads."""
    net = Net()
    file = pyqpipe.compile(net.model(net.Identity(net.input("x", [2]))))
    command = [hardware.runtime_tool("iree-run-module"), f"--module={file.path}", "--input=2xf32=3", "--function=main"]
    assert "2xf32=3 3" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.long
def test_another_width_of_subgroups_is_refused():
    need("vulkan:llvmpipe")
    with pytest.raises(Error, match="needs a GPU with subgroups of 32"):
        Session(compiled("vulkan:nvidia"))
