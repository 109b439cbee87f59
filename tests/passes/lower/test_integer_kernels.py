"""Every integer kernel against the portable lowering, bit for bit, and both against NumPy."""

import functools

import numpy as np
import pytest

from programs import Cases, window, windowed
from pyqpipe import Session
from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute, write
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Quantization, Step
from qpipe_dialect.tensors import shape_of, tensor_type
from qpipe_passes.lower.cpu.isa import ISAS

CODES = Quantization("uint8", 0.25, 100)
TO_CODES = (Step("add"), Step("quantize", quantization=CODES))
RESIDUAL = (
    Step("add"),
    Step("round", quantization=Quantization("int8", 0.125, 3)),
    Step("add_residual", quantization=Quantization("int8", 0.03, -7)),
    Step("relu"),
    Step("quantize", quantization=Quantization("int8", 0.1, -100)),
)

MATMULS = {  # the input's shape, columns, and what else differs
    "one_row": ((1, 70), 37, {}),
    "many_blocks": ((2, 150, 130), 19, {"steps": RESIDUAL, "dtype": np.int8}),
    "extreme_weights": ((7, 64), 70, {"spread": None}),
    "tiny": ((3, 1), 1, {"transposed": True}),
    "weight_zero_points": ((9, 50), 21, {"zero_point": True, "codes": np.uint8, "spread": None}),
    "dynamic_rows": ((2, 9, 33), 20, {"dynamic": (0, 1), "steps": RESIDUAL}),
    "run_time_scales": ((2, 7, 45), 18, {"leading": 2, "zero_point": True, "steps": TO_CODES, "dynamic": (1,)}),
    "one_run_time_scale": ((5, 6), 9, {"leading": 0}),
}
CONVOLUTIONS = {  # the same, and the window
    "first_layer": ((1, 13, 12, 3), 20, {"win": window((7, 7), 2, 1, 3), "steps": TO_CODES}),
    "pointwise": ((2, 5, 5, 40), 16, {"win": window((1, 1), 2), "steps": RESIDUAL}),
    "dilated": ((1, 9, 8, 6), 9, {"win": window((3, 2), (1, 2), (2, 3), (2, 0), (1, 4)), "dtype": np.int8}),
    "grouped": ((1, 6, 6, 15), 21, {"win": window((3, 3), 1, 1, 1), "groups": 3, "zero_point": True}),
    "depthwise": ((2, 7, 6, 75), 75, {"win": window((3, 3), (2, 1), (1, 2), 2), "groups": 75, "steps": RESIDUAL}),
    "depthwise_run_time": ((2, 9, 5), 5, {"win": window((4,), 1, 1, 2), "groups": 5, "leading": 1, "zero_point": True}),
    "depthwise_many_taps": ((1, 9, 8, 20), 20, {"win": window((7, 6), 1, 1, 2), "groups": 20, "dtype": np.int8}),
    "read_in_place": (
        (2, 6, 7, 64),
        96,
        {"win": window((3, 2), (2, 1), (1, 2), (1, 2)), "groups": 2, "dynamic": (1,), "steps": RESIDUAL},
    ),
    "channel_multiplier": ((1, 11, 4), 8, {"win": window((3,), 2, 1, 1), "groups": 4}),
    "three_axes": ((1, 4, 5, 4, 2), 3, {"win": window((2, 3, 2), 1, 1, 1)}),
    "dynamic_image": ((2, 6, 7, 5), 10, {"win": window((3, 3), 2, 1, 1), "dynamic": (0, 1, 2), "leading": 1}),
}


def contraction(cases, shape, columns, *, dtype=np.uint8, codes=np.int8, spread=40, zero_point=None, **options):
    dynamic, leading, win = options.pop("dynamic", ()), options.pop("leading", None), options.get("win")
    if leading is None:
        source, coding = cases.input(shape, dtype, dynamic), cases.quantization(dtype, 0.01)
    else:
        source, coding = cases.dynamic_quantize(cases.input(shape, np.float32, dynamic), leading)
    first = win is not None or options.get("transposed")
    sizes = (columns, shape[-1] // options.get("groups", 1), *(win.sizes if win else ()))[:: 1 if first else -1]
    # Trained weights have few pairs that could saturate, and weights of the full range have many.
    values = cases.rng.logistic(0, spread / 2, sizes).clip(-128, 127) if spread else cases.random(sizes, codes)
    block = [1, *[0] * (len(sizes) - 1)][:: 1 if first else -1]
    weight = cases.affine(values.astype(codes), block, zero_point)
    actual = windowed(shape, win, columns) if win else (*shape[:-1], columns)
    return cases.contraction(source, weight, coding=coding, actual=actual, **options)


def largest_sums(cases):
    """255 times -128 or 127 in every position, which saturates any 16-bit shortcut."""
    codes = np.zeros((600, 40), np.int8)
    codes[:, 0], codes[:, 17] = -128, 127
    weight = cases.affine(codes, [0, 1])
    return cases.contraction(
        cases.input((2, 600), np.uint8, values=[255] * 1200), weight, coding=Quantization("uint8", 1.0, 0)
    )


def decoded(rows, weight):
    def make(cases):
        source, coding = cases.input((rows, 23), np.uint8), cases.quantization(np.uint8, 0.01)
        return cases.contraction(source, weight(cases, (21, 23)), TO_CODES[:1], coding, transposed=True)

    return make


def int8_table(cases, shape):
    return cases.table(shape, [16, 0], 3, table=cases.affine(cases.random((2, 1, 8, 1), np.int8), [1, 0, 0, 0]))


def batch_matmul(cases):
    left, right = cases.input((2, 3, 7, 21), np.uint8, (0, 2)), cases.input((2, 3, 21, 19), np.uint8, (0,))
    codings = (to_attribute(cases.quantization(np.uint8, 0.02)) for _ in range(2))
    kind = tensor_type((None, 3, None, 19), np.uint8)
    return ops.BatchMatMul(left, right, *codings, kind, epilogue=to_attribute(TO_CODES[1:])).output


def quantized_add(cases):
    source = cases.input((5, 77), np.uint8)
    op = ops.Elementwise(source, *cases.extras(RESIDUAL, (5, 77)), epilogue=to_attribute(RESIDUAL))
    write(op, "quantization", cases.quantization(np.uint8, 0.05))
    return op.output


def max_pool(cases, dtype):
    source, win = cases.input((2, 7, 8, 70), dtype), window((3, 2), 2, (1, 2), 1)
    return ops.MaxPool(source, to_attribute(win), tensor_type(windowed(shape_of(source), win, 70), dtype)).output


BUILDERS = {
    **{
        name: functools.partial(contraction, shape=shape, columns=columns, **options)
        for name, (shape, columns, options) in (MATMULS | CONVOLUTIONS).items()
    },
    "largest_sums": largest_sums,
    "four_bits": decoded(5, lambda cases, shape: cases.affine(cases.random(shape, np.uint8) >> 4, [1, 0], True, 4)),
    "pruned": decoded(1, lambda cases, shape: cases.affine(cases.sparse(shape, np.uint8), [1, 0], True)),
    "int8_table": decoded(5, int8_table),
    "batch_matmul": batch_matmul,
    "quantized_add": quantized_add,
    "max_pool": functools.partial(max_pool, dtype=np.int8),
}


@pytest.fixture(scope="module")
def cases():
    with ir_context(), Cases() as cases:
        for name, make in BUILDERS.items():
            cases.add(name, make(cases))
    return cases


@pytest.fixture(scope="module")
def portable(cases):
    return cases.run("portable")


# Two have the tiles of one of the others, and the dot product of another. tests/cross_target runs Arm's.
@pytest.fixture(
    scope="module",
    params=[pytest.param(isa, marks=[pytest.mark.long] * (isa not in ("avx512-vnni", "avx2"))) for isa in ISAS],
)
def compiled(request, cases):
    return cases.compile(request.param)


@pytest.mark.parametrize("name", BUILDERS)
def test_portable_lowering_has_the_ops_meaning(cases, portable, name):
    np.testing.assert_array_equal(portable[name], cases.expected()[name], strict=True)


@pytest.mark.parametrize("threads", [1, 3])
def test_kernels_equal_the_portable_lowering(cases, portable, compiled, threads):
    results = Session(compiled, threads).run(cases.inputs)
    assert [name for name in BUILDERS if not np.array_equal(results[name], portable[name])] == []


def test_no_case_falls_back(compiled):
    assert compiled.notices == ()
