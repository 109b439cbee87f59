"""Tables whose entries have a scale for each block along the depth, on every lowering, against plain NumPy."""

import functools
import os
from dataclasses import dataclass

import numpy as np
import pytest

from cuda_checks import emulated
from programs import Cases, window
from pyqpipe import Session
from qpipe_dialect import ops
from qpipe_dialect.context import ir_context
from qpipe_dialect.tensors import tensor_type
from qpipe_passes import pipeline
from qpipe_passes.lower.lower import Lower


@dataclass(frozen=True)
class Form:
    rows: int
    blocks: int  # of which the last is ragged, except in a convolution
    block: int = 64
    bits: int = 4
    table: type = np.float16
    scale: type = np.float16
    transposed: bool = True
    tied: bool = False
    taps: int = 0
    group: int = 0  # the columns that share a table


FORMS = {
    "tied_one_row": Form(1, 3, tied=True),
    "tied_float32_three_bits": Form(5, 2, 32, 3, np.float32, np.float32, tied=True, group=16),
    "depth_first": Form(7, 2, scale=np.float32, transposed=False),
    "convolution": Form(6, 2, 16, table=np.float32, taps=2),
    "odd_blocks": Form(2, 3, 6),
}
# What `make test` takes, since the emulated instructions are slow to compile. `make test-matrix` takes all.
QUICK = {
    "avx2": FORMS,
    "avx512-vnni": ["tied_float32_three_bits"],
    "arm-dotprod": [],
    "sm_80": ["tied_one_row"],
    "portable": ["tied_one_row"],
}
RUNS = dict.fromkeys(QUICK, FORMS) if os.environ.get("PYQPIPE_FULL_MATRIX") else QUICK


def weight_of(cases, form, shape):
    """The ops for [column, channel, taps...], and the same in NumPy."""
    rng, rest = cases.rng, [1] * (len(shape) - 2)
    indices = rng.integers(0, 2**form.bits, shape, np.uint8)
    of_column = np.arange(shape[0]) // (form.group or shape[0])
    tables = rng.standard_normal((of_column[-1] + 1, 2**form.bits)).astype(form.table)
    scales = rng.uniform(0.1, 4, (shape[0], form.blocks, *rest)).astype(form.scale)
    dense = np.stack([tables[table][own] for table, own in zip(of_column, indices, strict=True)]).astype(np.float32)
    dense *= scales.repeat(form.block, 1)[:, : shape[1]]

    step = 1 if form.transposed else -1
    indices, scales = (each if form.transposed else each.T for each in (indices, scales))
    table = cases.weight(tables.reshape(-1, 1, *rest, 2**form.bits, 1))
    blocks = [(*pair[::step], *[0] * len(rest)) for pair in ((form.group, 0), (1, form.block))]
    entries = cases.table(indices.shape, blocks[0], form.bits, indices=cases.weight(indices, form.bits), table=table)
    return ops.AffineDequantize(entries, cases.weight(scales), None, blocks[1], entries.type).output, dense


def add_case(cases, name, form):
    """Gives what each of its outputs should be."""
    columns = int(cases.rng.integers(17, 40))
    channels = form.blocks * form.block - (0 if form.taps else int(cases.rng.integers(1, form.block)))
    weight, dense = weight_of(cases, form, (columns, channels, form.taps) if form.taps else (columns, channels))
    x = cases.random((1, form.rows, channels), np.float32)
    source, x = cases.input(x.shape, values=x), x.astype(np.float64)
    if form.taps:
        cases.add(name, cases.contraction(source, weight, win=window((form.taps,))))
        return {name: np.einsum("nrct,oct->nro", np.lib.stride_tricks.sliding_window_view(x, form.taps, 1), dense)}
    cases.add(name, cases.contraction(source, weight, transposed=form.transposed))
    if not form.tied:
        return {name: x @ dense.T}
    ids = cases.input((columns,), np.int64, values=(order := cases.rng.permutation(columns) - 3))
    cases.add(f"{name}.rows", ops.Gather(weight, ids, tensor_type(dense.shape, np.float32)).output)
    return {name: x @ dense.T, f"{name}.rows": dense[order]}


@functools.cache
def made(*names):
    expected = {}
    with ir_context(), Cases(seed=64) as cases:
        for name in names:
            with cases.named(name):
                expected |= add_case(cases, name, FORMS[name])
    return cases, expected


@pytest.mark.parametrize("isa", [isa for isa, names in RUNS.items() if names])
def test_products_and_rows_are_those_of_numpy(isa):
    cases, expected = made(*RUNS[isa])
    compiled = emulated(cases.program) if isa == "sm_80" else cases.compile(isa)
    for name, actual in Session(compiled, 2).run(cases.inputs).items():
        if name.endswith(".rows"):
            np.testing.assert_array_equal(actual, expected[name], name, strict=True)
        else:
            np.testing.assert_allclose(actual, expected[name], 0, 2e-6 * np.abs(expected[name]).max(), err_msg=name)
    slow = {notice.partition(":")[0] for notice in compiled.notices if "decoded" in notice}
    assert slow == ({"odd_blocks"} & set(RUNS[isa]) if isa == "sm_80" else set())


@pytest.mark.parametrize(
    ("isa", "look_up"), [("avx2", "pshuf.b"), ("avx512-vnni", "permvar.sf"), ("sm_80", "mma.sync")]
)
def test_a_tied_table_has_one_copy_which_the_table_kernel_reads(isa, look_up):
    lowered = pipeline.run(made("tied_one_row")[0].program, Lower(isa))
    assert look_up in str(lowered.module) and not lowered.notices
    assert len(list(lowered.store)) == 4  # the indices, the table, its number for each column, and the scales
