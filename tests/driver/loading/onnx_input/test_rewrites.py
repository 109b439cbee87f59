"""Standard ops that the reader spells in the core set, each against ONNX Runtime at fixed and at free sizes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import pyqpipe
from driver.loading.onnx_input.onnx_cases import build, clean, ops, random, run
from pyqpipe.loading.onnx_input import forms, read_model
from pyqpipe.loading.onnx_input.spellings.table import _STANDARD, CORE

f32, i64 = np.float32, np.int64
TYPES = {"float32": "float", "float64": "double"}


def model(body, feeds, free=False, opset=21, result=None, **weights):
    """The outputs are `y`, and `z` if the body has one. With `free`, only lists of integers keep their sizes."""

    def declare(name, array):
        symbolic = free and not (array.dtype == i64 and array.ndim == 1)
        sizes = [f"{name}{axis}" if symbolic else str(size) for axis, size in enumerate(array.shape)]
        return f"{TYPES.get(array.dtype.name, array.dtype.name)}[{','.join(sizes)}] {name}".replace("[]", "")

    inputs = [declare(name, array) for name, array in feeds.items()]
    kind = result or inputs[0].replace("[", " ").split()[0]
    outputs = ", ".join(f"{kind}[] {name}" for name in "yz" if f"{name}," in body or f"{name} =" in body)
    return build(f"({', '.join(inputs)}) => ({outputs}) {{ {body} }}", opset, **weights)


def rewritten(proto, feeds):
    return run(ir.to_proto(read_model(proto).model), feeds)


IMAGE = {"x": random(2, 4, 3, 5) + 1}
AFFINE = {"g": random(4), "o": random(4, seed=1)}
STATISTICS = AFFINE | {"m": random(4, seed=2), "v": random(4, seed=3) ** 2}
SIGNAL, COMPLEX = {"x": random(2, 12, 1)}, {"x": random(2, 6, 5, 2)}
SCAN = """z, y = Scan(o, x, x) <num_scan_inputs = 2, scan_input_axes = [-1, 3], scan_input_directions = [1, 0],
    scan_output_axes = [-2], scan_output_directions = [1], body = b (float[] s, float[] p, float[] q) =>
    (float[] next, float[] item) { next = Add(s, p) item = Mul(next, q) }>"""
FILL = """empty = SequenceEmpty() n = Size(x) list, z = Loop(n, , empty, x) <
    body = b (int64 i, bool go, seq(float[]) old, float[] s) => (bool on, seq(float[]) new, float[] next) {
        on = Identity(go) next = Sin(s) new = SequenceInsert(old, next) }> y = ConcatFromSequence"""
CASES = {
    "a list that is stacked": (f"{FILL}<axis = -2, new_axis = 1>(list)", {"x": random(2, 3)}, {}),
    "a list that is joined": (f"{FILL}<axis = 1>(list)", {"x": random(2, 3)}, {}),
    "rotary embedding": (
        "y = RotaryEmbedding(x, c, s, p)",
        {"x": random(1, 2, 3, 4)},
        {"c": random(9, 2), "s": random(9, 2, seed=1), "p": [[7, 0, 2]], "opset": 23},
    ),
    "instance norm": ("y = InstanceNormalization<epsilon = 0.1>(x, g, o)", IMAGE, AFFINE),
    "instance norm of a line": ("y = InstanceNormalization(x, g, o)", {"x": random(2, 4, 9)}, AFFINE),
    "batch norm": ("y = BatchNormalization<epsilon = 0.1>(x, g, o, m, v)", IMAGE, STATISTICS),
    "batch norm of rows": ("y = BatchNormalization(x, g, o, m, v)", {"x": random(3, 4)}, STATISTICS),
    "batch norm in training": (
        "y, r, z = BatchNormalization<training_mode = 1, momentum = 0.7>(x, g, o, m, v)",
        IMAGE,
        STATISTICS,
    ),
    "group norm": ("y = GroupNormalization<num_groups = 2>(x, g, o)", IMAGE, AFFINE),
    "mean and variance": ("y = MeanVarianceNormalization<axes = [1, 3]>(x)", IMAGE, {}),
    "lp norm": ("y = LpNormalization(x) z = LpNormalization<p = 1, axis = 0>(x)", {"x": f32([[0, 0], [0, -2]])}, {}),
    "rms norm": ("y = RMSNormalization<axis = -2>(x, g)", IMAGE, {"g": random(3, 5), "opset": 23}),
    "vectors": ("y = MatMul(x, a) z = MatMul(b, x)", IMAGE, {"a": random(5), "b": random(3)}),
    "scan": (SCAN, IMAGE, {"o": random(2, 4, 3)}),
    "dft": ("y = DFT<onesided = 1>(x) z = DFT(x, n)", SIGNAL, {"n": 16}),
    "complex dft": ("y = DFT<inverse = 1>(x, , a) z = DFT(x, n)", COMPLEX, {"a": 1, "n": 4}),
    "real inverse dft": (
        "y = DFT<inverse = 1, onesided = 1>(x, n) z = DFT<inverse = 1, onesided = 1>(x)",
        COMPLEX,
        {"n": 9},
    ),
    "dft on a fed axis": ("y = DFT(x, , a)", COMPLEX | {"a": np.array(-3)}, {}),
    "stft": ("y = STFT(x, s, w) z = STFT<onesided = 0>(x, s, , n)", SIGNAL, {"s": 3, "w": random(5), "n": 4}),
    "mel": (
        "w = MelWeightMatrix(b, n, r, lo, hi) y = MatMul(x, w)",
        {"x": random(2, 33)},
        {"b": 10, "n": 64, "r": 16000, "lo": 20.0, "hi": 7600.0},
    ),
    "window": ("n = Size(x) y = HannWindow(n) z = BlackmanWindow<periodic = 0>(n)", {"x": random(9)}, {}),
    "grid": (
        "y = AffineGrid(x, s) z = AffineGrid<align_corners = 1>(x, s)",
        {"x": random(2, 2, 3)},
        {"s": [2, 1, 4, 3]},
    ),
    "crop": ("y = CenterCropPad<axes = [2, 3]>(x, s)", IMAGE, {"s": [6, 2]}),
    "loss": (
        "y, z = SoftmaxCrossEntropyLoss<ignore_index = 1>(x, t, g)",
        IMAGE,
        {"t": np.arange(30).reshape(2, 3, 5) % 4, "g": AFFINE["g"]},
    ),
    "regions": (
        "y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, r)",
        IMAGE,
        {"r": f32([[1, 0, 1, 7, 4], [0, 5, 3, 14, 9]])},
    ),
    "cache": (
        'y = TensorScatter<mode = "circular">(x, u, i)',
        IMAGE | {"u": random(2, 4, 2, 5), "i": i64([2, 0])},
        {"opset": 24},
    ),
    "fed axes": ("y = ReduceL2<keepdims = 0>(x, a) z = ReduceMax(x, a)", IMAGE | {"a": i64([-1, 1])}, {}),
    "no axes": ("y = ReduceSum<noop_with_empty_axes = 1>(x, a) z = ReduceMean(x, a)", IMAGE | {"a": i64([])}, {}),
    "fed unit axes": ("z = Unsqueeze(x, a) y = Squeeze(z, b)", IMAGE | {"a": i64([4, -5]), "b": i64([-2])}, {}),
    "a fed axis": ("y = CumSum<reverse = 1>(x, a)", IMAGE | {"a": np.array(-2)}, {}),
    "fed cuts": (
        "y = Slice(x, s, e, a, t) z = Pad(x, p, , a)",
        IMAGE | {"a": i64([-1, 1])},
        {"s": [4, 1], "e": [0, 3], "t": [-2, 1], "p": [1, 2, 3, 0]},
    ),
    "fed parts": ("y, z = Split<axis = -1>(x, s)", IMAGE | {"s": i64([1, 4])}, {}),
    "dropout at rest": ("y = Dropout(x, r, t)", IMAGE | {"t": np.array(False)}, {"r": 0.5}),
    "lists as bounds": ("y = Range(x, e, s)", {"x": f32([1])}, {"e": f32([4]), "s": 0.5}),
    "sequence": (
        "n = Neg(x) s = SequenceConstruct(x, n, x) t = SequenceErase(s, i) y = ConcatFromSequence<axis = 0>(t)",
        IMAGE,
        {"i": 0},
    ),
    "optional": ("o = Optional(x) y = OptionalGetElement(o)", IMAGE, {}),
}


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_op(name, free):
    body, feeds, weights = CASES[name]
    if name == "lists as bounds":  # ONNX Runtime takes these only where it cannot see them.
        assert rewritten(model(body, feeds, free, **weights), feeds)[0].tolist() == np.arange(1, 4, 0.5).tolist()
    else:
        assert {*ops(clean(model(body, feeds, free, **weights), tolerance=2e-5, **feeds))} <= CORE


EINSUMS = {
    "bij,bjk->bik": [(2, 3, 4), (2, 4, 5)],
    "bsd,dhk->bhsk": [(2, 3, 4), (4, 2, 5)],
    "abcd,dce": [(2, 3, 4, 5), (5, 4, 2)],
    "...ij, ...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "i...,i->...": [(3, 2, 4), (3,)],
    "ii": [(3, 3)],
    "ibii->bi": [(3, 2, 3, 3)],
    "i,j->ji": [(3,), (4,)],
    "i,i": [(3,), (3,)],
    "ij,kl,jk->li": [(2, 3), (4, 5), (3, 4)],
    "ij,ij,j->i": [(2, 3), (2, 3), (3,)],
    "Ba,->": [(2, 3), ()],
    "aB": [(2, 3)],
    "ij,jk->ik": [(2, 0), (0, 3)],
    "bij,jkl->bikl": [(0, 2, 3), (3, 2, 2)],
}


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("equation", EINSUMS)
def test_einsum(equation, free):
    feeds = {f"x{n}": random(*shape, seed=n) for n, shape in enumerate(EINSUMS[equation])}
    (actual,) = rewritten(model(f'y = Einsum<equation = "{equation}">({", ".join(feeds)})', feeds, free), feeds)
    np.testing.assert_allclose(actual, np.einsum(equation, *feeds.values()), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("body", "shape"), [('y = Einsum<equation = "hdk,bsk->bshd">(w, x)', (4, 2, 64)), ("y = MatMul(x, w)", (64,))]
)
def test_the_weight_of_a_product_is_compressed(body, shape):
    proto = model(body, {"x": random(2, 3, 64)}, w=random(*shape))
    small = pyqpipe.compress(proto, pyqpipe.Recipe("w8", weights={"min_size": 0}))
    assert str(small).count("qpipe.constexpr_affine_dequantize") == 1


@pytest.mark.parametrize(
    "attributes",
    [
        'activations = ["HardSigmoid", "Tanh", "Tanh"]',
        'activations = ["HardSigmoid", "Elu", "LeakyRelu"], activation_alpha = [0.3, 0.7], activation_beta = [0.4]',
        'activations = ["Sigmoid", "ScaledTanh", "Affine"], activation_alpha = [2., 0.5], activation_beta = [0.4, 1.]',
        'activations = ["Softsign", "ThresholdedRelu", "Softplus"], activation_alpha = [0.2]',
        "input_forget = 1",
        "clip = 0.4",
    ],
)
def test_lstm(attributes):
    feeds = {"x": random(4, 3, 2), "n": np.int32([4, 0, 2]), "h": random(1, 3, 5)}
    weights = {"w": random(1, 20, 2), "r": random(1, 20, 5) / 2, "b": random(1, 40), "p": random(1, 15)}
    body = f"y, last, z = LSTM<hidden_size = 5, {attributes}>(x, w, r, b, n, h, h, p)"
    assert "LSTM" not in ops(clean(model(body, feeds, True, **weights), **feeds))


def test_an_activation_without_parameters_takes_none():
    attributes = 'direction = "bidirectional", activations = ["Tanh", "LeakyRelu"], activation_alpha = [0.6, 0.3]'
    body, feeds = f"y = RNN<hidden_size = 5, {attributes}>(x, w, r)", {"x": random(2, 3, 2)}
    assert "LeakyRelu" in ops(clean(model(body, feeds, w=random(2, 5, 2), r=random(2, 5, 5)), **feeds))


def test_a_causal_convolution_of_free_channels():
    feeds = {"x": random(2, 3, 5), "w": random(3, 1, 3), "b": random(3), "p": random(2, 3, 4)}
    proto = model('y, z = CausalConvWithState<dilation = 2, activation = "silu">(x, w, b, p)', feeds, True, 29)
    actual, expected = (
        ReferenceEvaluator(each).run(None, feeds) for each in (ir.to_proto(read_model(proto).model), proto)
    )
    np.testing.assert_allclose(np.concatenate(actual, 2), np.concatenate(expected, 2), atol=1e-6)


def test_a_computed_size_that_does_not_fit_stays_an_error():
    feeds = {"x": random(4), "s": random(3)}
    with pytest.raises(Exception, match="cannot be reshaped"):
        rewritten(model("n = Shape(s) y = Reshape(x, n)", feeds, True), feeds)


def test_half_precision_statistics_are_kept_in_float32():
    x = (100 * random(1, 1, 4096) + 500).astype(np.float16)  # Its squares overflow float16.
    proto = model("y = InstanceNormalization(x, g, o)", {"x": x}, g=np.float16([1]), o=np.float16([0]))
    exact = x.astype(np.float64)
    np.testing.assert_allclose(rewritten(proto, {"x": x})[0], (exact - exact.mean()) / exact.std(), atol=2e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(f32, 1e-6), (np.float64, 1e-14)])
def test_functions_that_are_exact_near_zero(dtype, tolerance):
    x = np.array([0, 1e-20, -1e-7, 0.01, 0.49, -0.49, 0.5, -0.9, 30, -1, np.inf, np.nan], dtype)
    proto = ir.to_proto(read_model(model("y = Expm1(x) z = Log1p(x)", {"x": x}, opset=29)).model)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(ReferenceEvaluator(proto).run(None, {"x": x}), [np.expm1(x), np.log1p(x)], tolerance)


def test_draws_have_the_right_chances():
    feeds = {"x": np.full(4000, 0.2, f32), "t": np.array(True)}
    drawn, dropped = rewritten(
        model("y = Bernoulli<seed = 1.0>(x) z = Dropout<seed = 2>(x, r, t)", feeds, r=0.75), feeds
    )
    assert (set(drawn), set(dropped)) == ({0, 1}, {0, f32(0.8)})
    assert (drawn.mean(), dropped.mean()) == pytest.approx((0.2, 0.2), abs=0.03)
    feeds = {"x": np.log(f32([[0.1, 0.6, 0.3]]))}
    (classes,) = rewritten(model("y = Multinomial<sample_size = 4000, seed = 1.0>(x)", feeds, result="int32"), feeds)
    assert np.bincount(classes[0]) / 4000 == pytest.approx([0.1, 0.6, 0.3], abs=0.03)


@pytest.mark.parametrize(
    ("body", "weights", "message"),
    [
        ("y = LpNormalization<p = 3>(x)", {}, r"'to_y' \(LpNormalization\) has p=3"),
        ("y = DFT(x, n, a)", {"n": 10**8, "a": 1}, "a length of 100,000,000"),
        ('y = Einsum<equation = "ab...c->1">(x)', {}, "'to_y'"),
        ("y = com.microsoft.QuickGelu<beta = 2.0>(x)", {}, "has beta=2.0, which is not supported"),
        ("y = com.microsoft.QuickGelu(x, x)", {}, "has the input 'x', at position 1"),
        ("y = com.microsoft.QLinearSigmoid(x, s, , s, , x)", {"s": 1.0}, "has the input 'x', at position 5"),
    ],
)
def test_forms_that_are_refused(body, weights, message):
    with pytest.raises(pyqpipe.Error, match=message):
        read_model(model(body, {"x": random(2, 4, 3, 2)}, **weights))


@pytest.mark.parametrize(("axis", "is_refused"), [(-1, False), (0, True)])
def test_an_attribute_that_is_not_read_must_be_at_its_default(axis, is_refused):
    node = ir.from_proto(model(f"y = Softmax<axis = {axis}>(x)", IMAGE)).graph[0]
    try:
        forms.apply(lambda w, x: w.finish("Exp", x), node, "")
    except pyqpipe.Error as error:
        assert is_refused and "has axis=0" in str(error)
    else:
        assert not is_refused


def test_every_op_of_onnx_is_in_the_core_or_has_a_way_there():
    schemas = [schema for schema in onnx.defs.get_all_schemas() if not schema.domain]
    defined = {schema.name for schema in schemas if schema.has_function or schema.has_context_dependent_function}
    elsewhere = ("Batch", "Constant", "ConvInteger", "MatMulInteger", "Optional", "QLinear", "Scan", "Upsample")
    left = {schema.name for schema in schemas} - CORE - defined - set(_STANDARD)
    left = {name for name in left if not name.startswith(elsewhere) and "Sequence" not in name and "String" not in name}
    assert left == {"DequantizePacked", "ImageDecoder", "RegexFullMatch", "TfIdfVectorizer"}
