"""Each op's meaning in NumPy, against ONNX Runtime or plain loops."""

import numpy as np
import pytest

from models import Net, run_onnx
from qpipe_dialect import ops, weight_ops
from qpipe_dialect.errors import Error
from qpipe_dialect.records import STEP_NUMBERS, Quantization, Step, Window
from single_ops import One, Packed, Type, evaluate, f32, i8, u8

CODES = Quantization("uint8", 0.25, 100)
WINDOW = Window((3, 2), (2, 1), (1, 2), (1, 0), (2, 1))
ONNX_WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}


@pytest.fixture
def draw():
    rng = np.random.default_rng(0)

    def draw(*shape, dtype=np.float32, bits=8):
        if np.dtype(dtype).kind == "f":
            return rng.standard_normal(shape).astype(dtype)
        return rng.integers(0, 256, shape).astype(dtype) >> 8 - bits

    return draw


def onnx(build, x):
    """The one output of `build(net, x)`."""
    net = Net(opset=21)
    [result] = run_onnx(net.model(build(net, net.input("x", x.shape, x.dtype))), {"x": x}).values()
    return result


def first(x):
    return np.ascontiguousarray(np.moveaxis(x, -1, 1))


def same(actual, expected, tolerance=0):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 101), ("int8", -7), ("uint16", 300), ("int16", -3)])
def test_quantize_rounds_ties_to_even_and_saturates(dtype, zero_point):
    x, coding = np.float32([*np.arange(-40, 40, 0.125), 1e6, -1e6]), Quantization(dtype, 0.25, zero_point)
    parameters = np.float32(0.25), np.array(zero_point, dtype)
    codes = evaluate(One(ops.Quantize, input=x, quantization=coding, output=Type(x.shape, dtype)))
    same(codes, onnx(lambda net, x: net.QuantizeLinear(x, *parameters), x))
    values = evaluate(One(ops.Dequantize, input=codes, quantization=coding, output=f32(*x.shape)))
    same(values, onnx(lambda net, x: net.DequantizeLinear(x, *parameters), codes))


def test_quantize_takes_nan_to_the_lowest_code():
    x = np.float32([np.nan, np.inf, -np.inf, 3e38])
    assert evaluate(One(ops.Quantize, input=x, quantization=CODES, output=u8(4))).tolist() == [0, 255, 0, 255]


def test_each_row_is_quantized_by_its_own_range(draw):
    x = draw(3, 50) + np.float32([[0], [5], [-5]])
    codes, scales, zeros = evaluate(One(ops.DynamicQuantize, input=x, codes=u8(3, 50), scale=f32(3), zero_point=u8(3)))
    for row in range(3):
        net = Net()
        expected = run_onnx(net.model(*net.DynamicQuantizeLinear(net.input("x", [50]), outputs=3)), {"x": x[row]})
        for actual, wanted in zip((codes[row], scales[row], zeros[row]), expected.values(), strict=True):
            same(actual, wanted)
    values = evaluate(One(ops.DynamicDequantize, codes=codes, scale=scales, zero_point=zeros, output=f32(3, 50)))
    assert (np.abs(values - x) <= 0.501 * scales[:, None]).all()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_affine_weights_with_ragged_blocks_and_a_mask(draw, dtype):
    codes, zeros, scales = (
        draw(5, 7, dtype=dtype, bits=3),
        draw(3, 3, dtype=dtype, bits=3),
        draw(3, 3, dtype=np.float16),
    )
    mask = draw(5, 7, dtype=np.uint8, bits=1)
    op = One(ops.AffineDequantize, codes=Packed(codes, 3), scale=scales, zero_point=Packed(zeros, 3), block=[2, 3])
    expected = np.empty((5, 7), np.float32)
    for i, j in np.ndindex(5, 7):
        expected[i, j] = (
            int(mask[i, j]) * (int(codes[i, j]) - int(zeros[i // 2, j // 3])) * float(scales[i // 2, j // 3])
        )
    same(evaluate(op | {"mask": Packed(mask, 1), "output": f32(5, 7)}), expected)


def test_tables_of_vectors(draw):
    indices, table = draw(3, 5, dtype=np.uint8, bits=2), draw(2, 3, 4, 2, dtype=np.float16)
    op = One(
        weight_ops.LutToDense, indices=Packed(indices, 2), table=table, block=[4, 2], vector_axis=0, output=f32(5, 5)
    )
    expected = [[table[i // 4, j // 2, indices[i // 2, j], i % 2] for j in range(5)] for i in range(5)]
    same(evaluate(op), np.float32(expected))


def test_sparse_cast_and_gather():
    mask = Packed(np.uint8([[0, 1, 1], [1, 0, 0]]), 1)
    sparse = One(weight_ops.SparseToDense, mask=mask, values=np.float16([1, 2, 3]), output=Type((2, 3), "float16"))
    table = One(weight_ops.Cast, input=sparse, output=f32(2, 3))
    rows = evaluate(One(ops.Gather, table=table, indices=np.array([[-1, 0]]), output=f32(1, 2, 3)))
    assert rows.tolist() == [[[3, 0, 0], [0, 1, 2]]]
    with pytest.raises(Error, match="keeps 3 values, but 2 are stored"):
        evaluate(sparse | {"values": np.float16([1, 2])})


ACTIVATIONS = {
    Step("relu"): lambda net, x: net.Relu(x),
    Step("clip", (-1.0, 6.0)): lambda net, x: net.Clip(x, -1.0, 6.0),
    Step("leaky_relu", (0.25,)): lambda net, x: net.LeakyRelu(x, alpha=0.25),
    Step("sigmoid"): lambda net, x: net.Sigmoid(x),
    Step("tanh"): lambda net, x: net.Tanh(x),
    Step("silu"): lambda net, x: net.Mul(x, net.Sigmoid(x)),
    Step("hard_sigmoid", (0.25, 0.4)): lambda net, x: net.HardSigmoid(x, alpha=0.25, beta=0.4),
    Step("hard_swish"): lambda net, x: net.HardSwish(x),
    Step("gelu"): lambda net, x: net.Gelu(x),
    Step("gelu_tanh"): lambda net, x: net.Gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("step", ACTIVATIONS, ids=lambda step: step.kind)
def test_activation(step):
    x = np.linspace(-9, 9, 200, dtype=np.float32)
    same(evaluate(One(ops.Elementwise, input=x, epilogue=[step], output=f32(200))), onnx(ACTIVATIONS[step], x), 2e-6)


@pytest.mark.parametrize("kind", ["add", "mul"])
def test_steps_take_their_operands_in_order(draw, kind):
    x, residual, vectors = draw(4, 5, dtype=np.uint8), draw(4, 5, dtype=np.uint8, bits=4) + 92, [draw(5), draw(5)]
    steps = [
        Step("mul"),
        Step("round", (), CODES),
        Step(f"{kind}_residual", (), CODES),
        Step("add"),
        Step("quantize", (), CODES),
    ]
    op = One(ops.Elementwise, input=x, quantization=CODES, vectors=vectors, residual=residual, epilogue=steps)

    def spelled(net, x):
        coding = np.float32(0.25), np.uint8(100)
        x = net.QuantizeLinear(net.Mul(net.DequantizeLinear(x, *coding), vectors[0]), *coding)
        x = getattr(net, kind.title())(net.DequantizeLinear(x, *coding), net.DequantizeLinear(residual, *coding))
        return net.QuantizeLinear(net.Add(x, vectors[1]), *coding)

    same(evaluate(op | {"output": u8(4, 5)}), onnx(spelled, x))
    untested = STEP_NUMBERS.keys() - {step.kind for step in (*ACTIVATIONS, *steps)}
    assert untested <= {"add_residual", "mul_residual"}


def test_float_convolution(draw):
    x, weight = draw(2, 7, 6, 4), draw(6, 2, 3, 2)
    actual = evaluate(One(ops.Conv, input=x, weight=weight, window=WINDOW, groups=2, output=f32(2, 4, 5, 6)))
    same(first(actual), onnx(lambda net, x: net.Conv(x, weight, group=2, **ONNX_WINDOW), first(x)), 2e-6)


def test_integer_convolution_pads_with_the_zero_point(draw):
    x, codes, scales = draw(2, 7, 6, 4, dtype=np.uint8), draw(6, 2, 3, 2, dtype=np.uint8), draw(6, 1, 1, 1)
    zeros = np.full(scales.shape, 9, np.uint8)
    weight = One(
        ops.AffineDequantize, codes=codes, scale=scales, zero_point=zeros, block=[1, 0, 0, 0], output=f32(6, 2, 3, 2)
    )
    actual = evaluate(
        One(ops.Conv, input=x, weight=weight, window=WINDOW, groups=2, quantization=CODES, output=f32(2, 4, 5, 6))
    )
    sums = onnx(lambda net, x: net.ConvInteger(x, codes, np.uint8(100), np.uint8(9), group=2, **ONNX_WINDOW), first(x))
    same(first(actual), sums.astype(np.float32) * (scales[:, 0] * np.float32(0.25)))


def test_integer_matmul_with_run_time_scales(draw):
    x, row_scales, zeros = draw(3, 900, dtype=np.uint8), draw(3), draw(3, dtype=np.uint8)
    codes, scales = draw(900, 4, dtype=np.int8), draw(1, 4)
    weight = One(ops.AffineDequantize, codes=codes, scale=scales, block=[0, 1], output=f32(900, 4))
    op = One(ops.MatMul, input=x, weight=weight, input_scale=row_scales, input_zero_point=zeros, output=f32(3, 4))
    sums = (x.astype(np.int64) - zeros[:, None]) @ codes.astype(np.int64)
    same(evaluate(op), sums.astype(np.float32) * row_scales[:, None] * scales)


def test_transposed_matmul(draw):
    x, weight = draw(2, 3, 7), draw(4, 7)
    actual = evaluate(One(ops.MatMul, input=x, weight=weight, transposed=True, output=f32(2, 3, 4)))
    same(actual, onnx(lambda net, x: net.MatMul(x, weight.T), x), 2e-6)


def test_batch_matmul(draw):
    left, right = draw(2, 3, 40, dtype=np.uint8), draw(2, 40, 5, dtype=np.uint8)
    codings = {"left_quantization": CODES, "right_quantization": Quantization("uint8", 0.5, 7)}
    sums = onnx(lambda net, x: net.MatMulInteger(x, right, np.uint8(100), np.uint8(7)), left)
    same(evaluate(One(ops.BatchMatMul, left=left, right=right, **codings, output=f32(2, 3, 5))), np.float32(sums / 8))


def test_max_pool_ignores_its_padding(draw):
    x = -draw(2, 7, 6, 4, dtype=np.uint8, bits=7).astype(np.int8)
    actual = evaluate(One(ops.MaxPool, input=x, window=WINDOW, output=i8(2, 4, 5, 4)))
    same(first(actual), onnx(lambda net, x: net.MaxPool(x, **ONNX_WINDOW), first(x)))


def test_layer_norm_scales_only_its_codes(draw):
    x, scale, bias, factors = draw(3, 20) + 4, draw(20), draw(20), draw(20)
    op = One(ops.LayerNorm, input=x, scale=scale, bias=bias, factors=factors, epsilon=0.01, quantization=CODES)
    values, codes = evaluate(op | {"output": f32(3, 20), "codes": u8(3, 20)})
    same(values, onnx(lambda net, x: net.LayerNormalization(x, scale, bias, epsilon=0.01), x), 1e-5)
    same(codes, onnx(lambda net, x: net.QuantizeLinear(x, np.float32(0.25), np.uint8(100)), values * factors))


def test_attention(draw):
    query, key, value, mask = draw(2, 5, 3, 4), draw(2, 3, 6, 4), draw(2, 6, 3, 7), draw(2, 1, 1, 6)
    mask[..., 2] = -np.inf
    op = One(
        ops.Attention, query=query, key=key, value=value, mask=mask, scale=0.5, tokens_first=[True, False, True, True]
    )
    expected = np.empty((2, 5, 3, 7), np.float32)
    for batch, token, head in np.ndindex(2, 5, 3):
        weights = np.exp(key[batch, head] @ query[batch, token, head] * 0.5 + mask[batch, 0, 0])
        expected[batch, token, head] = weights / weights.sum() @ value[batch, :, head]
    same(evaluate(op | {"output": f32(2, 5, 3, 7)}), expected, 2e-6)


def test_causal_attention_turns_pairs_and_keeps_to_its_window(draw):
    query, key, value, angles = draw(1, 6, 16), draw(1, 6, 8), draw(1, 6, 8), draw(1, 6, 2)
    op = One(ops.CausalAttention, query=query, key=key, value=value, rotation=[np.cos(angles), np.sin(angles)])
    queries, keys = (
        (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * angles[0, :, None])
        for x in (query.reshape(6, 4, 4), key.reshape(6, 2, 4))
    )
    expected = np.empty((6, 4, 4), np.float32)
    for token, head in np.ndindex(6, 4):
        seen = slice(max(token - 2, 0), token + 1), head // 2
        weights = np.exp((keys[seen] @ queries[token, head].conj()).real * 0.5)
        expected[token, head] = weights / weights.sum() @ value.reshape(6, 2, 4)[seen]
    actual = evaluate(op | {"heads": 4, "scale": 0.5, "window": 3, "output": f32(1, 6, 16)})
    same(actual, expected.reshape(1, 6, 16), 2e-6)
