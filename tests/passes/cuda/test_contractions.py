"""The CUDA contractions, emulated, against the portable lowering bit for bit, and through ptxas.

Float cases hold numbers with few bits, so that their sums are exact in any order.
"""

import functools

import numpy as np
import pytest

from cuda_checks import emulated, spills
from devices import runs_here
from programs import Cases, window, windowed
from pyqpipe import Session
from pyqpipe.compiler import build, ptx
from pyqpipe.compiler.targets import find_target
from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute
from qpipe_dialect.blocks import block_counts
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Quantization, Step
from qpipe_dialect.tensors import shape_of, tensor_type
from qpipe_dialect.weight_ops import Cast
from qpipe_passes.graph import onnx_op
from qpipe_passes.lower.cuda import tiling
from qpipe_passes.lower.cuda.tiling import Tiling

TO_CODES = (Step("add"), Step("quantize", quantization=Quantization("uint8", 0.25, 100)))
RESIDUAL = (
    Step("add"),
    Step("add_residual", quantization=Quantization("int8", 0.03, -7)),
    Step("relu"),
    Step("quantize", quantization=Quantization("int8", 0.25, -100)),
)
FLOATS = (Step("add"), Step("mul_residual"), Step("leaky_relu", (0.125,)))
PADDED = window((3, 3), 2, 1, 1)


def product(cases, source, shape, columns, weight, **options):
    win = options.get("win")
    sizes = (columns, shape[-1] // options.get("groups", 1), *(win.sizes if win else ()))
    actual = windowed(shape, win, columns) if win else (*shape[:-1], columns)
    return cases.contraction(source, weight(cases, sizes), transposed=not win, actual=actual, **options)


def integer(cases, shape, columns, dtype=np.uint8, dynamic=(), leading=None, zero_point=None, bits=8, **options):
    source, coding = cases.input(shape, dtype, dynamic), cases.quantization(dtype, 0.01)
    if leading is not None:
        coding = tuple(cases.input(shape[:leading], each, dynamic) for each in (np.float32, np.uint8))

    def weight(cases, sizes):
        codes = cases.random(sizes, np.uint8 if zero_point else np.int8) >> 8 - bits
        return cases.affine(codes, [1, *[0] * (len(sizes) - 1)], zero_point, bits)

    return product(cases, source, shape, columns, weight, coding=coding, **options)


def whole(cases, shape, bits):
    return cases.rng.integers(-(2**bits), 2**bits, shape)


def floating(cases, shape, columns, weight, bits=12, dtype=np.float32, dynamic=(), **options):
    """TF32 holds 11 bits, so that inputs with 12 need both of their parts."""
    source = cases.input(shape, dtype, dynamic, whole(cases, shape, bits))
    if dtype == np.float16:
        source = onnx_op("Cast", [source], tensor_type(shape_of(source), np.float32), to=1)
    result = product(cases, source, shape, columns, weight, **options)
    return onnx_op("Cast", [result], tensor_type(shape_of(result), dtype), to=10) if dtype == np.float16 else result


def dense(cases, sizes):
    return cases.weight(whole(cases, sizes, 12).astype(np.float32))


def half(cases, sizes):
    return Cast(cases.weight(whole(cases, sizes, 3).astype(np.float16)), tensor_type(sizes, np.float32)).output


def scaled(cases, codes, block, zero_point=None):
    scales = cases.weight(2.0 ** -cases.rng.integers(0, 3, block_counts(shape_of(codes), block)).astype(np.float16))
    return ops.AffineDequantize(
        codes, scales, zero_point, to_attribute(block), tensor_type(shape_of(codes), "f4")
    ).output


def affine(bits, length, dtype=np.uint8, zero_points=True):
    def make(cases, sizes):
        block = [1, length, 0, 0][: len(sizes)]
        codes, zeros = (cases.random(each, dtype) >> 8 - bits for each in (sizes, block_counts(sizes, block)))
        return scaled(cases, cases.weight(codes, bits), block, cases.weight(zeros, bits) if zero_points else None)

    return make


def table(cases, sizes):
    tables = cases.weight(whole(cases, (-(-sizes[0] // 4), 1, 64, 1), 3).astype(np.float16))
    return scaled(cases, cases.table(sizes, [4, 0], 6, table=tables), [1, 0])


def tied(cases):
    shared = affine(4, 32)(cases, (21, 64))
    rows = ops.Gather(shared, cases.input((3,), np.int64, values=[0, 20, 7]), tensor_type((3, 64), np.float32))
    return cases.contraction(rows.output, shared, transposed=True)


def run_time_scales(cases):
    codes, coding = cases.dynamic_quantize(cases.input((2, 3, 70), dynamic=(1,)), 2)
    return ops.DynamicDequantize(codes, *coding, tensor_type(shape_of(codes), np.float32)).output


def case(make, shape, columns, *arguments, tiles=None, **options):
    """Large tilings are forced on small shapes, which are quick. The number of columns tells the cases apart."""
    if tiles:
        assert columns not in FORCED
        FORCED[columns] = tiles
    return lambda cases: make(cases, shape, columns, *arguments, **options)


FORCED = {}
BUILDERS = {
    "largest_tiles": case(integer, (150, 336), 136, tiles=tiling.LARGEST, steps=RESIDUAL),
    "one_row": case(integer, (1, 710), 37, dtype=np.int8),
    "first_layer": case(integer, (1, 13, 12, 3), 20, tiles=Tiling(2, 4, 4, 1, 1), win=window((7, 7), 2, 1, 3)),
    "padded_in_words": case(integer, (2, 9, 8, 48), 70, tiles=Tiling(2, 4, 1, 2, 2), win=PADDED, steps=TO_CODES),
    "grouped_zero_points": case(
        integer, (1, 9, 8, 12), 21, zero_point=True, groups=3, win=window((3, 2), (1, 2), (2, 3), (2, 0), (1, 4))
    ),
    "any_image_run_time_scales": case(integer, (3, 9, 7, 8), 50, dynamic=(0, 1, 2), leading=1, win=PADDED),
    "four_bit_integers": case(integer, (2, 3, 5), 1, bits=4, leading=2),
    "depthwise": case(integer, (2, 7, 6, 76), 76, groups=76, win=window((3, 3), (2, 1), (1, 2), 2), steps=RESIDUAL),
    "depthwise_run_time": case(integer, (2, 19, 5), 5, groups=5, win=window((9,), 1, 1, 2), leading=1, zero_point=True),
    "depthwise_floats": case(floating, (1, 3, 4, 3, 6), 6, half, groups=6, win=window((2, 3, 2), 1, 1, 1)),
    "float16": case(floating, (1, 7, 6, 24), 28, half, bits=4, dtype=np.float16, win=PADDED, steps=FLOATS),
    "float32": case(floating, (19, 37), 22, dense, bits=3, steps=FLOATS),
    "four_bit_any_rows": case(floating, (70, 102), 61, affine(4, 32), dynamic=(0,)),
    "three_bit_convolution": case(floating, (1, 5, 4, 32), 10, affine(3, 16, np.int8), win=PADDED),
    "eight_bit_channels": case(floating, (1, 130), 9, affine(8, 0, np.int8, False), bits=7),
    "six_bit_tables": case(floating, (5, 40), 14, table),
    "float16_weights": case(floating, (3, 6), 3, half),
    "tied": tied,
    "run_time_scales": run_time_scales,
}
ON_TURING = ["padded_in_words", "float16"]
DECODED_FIRST = {"four_bit_integers", "tied"}


@pytest.fixture(scope="module", autouse=True)
def forced_tilings():
    choose = tiling.choose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "choose", lambda *sizes, **options: FORCED.get(sizes[2]) or choose(*sizes, **options))
        yield


@functools.cache
def cases_for(architecture):
    with ir_context(), Cases() as cases:
        for name in BUILDERS if architecture == "sm_80" else ON_TURING:
            cases.rng = np.random.default_rng(list(BUILDERS).index(name))
            with cases.named(name):
                cases.add(name, BUILDERS[name](cases))
    return cases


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
    ("architecture", "name"), [*(("sm_80", n) for n in BUILDERS), *(("sm_75", n) for n in ON_TURING)]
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
