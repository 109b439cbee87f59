"""What stock IREE gets wrong on GPUs, and our lowering avoids. docs/targets.md lists these.

Most are right on lavapipe either way, so the tests also look at the code that is made.
"""

import functools
import re

import numpy as np
import pytest

import pyqpipe
from conformance.judging import RIGHT, judge
from conformance.random_graphs.generate import generate
from devices import need
from models import Net, random_inputs, run_onnx
from programs import Cases
from pyqpipe.compiler import building as compiler
from pyqpipe.compiler import ptx
from pyqpipe.compiler.targets import find_target
from pyqpipe.session.drivers import VULKAN
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Quantization, Step
from qpipe_passes import pipeline
from qpipe_passes.graph import kind
from small_models import residual, tiny

SPIR_V = (0x07230203).to_bytes(4, "little")


def lowered(model, target):
    """The kinds of the ops that IREE gets, and their text."""
    with ir_context():
        program = compiler.lowered(pipeline.run(pyqpipe.load(model).program, "fuse"), find_target(target))
        program = pipeline.run(program, "lower-onnx")
        return {kind(op) for op in program.all_ops()}, program.module.get_asm(print_generic_op_form=True)


def pools():
    net = Net()
    x = net.input("x", [1, 3, 8, 7])
    padded = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 0]}
    return net.model(
        net.MaxPool(x, **padded),
        net.AveragePool(x, **padded),
        net.AveragePool(x, **padded, count_include_pad=1, ceil_mode=1),
        net.GlobalAveragePool(x),
        net.GlobalMaxPool(x),
        net.MaxPool(x, **padded, outputs=2)[0],
    )


@pytest.mark.parametrize("target", ["vulkan:nvidia", "cuda:sm_80-portable"])
@pytest.mark.parametrize("make", [residual, pools])
def test_no_pool_or_convolution_is_left_to_iree(make, target):
    kinds, _ = lowered(make(), target)
    assert "linalg.generic" in kinds and not [name for name in kinds if re.search("pool|conv$", name, re.I)]


def test_a_max_pool_accumulates_nothing():
    net = Net()
    model = net.model(net.MaxPool(net.input("x", [1, 4, 9, 9]), kernel_shape=[3, 3], pads=[1] * 4))
    _, text = lowered(model, "vulkan:generic")
    assert text.count("tensor.extract") == 9 and "reduction" not in text


def test_pools_are_right():
    need("vulkan")
    model = pools()
    (inputs,) = random_inputs(model, 1)
    actual = pyqpipe.Session(pyqpipe.compile(model, "vulkan")).run(inputs)
    for name, expected in run_onnx(model, inputs).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-6, err_msg=name)


def test_what_vulkan_drivers_simplify_or_lack():
    """They drop a rounding that is spelled `(x + c) - c`, and phones have no 64-bit integers."""
    need("vulkan:generic")
    with ir_context(), Cases() as cases:
        rounding = Step("round", quantization=Quantization("int8", 0.25, 3))
        for step in rounding, Step("gelu"), Step("sigmoid"):
            cases.add(step.kind, cases.contraction(cases.input((40, 1)), cases.weight(np.float32([[2]])), [step]))
    actual = pyqpipe.Session(compiler.build(cases.program, find_target("vulkan:generic"))).run(cases.inputs)
    for name, expected in cases.expected().items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-5, err_msg=name)

    net = Net()
    compiled = pyqpipe.compile(net.model(net.Cast(net.input("mask", [128], np.int64), to=1)), "vulkan:generic")
    (result,) = pyqpipe.Session(compiled).run({"mask": np.array([0, -1, 70000, 1] * 32)}).values()
    assert result.tolist() == [0, -1, 70000, 1] * 32 and "in 32 bits" in compiled.notices[0]


def test_a_widened_integer_compares_with_constants():
    """IREE narrows the comparison by itself, unless the cast has several readers."""
    need("vulkan:generic64")
    net, values = Net(), [-(2**31), -4, 0, 2, 3, 4, 2**31 - 1, 7]
    wide, three = net.Cast(net.input("lengths", [8], np.int32), to=7), np.array(3)
    model = net.model(
        net.Less(three, wide), net.Less(wide, three), net.GreaterOrEqual(wide, three), net.Min(wide, three)
    )
    inputs = {"lengths": np.int32(values)}
    actual = pyqpipe.Session(pyqpipe.compile(model, "vulkan:generic64")).run(inputs)
    for name, expected in run_onnx(model, inputs).items():
        np.testing.assert_array_equal(actual[name], expected, name)


@functools.cache
def shortcut():
    """IREE picks the faulty kind of reduction for a shortcut only inside ResNet-50, but for a long sum anywhere."""
    net = Net()
    strided = net.Conv(net.input("x", [1, 512, 2, 2]), net.weight(64, 512, 1, 1), strides=[2, 2])
    return pyqpipe.compile(net.model(strided, net.ReduceSum(net.input("y", [8, 2048]), [1])), "cuda:sm_90-portable")


def test_iree_makes_no_reduction_across_a_warp():
    code = b"".join(ptx.modules(shortcut()))
    assert b".entry" in code and b"shfl.sync" not in code


def test_an_architecture_that_iree_lacks_takes_earlier_ptx():
    need("cuda")
    assert b".target sm_80" in ptx.modules(shortcut())[0]
    assert ptx.assemble(shortcut()) == "ptxas assembled its PTX for sm_90"


@pytest.mark.parametrize(
    ("asked", "taken"), [(75, 75), (80, 80), (86, 86), (89, 89), (90, 80), (100, 80), (103, 80), (120, 120), (130, 120)]
)
def test_every_architecture_from_75_on(asked, taken):
    assert f"--iree-cuda-target=sm_{taken}" in find_target(f"cuda:sm_{asked}").flags


def test_float16_uses_no_matrix_instructions_on_nvidias_vulkan():
    net = Net()
    model = net.model(net.MatMul(*(net.input(name, [64, 64], np.float16) for name in "xy")))
    compiled = pyqpipe.compile(model, "vulkan:nvidia")
    code = compiled.path.read_bytes()
    assert SPIR_V in code and b"SPV_KHR_cooperative_matrix" not in code


def test_fixed_scales_need_no_division_and_no_rounding_instruction():
    _, text = lowered(tiny().small, "vulkan:generic")
    assert "xi8>" in text and not re.search(r"arith\.divf|math\.round|onnx\.(Deq|Q)uantizeLinear", text)


@pytest.mark.parametrize("preset", ["w4", "lut4"])
def test_bit_fields_come_from_words_behind_a_barrier(preset):
    _, text = lowered(pyqpipe.compress(residual(), preset), "vulkan:generic-portable")
    assert "util.optimization_barrier" in text and "xi32>" in text and not re.search(r"x[su]?i4>", text)


def test_with_no_device_the_models_types_choose_the_variant(monkeypatch):
    monkeypatch.setattr(VULKAN, "gpu", None)
    for dtype, variant in (np.float16, "generic"), (np.int64, "generic64"), (np.float64, "generic64"):
        net = Net()
        model = pyqpipe.load(net.model(net.Neg(net.input("x", [4], dtype))))
        assert compiler.target_for(model, "vulkan").variant == variant
    assert "storage = b64|b32|b16|b8" in find_target("vulkan").flags[0]


@pytest.mark.parametrize(
    ("device", "variant"),
    [("NVIDIA H100", "nvidia"), ("llvmpipe (LLVM 15, 256 bits)", "llvmpipe"), ("Adreno (TM) 740", "generic")],
)
def test_the_device_chooses_the_variant(device, variant, monkeypatch):
    monkeypatch.setattr(VULKAN, "gpu", {"name": device})
    assert find_target("vulkan").variant == variant


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vulcan", "vulkan"),
        ("cuda:sm_70", "too old"),
        ("cpu:x86-64-v3+arm64", "Only x86"),
        ("cpu:avx512", "avx512-vnni"),
    ],
)
def test_bad_targets(name, message):
    with pytest.raises(pyqpipe.Error, match=message):
        find_target(name)


def test_widened_operands_of_a_batch_of_products_are_right_on_vulkan():
    need("vulkan:generic")
    net, rng = Net(), np.random.default_rng(0)
    inputs = {
        "a": rng.integers(0, 9, (2, 2, 4)).astype(np.float16),
        "b": rng.integers(0, 9, (2, 4, 3)).astype(np.float16),
    }
    a, b = (net.input(name, each.shape, each.dtype) for name, each in inputs.items())
    model = net.model(net.MatMul(a, b), net.MatMul(net.Cast(a, to=1), net.Cast(b, to=1)))
    for result in pyqpipe.Session(pyqpipe.compile(model, "vulkan:generic")).run(inputs).values():
        np.testing.assert_array_equal(result, inputs["a"] @ inputs["b"])


def test_a_sum_over_a_leading_axis_is_broadcast_rightly_on_vulkan():
    need("vulkan:generic")
    net = Net()
    x, y, z = (net.input(name, [7, 100]) for name in "xyz")
    by_product = net.Div(y, net.MatMul(net.input("v", [1, 7]), y))
    model = net.model(net.Softmax(x, axis=0), by_product, net.Div(z, net.Einsum(z, z, equation="ij,ij->j")))
    inputs = {name: abs(array) for name, array in random_inputs(model, 1)[0].items()}
    actual = pyqpipe.Session(pyqpipe.compile(model, "vulkan:generic")).run(inputs)
    for name, expected in run_onnx(model, inputs).items():
        np.testing.assert_allclose(actual[name], expected, 1e-5, err_msg=name)


@pytest.mark.long
def test_branches_of_free_sizes_keep_to_their_own_memory_on_vulkan():
    need("vulkan")
    case = generate(3011).case()  # Compress, Einsum, Add and GridSample, side by side
    assert judge([case], "vulkan")[case.name].kind == RIGHT


def test_a_column_is_copied_on_vulkan_too():
    need("vulkan:generic")
    net, x = Net(), np.arange(15, dtype=np.float32).reshape(5, 3)
    model = net.model(net.Gather(net.input("x", [5, "columns"]), np.int32(0), axis=1))
    compiled = pyqpipe.compile(model, "vulkan:generic")
    assert not compiled.notices
    np.testing.assert_array_equal(*pyqpipe.Session(compiled).run({"x": x}).values(), x[:, 0])
