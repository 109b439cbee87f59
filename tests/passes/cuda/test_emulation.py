"""The emulated GPU shows the faults that it is there to catch, and has NVIDIA's layouts."""

import dataclasses
import functools

import numpy as np
import pytest
from torch_mlir import ir

import pyqpipe
from cuda_checks import emulated
from programs import Cases
from qpipe_dialect.context import ir_context
from qpipe_dialect.tensors import tensor_type
from qpipe_passes.graph import kind, node_name, onnx_op
from qpipe_passes.lower.cuda import select
from qpipe_passes.lower.cuda.architectures import ARCHITECTURES
from qpipe_passes.lower.expr import constant
from qpipe_passes.lower.gpu.block import THREADS
from qpipe_passes.lower.gpu.kernel import Kernel, Layout
from qpipe_passes.lower.tensor import Tensor

WORDS = 6  # of each thread


@dataclasses.dataclass(frozen=True)
class Probe(Kernel):
    name = "probe"

    code: object

    def blocks(self, shapes):
        return 1

    def emit(self, block, inputs, outputs):
        outputs[0].store(block.thread * 4, self.code(block, inputs[0]))


def session_for(codes):
    """Each function is the code of a thread, which takes a buffer and gives four words. An Abs stands in for it."""
    with ir_context(), Cases() as cases:
        source = cases.input((THREADS, WORDS), np.int32)
        for name in codes:
            with ir.Location.name(name):
                cases.add(name, onnx_op("Abs", [source], tensor_type((THREADS, 4), np.int32)))

    def lower(kernels, lowering, op):
        if kind(op) != "Abs":
            return []
        kernel = Probe(codes[node_name(op)])
        return kernels.launcher.launch(
            lowering, kernel, [Tensor.of(op.operands[0])], [Layout.of_result(op.result, (THREADS, 4))]
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(select.CudaKernels, "lower", lower)
        return pyqpipe.Session(emulated(cases.program), 1)


def reverse(block, source, waits=True, meets=True):
    shared = block.shared(4 * THREADS).view(np.int32)
    block.copy(source + block.thread * WORDS, shared + block.thread, 4)
    block.commit()
    block.commit()
    block.wait(1 if waits else 2)
    if meets:
        block.barrier()
    return [shared[THREADS - 1 - block.thread]] * 4


def one_mma(mma, block, source):
    words = [source[block.thread * WORDS + word] for word in range(WORDS)]
    zeros = [constant(0, mma.accumulator)] * (2 * mma.bands)
    [sums] = block.mma(mma, [words[: mma.bands * mma.words]], [words[4 : 4 + mma.words]], [zeros])
    return ([each.view(np.int32) for each in sums] * 2)[:4]


def one_ldmatrix(block, source):
    shared = block.shared(16 * THREADS).view(np.int32) + 4 * block.thread
    shared.store(0, [source[block.thread * WORDS + word] for word in range(4)])
    return block.load_matrices([shared])[0]


# From CUTLASS's mma_traits_sm80.hpp and mma_traits_sm75.hpp: the size and the stride of each digit of a lane's number,
# then of a value's number, in a column-major matrix. For the rows, the columns and the sums.
SUMS = [(4, 32), (8, 1), (2, 16), (2, 8)]
LAYOUTS = {
    "m16n8k32_uint8": ([(4, 64), (8, 1), (4, 16), (2, 8), (2, 256)], [(4, 32), (8, 1), (4, 8), (2, 128)], SUMS),
    "m16n8k16_float16": ([(4, 32), (8, 1), (2, 16), (2, 8), (2, 128)], [(4, 16), (8, 1), (2, 8), (2, 64)], SUMS),
    "m16n8k8_float32": ([(4, 16), (8, 1), (2, 8), (2, 64)], [(4, 8), (8, 1), (2, 32)], SUMS),
    "m16n8k8_float16": (SUMS, [(4, 16), (8, 1), (2, 8)], SUMS),
    "m8n8k16_uint8": ([(4, 32), (8, 1), (4, 8)], [(4, 32), (8, 1), (4, 8)], [(4, 16), (8, 1), (2, 8)]),
}
MMAS = {
    f"m{8 * mma.bands}n8k{mma.depth}_{mma.row_type}": mma
    for architecture in ARCHITECTURES.values()
    for mma in architecture.instructions
    if mma.row_type != "int8"
}


@pytest.fixture(scope="module")
def run():
    codes = {name: functools.partial(one_mma, mma) for name, mma in MMAS.items()}
    codes |= {
        "ldmatrix": one_ldmatrix,
        "sound": reverse,
        "no_wait": functools.partial(reverse, waits=False),
        "no_barrier": functools.partial(reverse, meets=False),
        "loads": lambda block, source: source.load(source[0].equals(1234).astype(np.int32) * source[1], 4),
    }
    session = session_for(codes)
    return lambda words: session.run({"input0": words})


def fragments(matrix, layout):
    sizes, strides = zip(*layout, strict=True)
    digits = np.unravel_index(np.arange(matrix.size), sizes, order="F")
    return matrix.reshape(-1, order="F")[np.dot(strides, digits)].reshape(-1, 32).T.copy()


@pytest.mark.parametrize("name", MMAS)
def test_mma_has_nvidias_layout(run, name):
    mma, rng, words = MMAS[name], np.random.default_rng(0), np.zeros((THREADS, WORDS), np.int32)
    rows, columns = rng.integers(0, 256, (8 * mma.bands, mma.depth)), rng.integers(-128, 128, (8, mma.depth))
    for first, matrix, dtype, layout in zip(
        (0, 4), (rows, columns), (mma.row_type, mma.column_type), LAYOUTS[name], strict=False
    ):
        registers = fragments(matrix.astype(dtype), layout).view(np.int32)
        words[64:96, first : first + registers.shape[1]] = registers
    sums = run(words)[name][64:96, : 2 * mma.bands].view(mma.accumulator)
    np.testing.assert_array_equal(sums, fragments(rows @ columns.T, LAYOUTS[name][2]))


def test_ldmatrix_has_nvidias_layout(run):
    """By CUTLASS's copy_traits_sm75.hpp, word `w` of lane `n` is word `n + 32 * w` of the warp's rows."""
    words = np.arange(THREADS * WORDS, dtype=np.int32).reshape(THREADS, WORDS)
    np.testing.assert_array_equal(run(words)["ldmatrix"][32:64], words[32:64, :4].reshape(4, 32).T)


def test_a_missing_wait_or_barrier_gives_a_wrong_result(run):
    words = np.arange(THREADS * WORDS, dtype=np.int32).reshape(THREADS, WORDS)
    results = run(words)
    right = [name for name in ("sound", "no_wait", "no_barrier") if (results[name][:, 0] == words[::-1, 0]).all()]
    assert right == ["sound"]


@pytest.mark.parametrize("offset", [1, -4, THREADS * WORDS])
def test_a_misaligned_or_stray_access_fails_the_call(run, offset):
    words = np.zeros((THREADS, WORDS), np.int32)
    words[0, :2] = 1234, THREADS * WORDS - 4
    run(words)
    words[0, 1] = offset
    with pytest.raises(pyqpipe.Error, match="out of bounds or misaligned"):
        run(words)
