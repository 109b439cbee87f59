"""ONNX Runtime's attention and rotary ops, against its own kernels."""

import numpy as np
import onnx_ir as ir
import pytest

import pyqpipe
from driver.loading.onnx_input.onnx_cases import random
from models import Net, run_onnx
from pyqpipe.loading.onnx_input import read_model

i32 = np.int32
ANGLES = random(16, 8)


def build(op_type, operands, outputs=1, **attributes):
    """Arrays of the operands become inputs, whose batch and tokens are free. An empty string is left out."""
    net, feeds = Net(), {}
    for number, array in enumerate(operands):
        if not isinstance(array, str):
            free = {3: (0, 1), 4: (0, 2)}.get(array.ndim, ())
            shape = [f"size_{number}_{axis}" if axis in free else size for axis, size in enumerate(array.shape)]
            feeds[net.input(f"x{number}", shape, array.dtype)] = np.asarray(array)
    names = [f"x{number}" if f"x{number}" in feeds else "" for number in range(len(operands))]
    results = getattr(net, op_type)(*names, outputs=outputs, domain="com.microsoft", **attributes)
    return net.model(*([results] if outputs == 1 else results)), feeds


def compare(source, feeds, real=...):
    actual = run_onnx(ir.to_proto(read_model(source).model), feeds)
    for name, expected in run_onnx(source, feeds).items():
        rows = real if expected.ndim == 3 else ...
        np.testing.assert_allclose(actual[name][rows], expected[rows], atol=2e-5, strict=True, err_msg=name)


def grouped(tokens, stored, lengths, *more, packed=False, **attributes):
    batch = len(lengths)
    parts = [random(batch, tokens, width, seed=n) for n, width in enumerate((64, 32, 32))]
    parts = [np.concatenate(parts, 2), "", ""] if packed else parts
    past = ["", ""] if stored is None else [random(batch, 2, stored, 16, seed=n) for n in range(2)]
    operands = [*parts, *past, i32(lengths) - 1, i32(max(lengths)), *more]
    return build("GroupQueryAttention", operands, 3, num_heads=4, kv_num_heads=2, **attributes)


TABLES = np.cos(ANGLES), np.sin(ANGLES)
STEPS = {
    "a prompt": (5, None, [5, 5]),
    "a prompt with an empty past": (5, 0, [5]),
    "a padded prompt": (5, 0, [3, 5]),
    "a token": (1, 6, [7, 4]),
    "a second prompt": (3, 4, [7]),
    "a token in a long buffer": (1, 9, [3, 5]),
}
OPTIONS = {
    "plain": ((), {}),
    "packed and rotary": (TABLES, {"packed": True, "do_rotary": 1, "scale": 0.1}),
    "interleaved": (TABLES, {"do_rotary": 1, "rotary_interleaved": 1}),
    "window and cap": ((), {"local_window_size": 3, "softcap": 1.5}),
    "smooth": ((), {"smooth_softmax": 1}),
    "sinks": (("", "", "", "", random(4)), {}),
    "both ways": ((), {"causal": 0}),
}


@pytest.mark.parametrize(
    ("step", "option"),
    [(step, option) for n, option in enumerate(OPTIONS) for step in (STEPS if n < 2 else [*STEPS][2:5])],
)
def test_group_query_attention(step, option):
    more, attributes = OPTIONS[option]
    tokens, _, lengths = STEPS[step]
    real = np.arange(tokens) < np.array(lengths)[:, None]  # What padding gives is not specified.
    compare(*grouped(*STEPS[step], *more, **attributes), real)


@pytest.mark.parametrize("step", [*STEPS][2:])
def test_group_query_attention_with_places_and_a_bias(step):
    tokens, _, lengths = STEPS[step]
    places = (np.arange(len(lengths) * tokens).reshape(-1, tokens) * 3 + 2) % 11
    bias = random(1, 4, tokens, max(lengths))
    compare(*grouped(*STEPS[step], *TABLES, places, bias, do_rotary=1, softcap=2.0))


def test_queries_and_keys_are_normalized():
    """ONNX Runtime does that on CUDA only, so it is given the normalized operands."""
    gains = random(16), random(16, seed=1)
    source, feeds = grouped(3, 4, [7], *[""] * 7, *gains, q_norm_epsilon=0.5)
    plain, normalized = grouped(3, 4, [7])
    for name, gain, epsilon in zip(("x0", "x1"), gains, (0.5, 1e-6), strict=True):
        heads = normalized[name].reshape(1, 3, -1, 16)
        normalized[name] = (heads / np.sqrt(np.mean(heads**2, -1, keepdims=True) + epsilon) * gain).reshape(1, 3, -1)
    actual = run_onnx(ir.to_proto(read_model(source).model), feeds)
    for name, expected in run_onnx(plain, normalized).items():
        np.testing.assert_allclose(actual[name], expected, atol=2e-5)


def test_rotary_tables_are_not_compressed():
    net = Net()
    x, places = net.input("x", [1, 3, 16]), net.input("places", [1, 3], np.int64)
    source = net.model(net.RotaryEmbedding(x, places, *TABLES, domain="com.microsoft"))
    assert "constexpr" not in str(pyqpipe.compress(source, pyqpipe.Recipe("w4", weights={"min_size": 0})))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"sliding_window_cache": 1}, "sliding_window_cache=1"), ({"qk_output": 1}, "qk_output=1")],
)
def test_forms_that_are_refused(attributes, message):
    with pytest.raises(pyqpipe.Error, match=message):
        read_model(grouped(1, 6, [7], **attributes)[0])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("places", [[4], [[3, 0, 9], [1, 2, 3]]])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((2, 3, 32), {}), ((2, 2, 3, 16), {}), ((2, 3, 64), {"num_heads": 2, "rotary_embedding_dim": 16})],
)
def test_rotary_embedding(shape, attributes, places, interleaved):
    operands = [random(*shape), np.array(places), *TABLES]
    compare(*build("RotaryEmbedding", operands, interleaved=interleaved, **attributes))


Q, K, V, BIAS = random(2, 3, 8), random(2, 5, 8), random(2, 5, 12), random(28)
PAST = random(2, 2, 4, 4), random(2, 2, 4, 4, seed=1)
MULTI_HEAD = {
    "more keys than queries": ([Q, K, V], 1),
    "one query": ([Q[:, :1], K, V], 1),
    "lengths": ([Q, K, V, BIAS, i32([2, 5])], 1),
    "padding on the left": ([Q, K, V, "", i32([[0, 0, 1, 1, 1], [1] * 5])], 1),
    "a mask and a bias": ([Q, K, V, "", i32(random(2, 3, 5) > -0.5), random(1, 2, 3, 5)], 1),
    "a past": ([Q, Q + 1, Q - 1, BIAS[:24], "", "", *PAST], 3),
    "the cache of a cross attention": ([Q, *PAST, BIAS[:24]], 1),
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("name", MULTI_HEAD)
def test_multi_head_attention(name, unidirectional):
    compare(*build("MultiHeadAttention", *MULTI_HEAD[name], num_heads=2, unidirectional=unidirectional))


@pytest.mark.parametrize("apart", [0, 1])
def test_packed_operands(apart):
    """ONNX Runtime has these for CUDA only, so it is given the parts."""
    parts = [random(2, 3, 8, seed=n) for n in range(3)]
    packed = np.stack([part.reshape(2, 3, 2, 4) for part in parts[apart:]], 3)
    source, feeds = build("MultiHeadAttention", [*parts[:apart], packed], num_heads=2)
    (expected,) = run_onnx(*build("MultiHeadAttention", parts, num_heads=2)).values()
    (actual,) = run_onnx(ir.to_proto(read_model(source).model), feeds).values()
    np.testing.assert_allclose(actual, expected, atol=1e-5)
