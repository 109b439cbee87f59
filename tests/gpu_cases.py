"""Ops for the kernels of GPUs. The contractions' floats have few bits, so that their sums are exact in any order."""

import contextlib
from unittest import mock

import numpy as np

from programs import Cases, window, windowed
from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute
from qpipe_dialect.blocks import block_counts
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Quantization, Step
from qpipe_dialect.tensors import shape_of, tensor_type
from qpipe_dialect.weight_ops import Cast
from qpipe_passes.graph import onnx_op
from qpipe_passes.lower.cuda import tiling as cuda_tiling
from qpipe_passes.lower.vulkan import tiling as vulkan_tiling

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


def tied(weight):
    def make(cases):
        shared, kind = weight(cases, (21, 64)), tensor_type((3, 64), np.float32)
        indices = cases.input((3,), np.int32, values=[0, 20, 7])
        is_plain = isinstance(shared.owner, ops.Weight)
        rows = onnx_op("Gather", [shared, indices], kind) if is_plain else ops.Gather(shared, indices, kind).output
        return cases.contraction(rows, shared, transposed=True)

    return make


def attention(queries, keys, features, width, tokens_first, mask=None, dynamic=False):
    def make(cases):
        def heads(tokens, size, first):
            shape = (2, tokens, 3, size) if first else (2, 3, tokens, size)
            return cases.input(shape, dynamic=[2 - first] * dynamic)

        sizes = (queries, features), (keys, features), (keys, width)
        operands = [heads(*size, first) for size, first in zip(sizes, tokens_first, strict=False)]
        masks = mask and cases.input(
            mask, values=np.where(cases.rng.random(mask) < 0.3, -np.inf, cases.rng.random(mask))
        )
        rows = None if dynamic else queries
        kind = tensor_type((2, rows, 3, width) if tokens_first[3] else (2, 3, rows, width), np.float32)
        return ops.Attention(*operands, masks, features**-0.5, list(tokens_first), kind).output

    return make


def layer_norm(shape, dynamic=()):
    def make(cases):
        source = cases.input(shape, dynamic=dynamic)
        scale, bias = (cases.weight(cases.random(shape[-1], np.float32)) for _ in range(2))
        return ops.LayerNorm(source, scale, bias, 1e-5, source.type, codes=None).output

    return make


def run_time_scales(cases):
    codes, coding = cases.dynamic_quantize(cases.input((2, 3, 70), dynamic=(1,)), 2)
    return ops.DynamicDequantize(codes, *coding, tensor_type(shape_of(codes), np.float32)).output


def case(make, shape, columns, *arguments, **options):
    return lambda cases: make(cases, shape, columns, *arguments, **options)


CONTRACTIONS = {
    "largest_tiles": case(integer, (150, 336), 136, steps=RESIDUAL),
    "one_row": case(integer, (1, 710), 37, dtype=np.int8),
    "first_layer": case(integer, (1, 13, 12, 3), 20, win=window((7, 7), 2, 1, 3)),
    "padded_in_words": case(integer, (2, 9, 8, 48), 70, win=PADDED, steps=TO_CODES),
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
    "tied": tied(affine(4, 32)),
    "run_time_scales": run_time_scales,
}
FOR_VULKAN = {  # they take paths that the others leave out there
    "few_rows_zero_points": case(integer, (7, 328), 13, zero_point=True, leading=1),
    "wide_and_deep": case(integer, (60, 132), 126, zero_point=True),
    "five_bit_rows": case(floating, (30, 48), 59, affine(5, 16), bits=7),
    "tied_table": tied(table),
    "tied_floats": tied(lambda cases, sizes: cases.weight(whole(cases, sizes, 3).astype(np.float32))),
}
INEXACT = {
    "attention": attention(70, 37, 20, 20, [True] * 4, (2, 1, 1, 37)),
    "attention_any_length": attention(5, 66, 8, 72, [False, True, False, True], dynamic=True),
    "attention_odd_heads": attention(9, 33, 7, 35, [False] * 4, (1, 3, 9, 33)),
    "attention_few_keys": attention(3, 4, 8, 8, [False] * 4),
    "layer_norm": layer_norm((3, 3, 260), dynamic=(0,)),
    "layer_norm_odd": layer_norm((5, 7)),
}
BUILDERS = CONTRACTIONS | FOR_VULKAN | INEXACT

# Large tilings are forced on small shapes, which are quick. The number of columns tells the cases apart.
FORCED = {
    cuda_tiling: {
        136: cuda_tiling.LARGEST,
        20: cuda_tiling.Tiling(2, 4, 4, 1, 1),
        70: cuda_tiling.Tiling(2, 4, 1, 2, 2),
    },
    vulkan_tiling: dict(zip((136, 70, 59, 22, 20, 21), vulkan_tiling.TILINGS, strict=True)),
}


def tolerance(name):
    """TF32 in two parts holds about 21 bits."""
    return 5e-6 * (name in INEXACT)


@contextlib.contextmanager
def forced_tilings():
    def forcing(module, choose):
        return lambda rows, groups, columns, *more, **options: (
            FORCED[module].get(columns) or choose(rows, groups, columns, *more, **options)
        )

    with contextlib.ExitStack() as patches:
        for module in FORCED:
            patches.enter_context(mock.patch.object(module, "choose", forcing(module, module.choose)))
        yield


def program_of(builders, names=None):
    """A case has the same numbers whichever others are beside it."""
    with ir_context(), Cases() as cases:
        for name in names or builders:
            cases.rng = np.random.default_rng(list(builders).index(name))
            with cases.named(name):
                cases.add(name, builders[name](cases))
    return cases
