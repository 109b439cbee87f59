import math

import numpy as np
import pytest

from driver.loading.onnx_input.onnx_cases import build, clean, ops, random

NUMBERS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "zero": 0.0, "sixth": 1 / 6}
NUMBERS |= {"root": math.sqrt(2), "inverse": math.sqrt(0.5), "k": 0.044715, "c": math.sqrt(2 / math.pi)}
ERF = "d = Div(x, root) e = Erf(d) f = Add(e, one)"
TANH = "p = Pow(x, three) q = Mul(p, k) r = Add(x, q) s = Mul(r, c) e = Tanh(s) f = Add(e, one)"
FAST_TANH = "p = Mul(x, k) q = Mul(p, x) r = Add(one, q) u = Mul(x, c) s = Mul(u, r) e = Tanh(s) f = Add(one, e)"
CENTRE = "m = ReduceMean(x, axes) d = Sub(x, m)"
DEVIATION = "v = ReduceMean(p, axes) e = Add(v, epsilon) s = Sqrt(e)"
NORM = f"{CENTRE} p = Pow(d, two) {DEVIATION} n = Div(d, s)"


def on_rows(body, **weights):
    weights = NUMBERS | {"axes": [-1], "epsilon": 1e-12, "gain": random(6), "bias": random(6, seed=1)} | weights
    return clean(build(f"(float[batch, 4, 6] x) => (float[] y) {{ {body} }}", **weights))


def on_image(body, size="7, 8", outputs="float[] y", **weights):
    statistics = {name: abs(random(6, seed=seed)) + 0.1 for seed, name in enumerate(("g", "o", "m", "v", "b"))}
    weights = {"w": random(6, 4, 3, 3)} | statistics | weights
    return clean(build(f"(float[n, 4, {size}] x) => ({outputs}) {{ {body} }}", **weights), tolerance=1e-4)


@pytest.mark.parametrize(
    ("inner", "approximate"),
    [(ERF, "none"), ("d = Mul(inverse, x) e = Erf(d) f = Add(one, e)", "none"), (TANH, "tanh"), (FAST_TANH, "tanh")],
)
@pytest.mark.parametrize(
    "outer",
    [
        "h = Mul(x, f) y = Mul(h, half)",
        "h = Mul(half, f) y = Mul(x, h)",
        "h = Mul(x, half) y = Mul(h, f)",
        "h = Mul(f, x) y = Div(h, two)",
    ],
)
def test_gelu(inner, approximate, outer):
    (node,) = on_rows(f"{inner} {outer}")
    assert (node.op_type, node.name, node.attributes["approximate"].value) == ("Gelu", "to_y", approximate)


def test_gelu_between_other_products():
    body = "x = Mul(i, two)" + ERF + " h = Mul(x, f) g = Mul(h, half) y = Mul(g, i)"
    assert ops(clean(build(f"(float[9] i) => (float[] y) {{ {body} }}", **NUMBERS))) == ["Mul", "Gelu", "Mul"]


@pytest.mark.parametrize("change", [{"root": 1.414}, {"half": 0.501}, {"one": np.ones((1, 1, 1, 1), np.float32)}])
def test_nearly_gelu_stays(change):
    assert "Gelu" not in ops(on_rows(f"{ERF} h = Mul(x, f) y = Mul(h, half)", **change))


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("a = Add(x, three) r = Clip(a, zero, six) h = Mul(x, r) y = Div(h, six)", True),
        ("a = Add(x, three) r = Clip(a, zero, six) h = Mul(r, sixth) y = Mul(h, x)", True),
        ("h = HardSigmoid<alpha = 0.16666667>(x) y = Mul(x, h)", True),
        ("h = HardSigmoid(x) y = Mul(x, h)", False),
        ("a = Add(x, three) r = Clip(a, zero, three) h = Mul(x, r) y = Div(h, six)", False),
    ],
)
def test_hard_swish(body, fused):
    assert (ops(on_rows(body)) == ["HardSwish"]) == fused


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        (f"{NORM} g = Mul(n, gain) y = Add(g, bias)", {}),
        (f"{NORM} g = Mul(gain, n) y = Add(bias, g)", {"axes": [1, 2], "gain": random(1, 4, 1)}),
        (f"{NORM} y = Mul(n, gain)", {}),
        (f"{NORM} y = Add(n, bias)", {}),
        (f"{CENTRE} p = Mul(d, d) {DEVIATION} r = Reciprocal(s) again = Sub(x, m) y = Mul(again, r)", {}),
    ],
)
def test_layer_norm(body, weights):
    (node,) = on_rows(body, **weights)
    assert (node.op_type, node.name, len(node.outputs)) == ("LayerNormalization", "to_y", 1)
    assert node.attributes["epsilon"].value == np.float32(1e-12)


def test_layer_norm_leaves_an_addend_that_varies_by_row():
    assert ops(on_rows(f"{NORM} y = Add(n, bias)", bias=random(4, 6))) == ["LayerNormalization", "Add"]


def test_norm_over_a_middle_axis_stays():
    assert "LayerNormalization" not in ops(on_rows(f"{NORM} y = Neg(n)", axes=[1]))


def test_layer_norm_loses_unused_outputs():
    assert len(on_rows("y, m, s = LayerNormalization(x, gain)")[0].outputs) == 1


@pytest.mark.parametrize(
    ("layer", "weight"),
    [
        ("c = Conv(x, w)", (6, 4, 3, 3)),
        ("c = Conv<group = 2>(x, w, b)", (6, 2, 3, 3)),
        ("c = ConvTranspose<group = 2, strides = [2, 2]>(x, w, b)", (4, 3, 2, 2)),
        ("f = Flatten(x) c = Gemm<alpha = 0.5, beta = 2.0>(f, w, b)", (224, 6)),
        ("f = Flatten(x) c = Gemm<transB = 1>(f, w)", (6, 224)),
    ],
)
def test_batch_norm_is_folded(layer, weight):
    graph = on_image(f"{layer} y = BatchNormalization<epsilon = 0.01>(c, g, o, m, v)", w=random(*weight))
    assert "BatchNormalization" not in ops(graph)
    assert (graph[-1].name, graph[-1].inputs[1].name) == ("to_y", "w")


def test_batch_norm_stays_if_the_layer_has_another_reader():
    graph = on_image("c = Conv(x, w) y = BatchNormalization(c, g, o, m, v)", outputs="float[] y, float[] c")
    assert ops(graph) == ["Conv", "Mul", "Add"]


@pytest.mark.parametrize(("kernel", "folded"), [(3, True), (7, False)])
def test_batch_norm_does_not_change_a_shared_weight(kernel, folded):
    body = "c = Conv(x, w, b) n = BatchNormalization(c, g, o, m, v) d = Conv(x, w, b) y = Add(n, d)"
    assert ("Mul" not in ops(on_image(body, w=random(6, 4, kernel, kernel)))) == folded


@pytest.mark.parametrize(("shape", "folded"), [((6, 1, 1), True), ((1, 6, 1, 1), True), ((), True), ((6,), False)])
def test_bias(shape, folded):
    assert (ops(on_image("c = Conv(x, w, b) y = Add(a, c)", a=random(*shape))) == ["Conv"]) == folded


@pytest.mark.parametrize(
    ("pad", "amounts", "folded"),
    [
        ("Pad(x, a)", [0, 0, 1, 2, 0, 0, 3, 0], True),
        ("Pad(x, a, , last)", [1, 2], True),
        ("Pad(x, a, one, last)", [1, 2], False),
        ("Pad(x, a, , last)", [-1, 2], False),
        ('Pad<mode = "reflect">(x, a, , last)', [1, 2], False),
        ("Pad(x, a)", [1, 0, 0, 0, 0, 0, 0, 0], False),
    ],
)
def test_pad(pad, amounts, folded):
    graph = on_image(f"p = {pad} y = Conv<pads = [1, 0, 0, 1]>(p, w)", a=amounts, last=[-1], one=1.0)
    assert (ops(graph) == ["Conv"]) == folded


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(("op", "inputs"), [("Conv", "x, w"), ("MaxPool", "x"), ("AveragePool", "x")])
def test_auto_pad(mode, op, inputs):
    (node,) = on_image(f'y = {op}<auto_pad = "{mode}", kernel_shape = [3, 3], strides = [2, 2]>({inputs})')
    assert "auto_pad" not in node.attributes


@pytest.mark.parametrize(("stride", "explicit"), [(1, True), (2, False)])
def test_auto_pad_on_dynamic_images(stride, explicit):
    (node,) = on_image(f'y = Conv<auto_pad = "SAME_UPPER", strides = [{stride}, 1]>(x, w)', size="h, w")
    assert ("pads" in node.attributes) == explicit


@pytest.mark.parametrize(("axis", "fused"), [(1, True), (0, False)])
def test_log_softmax(axis, fused):
    body = "m = ReduceMax(x, a) s = Sub(x, m) e = Exp(s) t = ReduceSum(e, b) l = Log(t) y = Sub(s, l)"
    graph = clean(build(f"(float[N, 4] x) => (float[] y) {{ {body} }}", a=[1], b=[axis]))
    assert (ops(graph) == ["LogSoftmax"]) == fused
