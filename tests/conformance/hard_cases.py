"""Small graphs that IREE's own lowering of ONNX answers wrongly or refuses. Each stands for its whole kind."""

# ruff: noqa: E501
import functools

import numpy as np
import onnx

from conformance import oracle
from conformance.judging import RIGHT, WRONG, Case, Verdict, difference

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def _difference(got, want, decibels):
    if want.dtype.kind != "f" or got.shape != want.shape:
        return difference(got, want)
    finite = np.isfinite(want)
    if not np.array_equal(np.isfinite(got), finite):
        return f"{np.isfinite(got).sum()} finite values, not {finite.sum()}"
    got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
    noise, signal = ((got - want) ** 2).sum(), (want**2).sum()
    return f"{10 * np.log10((signal + 1e-30) / noise):.1f} dB" if noise > signal * 10 ** (-decibels / 10) else None


def _check(model, feeds, decibels, runs):
    for feed, outputs in zip(feeds, runs, strict=True):
        for got, want in zip(outputs, oracle.session(model).run(None, feed), strict=True):
            if fault := _difference(got, want, decibels):
                return Verdict(WRONG, fault)
    return Verdict(RIGHT)


def graph(text, feeds, weights=None, opset=19, recipe=None, decibels=50, error=False):
    """`text` is ONNX's text syntax, from the graph's signature on. The answer is ONNX Runtime's, or an error."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items())
    return Case("", model, feeds, None if error else functools.partial(_check, model, feeds, decibels), recipe)


def i64(*values):
    return np.array(values, np.int64)


def f32(*values):
    return np.array(values, np.float32)


def one(body, x, result, declared=None, **options):
    """A graph from x to y. `result` and `declared` are their shapes as the file has them."""
    kind = x.dtype.name.replace("float32", "float")
    return graph(
        f"({kind}[{declared or ','.join(map(str, x.shape))}] x) => ({kind}[{result}] y) {{ {body} }}",
        [{"x": x}],
        **options,
    )


# fmt: off
CASES = {
    # Forms whose attributes or types are easily misread.
    "float16_sum": one("y = ReduceSum<keepdims=0>(x, a)", np.ones((2, 8192), np.float16), "2", weights={"a": i64(1)}),
    "float16_mean": one("y = ReduceMean<keepdims=0>(x, a)", np.full((2, 6000), 0.7, np.float16), "2", weights={"a": i64(1)}),
    "instance_norm_free_size": one("y = InstanceNormalization(x, s, b)", normal(1, 3, 7, 9) + 1, "1,3,H,W", "1,3,H,W", weights={"s": f32(1, 2, 3), "b": f32(0, 1, 2)}),
    "instance_norm_1d_free": one("y = InstanceNormalization(x, s, b)", normal(2, 3, 11) + 1, "N,3,T", "N,3,T", weights={"s": f32(1, 2, 3), "b": f32(0, 1, 2)}),
    "max_pool_same_free_size": one('y = MaxPool<kernel_shape=[3,3], strides=[2,2], auto_pad="SAME_UPPER">(x)', normal(1, 2, 8, 9), "1,2,?,?", "1,2,H,W"),
    "max_pool_ceil_last_window": one("y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", normal(1, 2, 5, 5), "1,2,?,?"),
    "avg_pool_ceil_last_window": one("y = AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", normal(1, 2, 5, 5), "1,2,?,?"),
    "avg_pool_ceil_counts_pads": one("y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)", normal(1, 2, 6, 6)+3, "1,2,?,?"),
    "max_pool_indices": graph("(float[2,2,4,4] x) => (float[2,2,2,2] y, int64[2,2,2,2] i) { y, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }", [{"x": normal(2, 2, 4, 4)}]),
    "grid_sample": graph('(float[1,2,4,5] x, float[1,3,3,2] g) => (float[1,2,3,3] y) { y = GridSample(x, g) }', [{"x": normal(1, 2, 4, 5), "g": normal(1, 3, 3, 2)}], opset=20),
    "lstm_hard_sigmoid": one('y = LSTM<hidden_size=4, activations=["HardSigmoid","Tanh","Tanh"], activation_alpha=[0.3], activation_beta=[0.4]>(x, w, r)', normal(5, 1, 3), "5,1,1,4", weights={"w": normal(1, 16, 3), "r": normal(1, 16, 4)}),
    "lstm_hard_sigmoid_default": one('y = LSTM<hidden_size=4, activations=["HardSigmoid","Tanh","Tanh"]>(x, w, r)', normal(5, 1, 3), "5,1,1,4", weights={"w": normal(1, 16, 3), "r": normal(1, 16, 4)}),
    "pow_negative_base": graph("(float[4] x, float[4] p) => (float[4] y) { y = Pow(x, p) }", [{"x": f32(-2, -3, 0, -1), "p": f32(3, 2, 0, 5)}]),
    "uint8_clip": one("y = Clip(x, a, b)", np.uint8([3, 100, 150, 250]), "4", weights={"a": np.uint8(10), "b": np.uint8(200)}),
    "uint8_div": one("y = Div(x, a)", np.uint8([3, 100, 150, 250]), "4", weights={"a": np.uint8([2, 3, 7, 200])}),
    "lp_norm_zero_row": one("y = LpNormalization<p=2>(x)", f32([0, 0, 0], [1, -2, 3]), "2,3"),
    "log_sum_exp_large": one("y = ReduceLogSumExp<keepdims=0>(x, a)", f32([1000, 999, 3], [-1000, -1001, -1002]), "2", weights={"a": i64(1)}),
    "dynamic_scales_hide_nan": graph("(float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", [{"x": np.where(np.arange(128).reshape(2, 64) == 3, np.nan, normal(2, 64)).astype(np.float32)}], {"w": normal(64, 64)}, recipe="w8a8-dynamic", decibels=25),
    "mha_unidirectional": graph("(float[1,3,8] q, float[1,5,8] k, float[1,5,8] v) => (float[1,3,8] y) { y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v) }", [{"q": normal(1,3,8), "k": normal(1,5,8), "v": normal(1,5,8)}]),
    "scatter_from_itself": graph('(float[3,3] x, int64[3,3] i) => (float[3,3] y) { n = Neg(x) y = ScatterElements<axis=1, reduction="add">(n, i, n) }', [{"x": normal(3, 3), "i": i64([1, 2, 0], [2, 2, 1], [1, 0, 1])}]),
    "scatter_shifts_its_rows": one("n = Neg(x) u = Slice(n, s, e) y = ScatterND(n, i, u)", normal(4, 3), "4,3", weights={"s": i64(0), "e": i64(3), "i": i64([1], [2], [3])}),
    "loop_state_shares_a_buffer": graph("(float[T,N,4] x, float[1,N,1] h) => (float[T,1,N,1] y) { y = GRU<hidden_size=1, linear_before_reset=1>(x, w, r, , , h) }", [{"x": normal(3, 2, 4), "h": normal(1, 2, 1)}], {"w": normal(1, 3, 4), "r": normal(1, 3, 1)}),
    "gather_from_a_cut_column": graph("(float[5,C] x, int64[9] i) => (float[9,1] y) { c = Slice(x, s, e, e) y = Gather(c, i) }", [{"x": normal(5, 3), "i": rng.integers(0, 5, 9)}], {"s": i64(0), "e": i64(1)}),
    "gather_from_a_picked_column": graph("(float[5,C] x, int64[9] i) => (float[9] y) { c = Gather<axis=1>(x, k) y = Gather(c, i) }", [{"x": normal(5, 3), "i": rng.integers(0, 5, 9)}], {"k": np.int64(0)}),
    # Inputs that have no answer.
    "gather_out_of_range": graph("(float[5,3] x, int64[2] i) => (float[2,3] y) { j = Add(i, one) y = Gather(x, j) }", [{"x": normal(5, 3), "i": i64(1, 4000)}], {"one": i64(1)}, error=True),
    "gather_from_nothing": graph("(float[2,N,3] x, int64[2] i) => (float[2,2,3] y) { y = Gather<axis=1>(x, i) }", [{"x": normal(2, 0, 3), "i": i64(0, 0)}], error=True),
    "reshape_does_not_divide": one("y = Reshape(x, s)", normal(1, 10), "?,4", "1,T", weights={"s": i64(-1, 4)}, error=True),
    # Ordinary forms that IREE's own lowering lacks.
    "broadcast_free_size_one": graph("(float[A,4] x, float[B,4] z) => (float[?,4] y) { y = Add(x, z) }", [{"x": normal(3, 4), "z": normal(1, 4)}]),
    "slice_backwards_3": one("y = Slice(x, s, e, a, t)", normal(10, 3), "?,3", weights={"s": i64(100), "e": i64(-100), "a": i64(0), "t": i64(-3)}),
    "grid_sample_border": graph('(float[1,2,4,5] x, float[1,3,3,2] g) => (float[1,2,3,3] y) { y = GridSample<padding_mode="border", align_corners=1>(x, g) }', [{"x": normal(1, 2, 4, 5), "g": normal(1, 3, 3, 2)}], opset=20),
    "pad_wrap": one('y = Pad<mode="wrap">(x, p)', normal(1, 2, 5, 5), "1,2,7,7", weights={"p": i64(0, 0, 1, 1, 0, 0, 1, 1)}),
    "pad_nothing": one("y = Pad(x, p)", normal(2, 8, 0, 5), "4,10,?,?", "2,8,A,B", weights={"p": i64(2, 1, 1, 0, 0, 1, 2, 3)}),
    "pad_negative": one('y = Pad(x, p)', normal(1, 2, 5, 5), "1,2,?,?", weights={"p": i64(0, 0, -1, 1, 0, 0, 1, -2)}),
    "conv_transpose_same": one('y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, w)', normal(1, 4, 5, 6), "1,3,10,12", weights={"w": normal(4, 3, 3, 3)}),
    "resize_channels_last": one('y = Resize<mode="linear">(x, , s)', normal(1, 4, 5, 3), "1,8,10,3", weights={"s": f32(1, 2, 2, 1)}),
    "resize_axes": one('y = Resize<mode="nearest", axes=[2,3]>(x, , , s)', normal(1, 2, 4, 5), "1,2,7,9", weights={"s": i64(7, 9)}),
    "resize_antialias": one('y = Resize<mode="linear", antialias=1>(x, , , s)', normal(1, 2, 12, 12), "1,2,5,5", weights={"s": i64(1,2,5,5)}),
    "matmul_vector": one("y = MatMul(x, w)", normal(2, 3, 8), "2,3", weights={"w": normal(8)}),
    "unsigned_constant_output": graph("(float[2,3] x) => (float[3,2] y, uint8[2] c) { y = Transpose(x) c = Identity(k) }", [{"x": normal(2, 3)}], {"k": np.uint8([1, 200])}),
    "roi_align": graph("(float[1,2,8,8] x, float[2,4] r, int64[2] b) => (float[2,2,3,3] y) { y = RoiAlign<output_height=3, output_width=3, sampling_ratio=2>(x, r, b) }", [{"x": normal(1, 2, 8, 8), "r": f32([0, 0, 5, 5], [1.5, 2, 7, 6]), "b": i64(0, 0)}]),
    "nms_with_threshold": graph("(float[1,4,4] b, float[1,1,4] s) => (int64[?,3] y) { y = NonMaxSuppression(b, s, m, i, t) }", [{"b": f32([[0, 0, 1, 1], [0, .1, 1, 1.1], [0, 5, 1, 6], [0, 9, 1, 10]]), "s": f32([[.9, .8, .6, .1]])}], {"m": i64(10), "i": f32(.5), "t": f32(.3)}),
}
# fmt: on
for name, case in CASES.items():
    case.name = name
