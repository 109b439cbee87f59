"""Weights and activations with a scale for each block, on every lowering, against plain NumPy."""

import functools
import os
from dataclasses import dataclass

import numpy as np
import pytest

from programs import Cases
from pyqpipe import Session
from qpipe_dialect import ops
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Step
from qpipe_dialect.tensors import shape_of, tensor_type
from qpipe_passes import pipeline
from qpipe_passes.lower.lower import Lower


@dataclass(frozen=True)
class Form:
    bits: int
    rows: int
    depth: int
    block: int = 32
    reach: int = 0  # of a table's entries, or 0 for plain codes
    scale: type = np.int8  # int8 scales have one more for each channel
    transposed: bool = True
    tied: bool = False
    dynamic: bool = False


FORMS = {
    "five_uneven": Form(5, 7, 75, reach=63, tied=True, dynamic=True),
    "eight": Form(8, 1, 64, scale=np.float16, transposed=False),
    "seven": Form(7, 2, 130, 64, tied=True),
    "four_wide_table": Form(4, 1, 96, reach=127, scale=np.float32),
    "eight_many_rows": Form(8, 9, 40, tied=True),
    "four_uneven": Form(4, 13, 200, 96, reach=63, transposed=False),
    "three_uneven": Form(3, 3, 64, reach=63, dynamic=True),
    "six": Form(6, 5, 20),
    "two": Form(2, 1, 33, tied=True),
}
# What `make test` takes. `make test-matrix` takes all.
QUICK = {
    "avx512-vnni": ["five_uneven", "eight"],
    "avx2": ["eight", "seven", "four_wide_table"],
    "avx512": ["eight"],
    "avx-vnni": [],
    "arm-dotprod": ["eight"],
    "portable": [],
}
RUNS = dict.fromkeys(QUICK, FORMS) if os.environ.get("PYQPIPE_FULL_MATRIX") else QUICK


def rounded(x, block):
    parts = np.split(x, range(block, x.shape[-1], block), -1)
    scales = [np.maximum(np.abs(part).max(-1, keepdims=True) * np.float32(1 / 127), 1e-30) for part in parts]
    return np.concatenate([np.rint(part * (1 / scale)) * scale for part, scale in zip(parts, scales, strict=True)], -1)


def weight_of(cases, form, columns):
    """The ops, and the same in NumPy as [column, depth]. Two columns hold only the extremes, to invite saturation."""
    rng, half, step = cases.rng, 2 ** (form.bits - 1), 1 if form.transposed else -1
    indices = rng.integers(0, 2 * half, (columns, form.depth), np.uint8)
    indices[:2] = [[0], [2 * half - 1]]
    table = np.arange(-half, half).astype(np.int8)
    if form.reach:
        table = np.sort([-form.reach - 1, *rng.integers(-form.reach, form.reach, 2 * half - 2), form.reach])
        table = table.astype(np.int8)
    scales = rng.integers(-127, 128, (columns, -(-form.depth // form.block))).astype(form.scale)
    channels = rng.uniform(0.5, 2, (columns, 1)).astype(np.float32) if form.scale is np.int8 else np.float32(1)
    dense = table[indices].astype(np.float32) * (scales * channels).repeat(form.block, 1)[:, : form.depth]

    def stored(array, bits=8):
        return cases.weight(array if form.transposed else array.T, bits)

    def scaled(codes, scale, block):
        return ops.AffineDequantize(codes, scale, None, block, tensor_type(shape_of(codes), np.float32)).output

    if form.reach:
        entries = scaled(cases.weight(table.reshape(1, 1, -1, 1)), cases.weight(np.ones([1] * 4, np.float32)), [0] * 4)
        codes = cases.table(dense.shape[::step], (0, 0), form.bits, indices=stored(indices, form.bits), table=entries)
    else:
        codes = stored(table[indices], form.bits)
    scale = scaled(stored(scales), stored(channels), (1, 0)[::step]) if form.scale is np.int8 else stored(scales)
    return scaled(codes, scale, (1, form.block)[::step]), dense


def add_case(cases, name, form):
    """Gives what each of its outputs should be."""
    weight, dense = weight_of(cases, form, columns := int(cases.rng.integers(17, 90)))
    x = cases.random((form.rows, form.depth), np.float32)
    x[0, :32], x[-1, 32:64], x[-1, -1] = -3, 0, 500  # all codes at their end, a block of zeros, and an outlier
    source = cases.input(x.shape, dynamic=[0] * form.dynamic, values=x)
    result = cases.contraction(source, weight, [Step("relu")] * form.tied, transposed=form.transposed)
    result.owner.input_block = form.block
    cases.add(name, result)
    product = rounded(x, form.block).astype(np.float64) @ dense.T
    if not form.tied:
        return {name: product}
    ids = cases.input((columns,), np.int64, values=(order := cases.rng.permutation(columns)))
    cases.add(f"{name}.rows", ops.Gather(weight, ids, tensor_type(dense.shape, np.float32)).output)
    return {name: product.clip(0), f"{name}.rows": dense[order]}


@functools.cache
def made(*names):
    expected = {}
    with ir_context(), Cases(seed=48) as cases:
        for name in names:
            expected |= add_case(cases, name, FORMS[name])
    return cases, expected


@pytest.mark.parametrize("isa", [isa for isa, names in RUNS.items() if names])
def test_products_and_rows_are_those_of_numpy(isa):
    cases, expected = made(*RUNS[isa])
    session = Session(compiled := cases.compile(isa), 2)
    assert isa == "portable" or not compiled.notices
    for results in session.run(cases.inputs), cases.expected():
        for name, actual in results.items():
            size = np.abs(expected[name]).max(1, keepdims=True)
            np.testing.assert_allclose((actual - expected[name]) / size, 0, atol=2e-6, err_msg=name)
    spoiled = {name: array.copy() for name, array in cases.inputs.items()}
    spoiled["input0"][0, 1] = np.nan
    first = next(iter(session.run(spoiled).values()))
    assert np.isnan(first[0]).all() and not np.isnan(first[1:]).any()


@pytest.mark.parametrize(("isa", "dot"), [("avx512-vnni", "vpdpbusd"), ("avx2", "pmadd.ub"), ("arm-dotprod", "sdot")])
def test_a_tied_table_has_one_copy_which_the_integer_kernel_reads(isa, dot):
    lowered = pipeline.run(made("two")[0].program, Lower(isa))
    assert dot in str(lowered.module) and not lowered.notices
    assert len(list(lowered.store)) == 4  # the indices, the two kinds of scales, and the table
