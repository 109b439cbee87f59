"""Winograd's convolution and sums of four products in 16 bits, against NumPy at the edges of what they allow."""

import numpy as np
import pytest

from programs import Cases, window, windowed
from pyqpipe import Session
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Quantization, Step
from qpipe_passes import pipeline
from qpipe_passes.lower.lower import Lower

RESIDUAL = (
    Step("add"),
    Step("add_residual", quantization=Quantization("int8", 0.03, -7)),
    Step("quantize", quantization=Quantization("int8", 1.5, -10)),
)
# The signs that the transform of a patch grows most.
SIGNS = np.outer(*[[0, -1, -1, 1, 1, 0]] * 2) + np.outer(*[[1, 0, -1, 0, 1, 0]] * 2)


def convolution(cases, shape, codes, *, dtype=np.uint8, pads=(1,), dynamic=(), steps=(), values=None):
    win, weight = window((3, 3), 1, 1, *pads), cases.affine(codes.astype(np.int8), [1, 0, 0, 0])
    source, coding = cases.input(shape, dtype, dynamic, values), cases.quantization(dtype, 0.01)
    return cases.contraction(source, weight, steps, coding, win, actual=windowed(shape, win, len(codes)))


def ragged(cases):
    codes = cases.random((83, 74, 3, 3), np.int8)
    return convolution(cases, (2, 21, 23, 74), codes, dtype=np.int8, pads=((2, 0), (1, 1)), steps=RESIDUAL)


def free_sizes(cases):
    return convolution(cases, (3, 5, 2, 64), cases.random((64, 64, 3, 3), np.int8), dynamic=(0, 1, 2))


def largest(cases, channels):
    """Up to 114 channels of -128, a sum has 26 bits."""
    codes = np.where(cases.rng.random((64, 1, 3, 3)) < 0.5, -128, 127).repeat(channels, 1)
    codes[0], codes[1] = -128, 127
    image = np.full((28, 28), 255)
    image[7:13, 7:13], image[15:21, 15:21] = 255 * (SIGNS > 0), 255 * (SIGNS < 0)
    return convolution(cases, (1, 28, 28, channels), codes, values=image[..., None].repeat(channels, 2))


def matmul(cases, codes, rows, dynamic=()):
    """Large inputs, so that a weight that was missed saturates. The first row's make each list's sum its largest."""
    values = cases.rng.integers(200, 256, (rows, len(codes)))
    values[0] = 255
    source = cases.input(values.shape, np.uint8, dynamic, values)
    return cases.contraction(source, cases.affine(codes.astype(np.int8), [0, 1]), (), Quantization("uint8", 1.0, 0))


def risky(cases, rows, dynamic=()):
    """Two columns have lists that take several rounds, and two have quads on either side of the limit."""
    codes = cases.rng.integers(-55, 55, (331, 53))
    codes[:, -1], codes[:260, 3], codes[:, 5], codes[:16, 6] = 127, -128, 32, -32
    codes[8, 5], codes[0, 6] = 33, -33
    return matmul(cases, codes, rows, dynamic)


BUILDERS = {
    "ragged": ragged,
    "free_sizes": free_sizes,
    "largest": lambda cases: largest(cases, 114),
    "too_large": lambda cases: largest(cases, 116),
    "risky": lambda cases: risky(cases, 101),
    "too_risky": lambda cases: matmul(cases, cases.random((40, 20), np.int8), 5),
    "risky_few_of_any_rows": lambda cases: risky(cases, 2, (0,)),
}


@pytest.fixture(scope="module")
def cases():
    with ir_context(), Cases() as cases:
        for name, make in BUILDERS.items():
            with cases.named(name):
                cases.add(name, make(cases))
    return cases


@pytest.mark.parametrize("isa", ["avx512", "avx512-vnni", pytest.param("avx2", marks=pytest.mark.long)])
def test_same_bits_as_numpy(cases, isa):
    compiled, expected = cases.compile(isa), cases.expected()
    for threads in 1, 7, 32:
        results = Session(compiled, threads).run(cases.inputs)
        assert [name for name in BUILDERS if not np.array_equal(results[name], expected[name])] == []


@ir_context()
def test_each_takes_its_shortcut_unless_a_sum_could_overflow(cases):
    lowered = pipeline.run(cases.program, Lower("avx512"))
    launches = {op.location.name_str: op for op in lowered.ops() if op.operation.name == "flow.dispatch"}
    kernels = {name: op.attributes["entry_points"][0].value[-1] for name, op in launches.items()}
    assert [name for name in BUILDERS if "winograd" in kernels[name]] == ["ragged", "free_sizes", "largest"]
    assert "pmaddubs" in str(lowered.module).partition(f"@{kernels['risky']}")[2].partition("stream.executable.end")[0]
