"""The kernels with float sums, dense and decoding, against each op's meaning in NumPy."""

import functools

import numpy as np
import pytest

from programs import Cases, window, windowed
from pyqpipe import Session
from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute, write
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Step
from qpipe_dialect.tensors import shape_of, tensor_type
from qpipe_dialect.weight_ops import Cast

ISAS = ["avx2", "avx512-vnni"]  # the other sets differ from these only in their integer dot product


def dense(cases, shape):
    return cases.weight(cases.random(shape, np.float32) / 8)


def half(cases, shape):
    return Cast(cases.weight(cases.random(shape, np.float16)), tensor_type(shape, np.float32)).output


def affine(bits, block, dtype=np.uint8, zero_point=True, scale_type=np.float16):
    def make(cases, shape):
        codes = cases.random(shape, dtype) >> 8 - bits
        return cases.affine(codes, [*block, 0, 0][: len(shape)], zero_point, bits, 2.0**-bits, scale_type)

    return make


def table(bits, group, dtype=np.float16, length=1, scaled=False):
    def make(cases, shape):
        weight = cases.table(shape, [group, 0, 0, 0][: len(shape)], bits, dtype, length)
        return cases.affine(weight, [1, 0], scale=1) if scaled else weight

    return make


def pruned_half(cases, shape):
    return Cast(cases.sparse(shape, np.float16), tensor_type(shape, np.float32)).output


def pruned_affine(cases, shape):
    return cases.affine(cases.sparse(shape, np.int8, 4), [1, 3, 0, 0], True, 4)


def pruned_table(cases, shape):
    return cases.affine(cases.table(shape, [16, 0], 3, indices=cases.sparse(shape, np.uint8, 3)), [1, 0], scale=1)


def product(cases, weight, shape, columns, dynamic=(), **options):
    win = options.get("win")
    sizes = (columns, shape[-1] // options.get("groups", 1), *(win.sizes if win else ()))
    actual = windowed(shape, win, columns) if win else (*shape[:-1], columns)
    source = cases.input(shape, dynamic=dynamic)
    return cases.contraction(source, weight(cases, sizes), transposed=not win, actual=actual, **options)


def tied(cases, weight):
    shared = weight(cases, (21, 64))
    rows = ops.Gather(shared, cases.input((5,), np.int64, values=[0, 20, -1, 7, 16]), tensor_type((5, 64), np.float32))
    return cases.contraction(rows.output, shared, transposed=True)


def gather(cases, weight, dtype):
    indices = cases.input((2, 3), dtype, (1,), values=[0, 20, -1, 7, 16, -21])
    return ops.Gather(weight(cases, (21, 70)), indices, tensor_type((2, None, 70), np.float32)).output


def activation(cases, step):
    source = cases.input((1, 203), values=[*np.linspace(-10, 10, 199), -1e30, -100, 100, 1e6])
    return ops.Elementwise(source, [], None, source.type, epilogue=to_attribute([step])).output


def layer_norm(cases):
    source = cases.input((2, 3, 77), dynamic=(1,), values=cases.random(462, np.float32) + 5)
    vectors = (cases.weight(cases.random(77, np.float32)) for _ in range(2))
    op = ops.LayerNorm(source, *vectors, to_attribute(1e-5), source.type, tensor_type(shape_of(source), np.uint8))
    write(op, "quantization", cases.quantization(np.uint8, 0.05))
    return op.output


def attention(cases, queries, keys, mask, tokens_first, dynamic=()):
    def tensor(tokens, features, first):
        axes = [axis for axis in dynamic if axis == 0] + [1 if first else 2] * (2 in dynamic)
        return cases.input((2, tokens, 3, features) if first else (2, 3, tokens, features), dynamic=axes)

    query, key, value = map(tensor, (queries, keys, keys), (13, 13, 37), tokens_first)
    if mask:
        hidden = np.where(cases.rng.random(mask) < 0.3, np.finfo(np.float32).min, cases.random(mask, np.float32))
        hidden[..., 1] = -np.inf
        mask = cases.input(mask, dynamic=dynamic, values=hidden)
    batch, tokens = shape_of(query)[0], shape_of(query)[1 if tokens_first[0] else 2]
    kind = tensor_type((batch, tokens, 3, 37) if tokens_first[3] else (batch, 3, tokens, 37), np.float32)
    return ops.Attention(query, key, value, mask, to_attribute(0.3), to_attribute(tokens_first), kind).output


def case(make, *arguments, **options):
    return lambda cases: make(cases, *arguments, **options)


EPILOGUE = (Step("add"), Step("mul_residual"), Step("leaky_relu", (0.1,)))
PADDED = window((3, 3), 2, 1, 1)
ACTIVATIONS = [
    *map(Step, ["relu", "sigmoid", "tanh", "silu", "hard_swish", "gelu", "gelu_tanh"]),
    Step("clip", (-1.0, 6.0)),
    Step("hard_sigmoid", (0.2, 0.5)),
]
BUILDERS = {
    "dense": case(product, dense, (2, 19, 37), 21, steps=EPILOGUE),
    "dense_grouped": case(product, dense, (1, 7, 6, 6), 10, win=PADDED, groups=2),
    "dense_depthwise": case(product, dense, (1, 7, 6, 35), 35, win=PADDED, groups=35),
    "float16_few_of_any_rows": case(product, half, (2, 37), 21, dynamic=(0,)),
    "int8_channels": case(product, affine(8, (1, 0), np.int8, None, np.float32), (9, 37), 21),
    "int4_ragged_few_of_any_rows": case(product, affine(4, (1, 32)), (3, 70), 21, dynamic=(0,), steps=EPILOGUE),
    "int4_ragged_many_of_any_rows": case(product, affine(4, (1, 32)), (14, 70), 21, dynamic=(0,), steps=EPILOGUE),
    "int2_one_row": case(product, affine(2, (1, 16), np.int8), (1, 48), 9),
    "int4_convolution": case(product, affine(4, (1, 8)), (1, 7, 6, 16), 10, win=PADDED),
    "table1_one_row": case(product, table(1, 0), (1, 37), 9),
    "table3": case(product, table(3, 16, np.float32), (7, 37), 12),
    "table4_one_row": case(product, table(4, 16, scaled=True), (1, 37), 21),
    "table6_convolution": case(product, table(6, 0), (1, 7, 6, 5), 10, win=PADDED),
    "table8_one_row": case(product, table(8, 0, np.float32), (1, 9), 5),
    "odd_blocks": case(product, affine(4, (1, 5)), (4, 23), 7),
    "vector_table": case(product, table(4, 0, length=2), (4, 23), 7),
    "pruned": case(product, lambda cases, shape: cases.sparse(shape, np.float32), (4, 23), 7),
    "pruned_float16_one_row": case(product, pruned_half, (1, 23), 37),
    "pruned_int4_convolution": case(product, pruned_affine, (1, 7, 6, 7), 10, win=PADDED),
    "pruned_table3_any_rows": case(product, pruned_table, (2, 23), 19, dynamic=(0,)),
    "table_for_each_channel": case(product, table(2, 1), (4, 23), 7),
    "odd_vectors": case(product, table(4, 0, length=3), (4, 23), 7),
    "gather_ragged_blocks": case(gather, affine(8, (1, 32)), np.int64),
    "gather_by_column": case(gather, affine(8, (0, 1), np.int8, None), np.int32),
    "tied_int8": case(tied, affine(8, (1, 32), np.int8, None)),
    "tied_int4": case(tied, affine(4, (1, 32))),
    "tied_float16": case(tied, half),
    **{step.kind: functools.partial(activation, step=step) for step in ACTIVATIONS},
    "layer_norm": layer_norm,
    "attention": case(attention, 35, 11, (2, 1, 1, 11), (True, True, False, True)),
    "attention_of_any_length": case(attention, 5, 23, (1, 3, 5, 23), (False, False, True, False), dynamic=(0, 2)),
}
SLOW = {"odd_vectors"}


@pytest.fixture(scope="module")
def cases():
    with ir_context(), Cases() as cases:
        for name, make in BUILDERS.items():
            with cases.named(name):
                cases.add(name, make(cases))
    return cases


@pytest.fixture(scope="module")
def expected(cases):
    return cases.expected()


@pytest.fixture(scope="module", params=ISAS)
def compiled(request, cases):
    return cases.compile(request.param)


@pytest.fixture(scope="module")
def results(cases, compiled):
    return Session(compiled, 3).run(cases.inputs)


@pytest.mark.parametrize("name", BUILDERS)
def test_kernel_has_the_ops_meaning(expected, results, name):
    is_sum = name not in (step.kind for step in ACTIVATIONS)
    error = 2e-6 * np.abs(expected[name]).max() if is_sum else 1e-6
    np.testing.assert_allclose(results[name], expected[name], rtol=1e-6, atol=error, strict=True)


def test_each_slow_path_is_reported(compiled):
    assert {notice.partition(":")[0] for notice in compiled.notices} == SLOW
