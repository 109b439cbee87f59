"""The arithmetic on weights, against known vectors and plain restatements."""

import itertools
import pickle
from functools import partial

import numpy as np
import pytest

from qpipe_dialect.blocks import spread
from qpipe_dialect.packing import pack, unpack
from qpipe_passes.encodings.base import WeightPlan
from qpipe_passes.numerics import clustering, hessians, pruning
from qpipe_passes.numerics.affine import Codes, parameters, quantize_weight, weight_parameters
from qpipe_passes.numerics.gptq import Feedback, Layout
from qpipe_passes.numerics.palettes import Grouping, make_tables, nearest_indices
from qpipe_passes.weights.encode import Job, encode_weight


@pytest.mark.parametrize(
    ("codes", "scale", "zero_point", "expected"),
    [
        (Codes(8), 2 / 127, 0, [-64, 0, 32, 127]),
        (Codes(8, signed=False), 2 / 127, 127, [63, 127, 159, 254]),
        (Codes(8, symmetric=False), 3 / 255, -43, [-128, -43, -1, 127]),
        # 0.5 / (3 / 255) is a tie in exact arithmetic, and the stored scale is a little larger.
        (Codes(8, signed=False, symmetric=False), 3 / 255, 85, [0, 85, 127, 255]),
        (Codes(4, symmetric=False), 0.2, -3, [-8, -3, -1, 7]),
        (Codes(4), 2 / 7, 0, [-3, 0, 2, 7]),
    ],
)
def test_affine_vectors(codes, scale, zero_point, expected):
    found = quantize_weight(np.float32([-1, 0, 0.5, 2]), (0,), codes)
    assert [each.tolist() for each in found] == [expected, [np.float32(scale)], [zero_point]]


def test_parameters_do_not_overflow_or_vanish_in_float16():
    assert parameters(np.float16(-600), np.float16(10), Codes(symmetric=False), np.float16)[1] == 123
    for size in (60_000, 1e-6, 0):
        assert 0 < parameters(np.float16(-size), np.float16(size), Codes(), np.float16)[0] < np.inf


@pytest.mark.parametrize(
    ("bits", "values", "packed"),
    [
        (1, [0, 0, 1, 1, 0, 0, 0, 0, 1], "0c01"),
        (2, [0, 3, 2, 1, 3], "6c03"),
        (3, [1, 2, 3, 4, 5], "d158"),
        (4, [-6, 7, 1], "7a01"),
        (6, [63, 1, 32], "7f0002"),
    ],
)
def test_packing_vectors(bits, values, packed):
    assert pack(np.int8(values), bits).tobytes().hex() == packed


@pytest.mark.parametrize("bits", range(1, 8))
def test_packing_is_one_stream_of_bits(bits):
    rng = np.random.default_rng(bits)
    for count, dtype in itertools.product(range(1, 26), (np.int8, np.uint8)):
        values = (rng.integers(0, 2**bits, count) - (dtype is np.int8) * 2 ** (bits - 1)).astype(dtype)
        stream = sum((int(value) % 2**bits) << (bits * at) for at, value in enumerate(values))
        assert pack(values, bits).tobytes() == stream.to_bytes(-(-count * bits // 8), "little")
        np.testing.assert_array_equal(unpack(pack(values, bits), bits, [count], dtype), values, strict=True)


@pytest.mark.parametrize("seed", range(40))
def test_affine_error_is_half_a_step(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 12, rng.integers(2, 5))
    block, codes = rng.integers(0, 6, len(shape)), Codes(rng.choice([2, 4, 8]), *map(bool, rng.integers(0, 2, 2)))
    weight = np.float32(rng.standard_normal(shape) * 10.0 ** rng.integers(-12, 12) * (rng.random(shape) < 0.8))
    values, scale, zero_point = quantize_weight(weight, block, codes)
    step = spread(scale, shape, block).astype(np.float64)
    decoded = (values.astype(int) - spread(zero_point, shape, block)) * step
    assert codes.low <= values.min() and values.max() <= codes.high and (scale > 0).all()
    assert (np.abs(decoded - weight) <= step * (0.501 + 2.0 ** (codes.bits - 10))).all()
    assert not decoded[weight == 0].any()


def test_clipping_gives_up_only_an_unimportant_outlier():
    weight = np.tile(np.float32([*np.linspace(-1, 1, 63), 1.8]), (2, 1))
    importance = np.ones_like(weight)
    importance[:, -1] = 0, 1000
    scale, _ = weight_parameters(weight, (1, 0), Codes(4), importance)
    assert scale[0] < 1.15 / 7 and scale[1] == np.float32(1.8) / 7


def test_pruning():
    assert pruning.by_magnitude(np.float32([1, -2, 3, -4]), 0.5).tolist() == [False, False, True, True]
    for sparsity, kept in (0, 8), (0.25, 6), (1, 0):  # ties do not overshoot
        assert pruning.by_magnitude(np.ones(8, np.float32), sparsity).sum() == kept
    assert pruning.by_threshold(np.float32([1, -2, 0]), 1).tolist() == [False, True, False]
    row = np.float32([[4, -1, 2, 3, 9, 1, -5]])
    assert (row * pruning.n_of_m(row, 3, 4, 1)).tolist() == [[4, 0, 0, 0, 9, 0, 0]]
    assert (row * pruning.n_of_m(row, 2, 4, 1)).tolist() == [[4, 0, 0, 3, 9, 0, -5]]
    assert (row * pruning.by_magnitude(row, 0.5, 1, 2)).tolist() == [[0, 0, 0, 0, 9, 1, -5]]


def test_kmeans_reaches_the_known_optimum():
    """For a normal distribution and 16 entries, the least mean squared error is 0.009497 (Max 1960)."""
    points = np.random.default_rng(0).standard_normal((200_000, 1))
    entries = clustering.kmeans(points, 16)
    assert np.square(entries[clustering.nearest(points, entries)] - points).mean() < 0.0097
    assert (clustering.kmeans(points, 16, np.where(points[:, 0] > 0, 1.0, 0)) > 0).sum() >= 13


@pytest.mark.parametrize("method", ["kmeans", "uniform", "unique"])
@pytest.mark.parametrize("values", [[0.0], [0.25], [-1.5, 2.0]])
def test_tables_of_few_values_are_exact(method, values):
    weight, grouping = np.resize(np.float32(values), (5, 8)), Grouping(0, 0)
    tables = make_tables(weight, grouping, method, 2)
    np.testing.assert_array_equal(tables.decoded()[0, :, 0][nearest_indices(weight, grouping, tables)], weight)


def correlated(rng, rows, depth):
    return np.float32(rng.standard_normal((rows, 8)) @ rng.standard_normal((8, depth)) + rng.random((rows, depth)))


def gathered(*batches):
    accumulator = hessians.HessianBuilder(1, batches[0].shape[1])
    for batch in batches:
        accumulator.add(batch)
    return accumulator.result()


def test_hessians_do_not_depend_on_the_batches():
    x = correlated(np.random.default_rng(0), 2500, 20)
    whole = gathered(x)
    np.testing.assert_allclose(whole.sums[0][0], x.T.astype(np.float64) @ x, rtol=1e-4, atol=0.01)
    np.testing.assert_array_equal(gathered(*np.split(x, [3, 1030, 1031])).sums, whole.sums)
    assert whole.rows == 2500


def test_gptq_equals_its_textbook_form():
    """That form updates the later weights through the inverse of the Hessian."""
    rng = np.random.default_rng(0)
    x, weight = correlated(rng, 600, 150), np.float32(rng.standard_normal((7, 150)))
    feedback, (scale, zero_point) = (
        Feedback(weight.shape, Layout((0, 1)), gathered(x)),
        weight_parameters(weight, (1, 0), Codes(4)),
    )
    ((order, lower),) = feedback._factors
    damped = lower.T[..., 0] @ (feedback._costs[0, order] * lower[0]) * 600
    off_diagonal = ~np.eye(150, dtype=bool)
    np.testing.assert_allclose(damped[off_diagonal], (x.T @ x)[np.ix_(order, order)][off_diagonal], atol=0.05)
    inverse, left, expected = np.linalg.inv(damped), weight[:, order].astype(np.float64), np.zeros(weight.shape)
    for at, place in enumerate(order):
        expected[:, place] = np.clip(np.rint(left[:, at] / scale[:, 0]), -7, 7)
        left -= np.outer(left[:, at] - expected[:, place] * scale[:, 0], inverse[at] / inverse[at, at])
        inverse -= np.outer(inverse[:, at], inverse[at] / inverse[at, at])
    np.testing.assert_array_equal(feedback.codes(weight, scale, zero_point, (1, 0), Codes(4), None), expected)


def test_long_sums_are_cut_into_parts_and_jobs_can_be_pickled(monkeypatch):
    monkeypatch.setattr(hessians, "_parts", partial(hessians._parts, longest=64))
    rng = np.random.default_rng(0)
    x, weight = correlated(rng, 600, 150), np.float32(rng.standard_normal((30, 150)))
    plan, inputs = WeightPlan("affine", 4, (1, 0)), (Layout((0, 1)), gathered(x))
    assert [each.shape for each in inputs[1].sums] == [(1, 50, 50)] * 3
    results = [encode_weight(pickle.loads(pickle.dumps(Job(weight, plan, each)))) for each in (None, inputs)]
    nearest, guided = (np.square(x @ (each.values * each.scale - weight).T).sum() for each in results)
    assert guided < nearest / 4
