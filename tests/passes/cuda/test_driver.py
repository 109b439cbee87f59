"""Files for CUDA, as IREE and LLVM have compiled them, in IREE's runtime on the mock of NVIDIA's driver."""

import functools
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mock_cuda
import pyqpipe
from conformance.random_graphs.generate import generate
from devices import missing
from gpu_cases import BUILDERS, forced_tilings, program_of, tolerance
from mock_cuda.ptx import Kernel
from models import Net
from pyqpipe.compiler import build
from pyqpipe.compiler.targets import find_target


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("gcc"):
        missing("the mock of CUDA's driver needs Linux and gcc")
    environment = mock_cuda.environment(tmp_path_factory.mktemp("mock"))

    def check(name, compiled, *arguments):
        command = [sys.executable, "-m", "mock_cuda.checks", name, compiled.path, *arguments]
        options = {"env": environment, "cwd": mock_cuda.HERE.parent, "capture_output": True, "text": True}
        done = subprocess.run(command, timeout=300, **options)
        assert done.returncode == 0, done.stderr

    return check


@pytest.fixture
def answers(check, tmp_path):
    def answers(compiled, inputs):
        np.savez(tmp_path / "inputs.npz", **inputs)
        check("answers", compiled, tmp_path / "inputs.npz", tmp_path / "results.npz")
        return dict(np.load(tmp_path / "results.npz"))

    return answers


@functools.cache
def free_sizes():
    net = Net()
    x = net.input("x", ["rows", "columns", 2])
    model = net.model(net.Neg(net.Transpose(x, perm=[1, 0, 2])), net.ReduceSum(x, [0], keepdims=0, name="sums"))
    return pyqpipe.compile(model, "cuda:sm_80")


@pytest.mark.parametrize(
    ("text", "bits"), [("0xbbb3U", 0xBBB3), ("0xBBB3", 0xBBB3), ("-1", 2**64 - 1), ("0f3f800000", 0x3F800000)]
)
def test_the_mock_reads_numbers(text, bits):
    assert int(Kernel("k", "", {}).raw(text).removesuffix("ull"), 0) == bits


def test_sizes_memory_and_threads_keep_to_the_rules(check):
    check("serving", free_sizes())


@pytest.mark.long
@pytest.mark.parametrize("moment", ["1", "2"], ids=["at_once", "at_the_wait"])
def test_a_fault_is_an_error_and_the_process_ends(check, moment):
    check("fault", free_sizes(), moment)


@pytest.mark.long
@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_75"])
def test_the_kernels_ptx(answers, target):
    cases = program_of(BUILDERS, BUILDERS if target == "cuda:sm_80" else ["padded_in_words", "float16"])
    with forced_tilings():
        actual = answers(build(cases.program, find_target(target)), cases.inputs)
    for name, expected in cases.run("portable", 1).items():
        np.testing.assert_allclose(actual[name], expected, 0, tolerance(name), err_msg=name, strict=True)


@pytest.mark.long
def test_what_was_silently_wrong_on_vulkan(answers):
    net, rng = Net(), np.random.default_rng(0)
    a, b = (rng.integers(0, 9, shape).astype(np.float16) for shape in ((2, 2, 4), (2, 4, 3)))
    names = net.input("a", a.shape, a.dtype), net.input("b", b.shape, b.dtype)
    model = net.model(net.MatMul(*names), net.MatMul(*(net.Cast(name, to=1) for name in names)))
    for result in answers(pyqpipe.compile(model, "cuda:sm_80"), {"a": a, "b": b}).values():
        np.testing.assert_array_equal(result, a @ b)

    case = generate(3011).case()  # branches of free sizes, which overwrote each other through indirect command buffers
    compiled = pyqpipe.compile(case.model, "cuda:sm_80")
    assert case.check([list(answers(compiled, feed).values()) for feed in case.feeds]).kind == "right"
