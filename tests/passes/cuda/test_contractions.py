"""The CUDA contractions, emulated, against the portable lowering bit for bit, and through ptxas."""

import functools
import os

import numpy as np
import pytest

from cuda_checks import emulated, spills
from devices import runs_here
from gpu_cases import CONTRACTIONS, forced_tilings, program_of
from pyqpipe import Session
from pyqpipe.compiler import build, ptx
from pyqpipe.compiler.targets import find_target

ON_TURING = ["padded_in_words", "float16"]
PART = [*ON_TURING, "float32", "four_bit_integers", "four_bit_any_rows", "depthwise"]  # `make test-matrix` runs all
ON_AMPERE = list(CONTRACTIONS) if os.environ.get("PYQPIPE_FULL_MATRIX") else PART
DECODED_FIRST = {"four_bit_integers"}


@pytest.fixture(scope="module", autouse=True)
def large_tilings():
    with forced_tilings():
        yield


@functools.cache
def cases_for(architecture):
    return program_of(CONTRACTIONS, ON_AMPERE if architecture == "sm_80" else ON_TURING)


@functools.cache
def portable():
    return cases_for("sm_80").run("portable")


@functools.cache
def results(architecture):
    cases = cases_for(architecture)
    return Session(emulated(cases.program, architecture), 1).run(cases.inputs)


@functools.cache
def for_gpu(architecture):
    return build(cases_for(architecture).program, find_target(f"cuda:{architecture}"))


@pytest.mark.parametrize(
    ("architecture", "name"), [*(("sm_80", n) for n in ON_AMPERE), *(("sm_75", n) for n in ON_TURING)]
)
def test_kernel_equals_the_portable_lowering(architecture, name):
    assert len(np.unique(portable()[name])) > min(portable()[name].size // 2, 30)
    np.testing.assert_array_equal(results(architecture)[name], portable()[name], strict=True)


@pytest.mark.parametrize(
    ("architecture", "instructions"),
    [
        (
            "sm_80",
            [
                "m16n8k32.row.col.s32.u8.s8",
                "m16n8k16.row.col.f32.f16.f16.f32",
                "m16n8k8.row.col.f32.tf32",
                "cp.async.cg",
            ],
        ),
        ("sm_75", ["m8n8k16.row.col.s32.u8.s8", "m16n8k8.row.col.f32.f16.f16.f32"]),
    ],
)
def test_ptx_uses_the_tensor_cores_and_spills_nothing(architecture, instructions, tmp_path):
    code = b"".join(ptx.modules(for_gpu(architecture))).decode()
    assert [each for each in instructions if each not in code] == []
    assert list(spills(for_gpu(architecture), tmp_path).values()) == [0] * len(cases_for(architecture).names)


def test_each_slow_path_is_reported():
    assert {notice.partition(":")[0] for notice in for_gpu("sm_80").notices} == DECODED_FIRST


@pytest.mark.parametrize("architecture", ["sm_80", "sm_75"])
def test_on_a_gpu(architecture):
    if not runs_here(f"cuda:{architecture}"):
        pytest.skip(f"there is no GPU for {architecture}")
    for name, actual in Session(for_gpu(architecture)).run(cases_for(architecture).inputs).items():
        np.testing.assert_array_equal(actual, portable()[name], name, strict=True)
