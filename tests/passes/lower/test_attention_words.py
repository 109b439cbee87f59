"""Attention whose result becomes codes: 16-bit products, and float32 where those would be too coarse."""

import numpy as np
import pytest

from programs import Cases
from pyqpipe import Session
from qpipe_dialect import ops
from qpipe_dialect.attributes import to_attribute
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Quantization, Step
from qpipe_dialect.tensors import tensor_type

FEATURES, VALUE_FEATURES, SCALE = 34, 21, 0.2
CODES = Quantization("uint8", 1 / 32, 128)
LOWEST = np.finfo(np.float32).min


@pytest.fixture(scope="module", params=["avx512-vnni", "avx2"])
def session(request):
    with ir_context(), Cases() as cases:
        operands = [cases.input((1, 1, 2, size), dynamic=(1,)) for size in (FEATURES, FEATURES, VALUE_FEATURES)]
        mask, kind = cases.input((1, 1, 1, 1), dynamic=(2, 3)), tensor_type((1, None, 2, VALUE_FEATURES), np.uint8)
        steps = to_attribute([Step("quantize", quantization=CODES)])
        op = ops.Attention(*operands, mask, to_attribute(SCALE), to_attribute([True] * 4), kind, epilogue=steps)
        cases.add("codes", op.output)
        shape = (1, None, 2, VALUE_FEATURES)
        for name in ("floats", "before run-time scales"):
            op = ops.Attention(*operands, mask, to_attribute(SCALE), to_attribute([True] * 4), tensor_type(shape, "f4"))
            cases.add(name, op.output)
        kinds = tensor_type(shape, "u1"), tensor_type(shape[:2], "f4"), tensor_type(shape[:2], "u1")
        cases.add("run-time codes", ops.DynamicQuantize(op.output, *kinds).results[0])
    return Session(cases.compile(request.param), 3)


def tensors(queries, keys):
    rng = np.random.default_rng(queries + keys)
    shapes = (1, queries, 2, FEATURES), (1, keys, 2, FEATURES), (1, keys, 2, VALUE_FEATURES), (1, 1, queries, keys)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def check(session, *operands):
    query, key, value, mask = (each.astype(np.float64) for each in operands)
    scores = np.einsum("bqhf,bkhf->bhqk", query, key) * SCALE + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    exact = np.einsum("bhqk,bkhf->bqhf", weights / weights.sum(-1, keepdims=True), value)
    steps = np.clip(exact / CODES.scale + CODES.zero_point, 0, 255)
    results = session.run({f"input{number}": each for number, each in enumerate(operands)})
    codes, errors = results["codes"], results["before run-time scales"] - exact
    assert np.sqrt(np.mean((errors / np.abs(exact).mean(-1, keepdims=True)) ** 2)) < 1e-3
    assert np.abs(codes - steps).max() < 0.6
    assert np.count_nonzero(codes != np.rint(steps)) <= 0.01 * codes.size
    return results


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (3, 7), (37, 128), (50, 129), (64, 1001)])
def test_any_lengths(session, queries, keys):
    check(session, *tensors(queries, keys))


def test_a_float_result_takes_words_only_on_its_way_to_codes(session):
    results = check(session, *tensors(37, 128))
    assert 1e-5 < np.abs(results["floats"] - results["before run-time scales"]).max() < 1e-3


def test_results_that_cancel_take_floats(session):
    query, key, value, mask = tensors(37, 2)
    query[:], mask[:], value[:, 1] = 0, 0, value[:, 1] / 1000 - value[:, 0]
    check(session, query, key, value, mask)


def test_whole_blocks_and_rows_that_are_masked(session):
    query, key, value, mask = tensors(40, 300)
    mask[..., :140], mask[..., 20:, 200:], mask[..., 5, :] = -np.inf, LOWEST, LOWEST
    check(session, query, key, value, mask)


def test_offsets_and_constant_features_cost_no_precision(session):
    query, key, value, mask = tensors(40, 60)
    key[..., :5] += 300
    key[..., 7], value[..., 3], query[:, 9] = 1, 2, 0
    check(session, query, key, value, mask)


def test_the_largest_words_do_not_overflow(session):
    query, key, value, mask = tensors(40, 200)
    key[:], value[:] = np.sign(key[..., :1]), 3 * np.sign(key[..., :1])
    check(session, np.sign(query[..., :1]) * np.ones_like(query) / 2, key, value, mask)


@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_a_huge_token_that_is_masked_does_not_drown_the_others(session, operand):
    operands = tensors(40, 60)
    operands[operand][:, 17], operands[3][..., 17] = 1e5, LOWEST
    check(session, *operands)
