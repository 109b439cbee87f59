"""The Vulkan kernels on a device, against the CPU's portable lowering. Contractions must be right bit for bit."""

import numpy as np
import pytest

from devices import need
from gpu_cases import BUILDERS, INEXACT, forced_tilings, program_of
from pyqpipe import Session
from pyqpipe.compiler import build
from pyqpipe.compiler.targets import find_target
from qpipe_passes import pipeline
from qpipe_passes.lower.lower import Lower
from vulkan_checks import assert_valid_spirv

QUICK = ["few_rows_zero_points", "grouped_zero_points", "layer_norm_odd"]


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("vulkan:generic", QUICK),
        pytest.param("vulkan:generic", [name for name in BUILDERS if name not in QUICK], marks=pytest.mark.long),
        pytest.param("vulkan", list(BUILDERS), marks=pytest.mark.long),
    ],
)
def test_kernels(target, names):
    need(target)
    cases = program_of(BUILDERS, names)
    with forced_tilings():
        compiled = build(cases.program, find_target(target))
    slow = {notice.partition(":")[0] for notice in compiled.notices if not notice.startswith("vulkan:")}
    assert slow == {"four_bit_integers"} & set(names)
    assert_valid_spirv(compiled)
    actual = Session(compiled).run(cases.inputs)
    for name, expected in cases.run("portable", 1).items():
        np.testing.assert_allclose(actual[name], expected, 0, 3e-6 * (name in INEXACT), err_msg=name, strict=True)


@pytest.mark.parametrize("kernels", ["vulkan-small", "sm_80"])
def test_a_tied_weight_has_one_copy(kernels):
    for name, arrays in {"tied": 3, "tied_table": 4, "tied_floats": 1}.items():
        lowered = pipeline.run(program_of(BUILDERS, [name]).program, Lower(kernels))
        assert len(list(lowered.store)) == arrays and not lowered.notices


def test_integer_products_use_the_instruction_and_no_subgroups():
    text = str(pipeline.run(program_of(BUILDERS, QUICK).program, Lower("vulkan-large")).module)
    assert "spirv.SDot" in text and "subgroup" not in text.lower()


@pytest.mark.parametrize("name", ["vulkan:portable", "vulkan:generic-portable"])
def test_the_portable_variant_has_no_generated_kernel(name):
    target = find_target(name)
    assert target.isa == "portable" and find_target(target.name) == target
