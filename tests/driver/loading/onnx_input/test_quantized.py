"""Quantized files: what they become in the dialect, and that it computes what ONNX Runtime does on the original."""

from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from qpipe_dialect.context import ir_context
from qpipe_passes.graph import kind, node_name

MS = {"domain": "com.microsoft"}
u8, i8, f32 = np.uint8, np.int8, np.float32
X, Y = (f32(0.02), u8(131)), (f32(0.03), u8(120))  # scales and zero points
WEIGHT, Q, DQ = "qpipe.constexpr_affine_dequantize", "qpipe.quantize", "qpipe.dequantize"


def kinds(model):
    with ir_context():
        found = Counter(kind(op) for op in model.program.all_ops())
    return {name: count for name, count in found.items() if name not in ("qpipe.weight", "Constant", "func.return")}


def codes(net, *shape, dtype=i8):
    """int8 takes 7 bits, since without VNNI the oracle's sums of unsigned and signed bytes saturate."""
    low, high = (-64, 63) if dtype is i8 else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    return net.rng.integers(low, high + 1, shape).astype(dtype)


def scales(net, *shape, size=0.002):
    return net.rng.uniform(size / 2, size, shape).astype(f32)


def compiled(model, inputs):
    return pyqpipe.Session(pyqpipe.compile(model, target="cpu"), threads=1).run(inputs)


def n_bits(net, x, bits, depth, zero_point=None, bias=False):
    blocks = -(-depth // 16)
    zero_points = {
        None: "",
        "packed": codes(net, 6, -(-blocks * bits // 8), dtype=u8),
        "float": net.rng.uniform(0, 15, (6, blocks)).astype(f32),
    }
    weight = codes(net, 6, blocks, 2 * bits, dtype=u8), scales(net, 6 * blocks, size=0.1) - f32(0.07)
    extra = ["", net.weight(6)] if bias else []
    return net.MatMulNBits(x, *weight, zero_points[zero_point], *extra, K=depth, N=6, bits=bits, block_size=16, **MS)


def scaled_sums(net, op_type, x, weight, scale, zero_point, **attributes):
    x, x_scale, x_zero = net.DynamicQuantizeLinear(x, outputs=3)
    sums = getattr(net, op_type)(x, weight, x_zero, zero_point, **attributes)
    return net.Mul(net.Cast(sums, to=onnx.TensorProto.FLOAT), net.Mul(x_scale, scale))


def pair(net, x, *parameters, **attributes):
    return net.DequantizeLinear(net.QuantizeLinear(x, *parameters, **attributes), *parameters, **attributes)


# Each takes a Net, and its inputs: `x` [2, 40] and `image` [1, 4, 6, 6] in float32, their codes `a` and `b`, and `ids`.
IN_THE_DIALECT = {
    "conv": lambda n: n.QLinearConv(
        "b", *X, codes(n, 6, 2, 3, 3), scales(n, 6), np.zeros(6, i8), *Y, codes(n, 6).astype(np.int32) * 99, group=2
    ),
    "conv with unsigned weights": lambda n: n.QLinearConv(
        "b", *X, codes(n, 5, 4, 3, 3, dtype=u8), f32([0.001]), u8([140]), *Y, pads=[1] * 4
    ),
    "matmul": lambda n: n.QLinearMatMul("a", *X, codes(n, 40, 7), scales(n, 7), codes(n, 7) // 8, *Y),
    "matmul of activations": lambda n: n.QLinearMatMul("b", *X, "b", *X, *Y),
    "gemm": lambda n: n.QGemm(
        *("a", *X, codes(n, 7, 40), scales(n, 7), np.zeros(7, i8), codes(n, 7).astype(np.int32) * 99, *Y),
        **{"transB": 1, "alpha": 0.5, **MS},
    ),
    "gemm to float": lambda n: n.QGemm("a", *X, codes(n, 40, 7), f32(0.01), i8(0), **MS),
    "add": lambda n: n.QLinearAdd("a", *X, codes(n, 40, dtype=u8), f32(0.01), u8(9), *Y, **MS),
    "add with no zero point": lambda n: n.QLinearAdd("a", f32(0.01), u8(0), "a", *X, f32(0.04), **MS),
    "mul by a number": lambda n: n.QLinearMul("a", *X, u8(200), f32(0.01), u8(0), *Y, **MS),
    "concat": lambda n: n.QLinearConcat(*Y, "a", *X, "a", *Y, axis=1, **MS),
    "sigmoid": lambda n: n.QLinearSigmoid("a", *X, f32(1 / 256), u8(0), **MS),
    "leaky relu": lambda n: n.QLinearLeakyRelu("a", *X, *Y, alpha=0.3, **MS),
    "softmax": lambda n: n.QLinearSoftmax("b", *X, f32(1 / 256), u8(0), axis=1, opset=13, **MS),
    "old softmax": lambda n: n.QLinearSoftmax("b", *X, f32(1 / 256), u8(0), axis=2, opset=11, **MS),
    "where": lambda n: n.QLinearWhere(n.Less("x", 0.0), "a", *X, "a", *Y, *Y, **MS),
    "average pool": lambda n: n.QLinearAveragePool("b", *X, *Y, kernel_shape=[3, 3], pads=[1] * 4, **MS),
    "global pool": lambda n: n.QLinearGlobalAveragePool("b", *X, f32(0.0071), Y[1], channels_last=0, **MS),
    "max pool of codes": lambda n: n.MaxPool("b", kernel_shape=[2, 2]),
    "16 bits": lambda n: pair(n, "x", f32(2**-10), np.uint16(40000), **MS),
    "signed 16 bits": lambda n: pair(n, "x", f32(2**-10), np.int16(-7)),
    "rounded float weight": lambda n: n.MatMul(
        pair(n, "x", *X), pair(n, n.weight(40, 30), scales(n, 30, size=0.01), np.zeros(30, i8))
    ),
    "blocks of 4 bits": lambda n: n.MatMul(
        "x",
        n.DequantizeLinear(
            *(codes(n, 40, 7, dtype=ml_dtypes.int4), scales(n, 3, 7), codes(n, 3, 7, dtype=ml_dtypes.int4)),
            **{"axis": 0, "block_size": 16},
        ),
    ),
    "int32 constant": lambda n: n.Add("x", n.DequantizeLinear(codes(n, 40).astype(np.int32) * 999, f32(1e-5))),
    "n bits": lambda n: n_bits(n, "x", 4, 40),
    "n bits with zero points": lambda n: n_bits(n, "x", 4, 40, "packed", bias=True),
    "2 bits": lambda n: n_bits(n, "x", 2, 40, "packed"),
    "8 bits": lambda n: n_bits(n, "x", 8, 40),
    "gathered blocks": lambda n: n.GatherBlockQuantized(
        codes(n, 9, 40, dtype=ml_dtypes.uint4), "ids", scales(n, 9, 3), block_size=16, **MS
    ),
    "gathered bytes": lambda n: n.GatherBlockQuantized(
        codes(n, 9, 24, dtype=u8), "ids", scales(n, 9, 3), codes(n, 9, 2, dtype=u8), block_size=16, **MS
    ),
    "gathered bytes around 8": lambda n: n.GatherBlockQuantized(
        codes(n, 9, 16, dtype=u8), "ids", scales(n, 9, 2), block_size=16, **MS
    ),
    "gathered codes": lambda n: n.DequantizeLinear(n.Gather(codes(n, 9, 8, dtype=u8), "ids"), *X),
    "gathered codes and scales": lambda n: n.DequantizeLinear(
        n.Gather(codes(n, 9, 8), "ids"), n.Gather(scales(n, 9, 2), "ids"), axis=-1, block_size=4
    ),
    "integers to float": lambda n: n.MatMulIntegerToFloat(
        "a", codes(n, 40, 7), X[0], scales(n, 7), X[1], np.zeros(7, i8), n.weight(7), **MS
    ),
    "sums with a fixed scale": lambda n: n.Mul(n.Cast(n.MatMulInteger("a", codes(n, 40, 7), X[1]), to=1), scales(n, 7)),
    "dynamic matmul": lambda n: n.DynamicQuantizeMatMul("x", codes(n, 40, 7), scales(n, 7), "", n.weight(7), **MS),
    "dynamic sums": lambda n: scaled_sums(
        n, "MatMulInteger", "x", codes(n, 40, 7, dtype=u8), scales(n, 7), codes(n, 7, dtype=u8)
    ),
    "dynamic conv": lambda n: scaled_sums(
        n, "ConvInteger", "image", codes(n, 5, 4, 3, 3, dtype=u8), f32(0.01), u8(99), pads=[1] * 4
    ),
}
# With a part of the reason that the notice gives.
IN_ARITHMETIC = {
    "activation per axis": (lambda n: pair(n, "image", scales(n, 4, size=0.05), codes(n, 4)), "several scales"),
    "activation in blocks": (
        lambda n: pair(n, "x", scales(n, 2, 3, size=0.05), codes(n, 2, 3, dtype=u8), block_size=16),
        "several scales",
    ),
    "activation of 4 bits": (lambda n: pair(n, "x", f32(0.2), np.array(3, ml_dtypes.int4)), "4 bits"),
    "computed scale": (
        lambda n: pair(n, "x", n.Div(n.ReduceMax("x", keepdims=0), 100.0), u8(200)),
        "not known until run time",
    ),
    "float zero points": (lambda n: n_bits(n, "x", 4, 40, "float"), "not whole numbers"),
    "bare matmul": (lambda n: n.MatMulInteger("a", codes(n, 40, 40, dtype=u8), u8(200), u8(128)), "int32 sums"),
    "bare conv": (
        lambda n: n.ConvInteger("b", codes(n, 3, 4, 3, 3, dtype=u8), u8(200), u8(128), pads=[1] * 4),
        "int32 sums",
    ),
    "dynamic codes": (lambda n: n.DynamicQuantizeLinear("x", outputs=3)[0], "other uses"),
}
CASES = IN_THE_DIALECT | {name: build for name, (build, _) in IN_ARITHMETIC.items()}


def side_by_side(names):
    """One model with an output for each case, and inputs for it."""
    net, rng = Net(opset=21), np.random.default_rng(2)
    inputs = {
        "x": rng.standard_normal((2, 40), f32),
        "image": rng.standard_normal((1, 4, 6, 6), f32),
        "a": rng.integers(0, 256, (2, 40), u8),
        "b": rng.integers(0, 256, (1, 4, 6, 6), u8),
        "ids": np.array([[8, 0, 3]]),
    }
    for name, array in inputs.items():
        net.input(name, array.shape, array.dtype)
    for name in names:
        net.nodes.append(onnx.helper.make_node("Identity", [CASES[name](net)], [name]))
    return net.model(*names), inputs


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    source, inputs = side_by_side(CASES)
    folder = tmp_path_factory.mktemp("quantized")
    pyqpipe.load(source).save(folder / "model.mlir")
    model = pyqpipe.load(folder / "model.mlir")
    model.save(folder / "model.onnx", exact=True)
    exported = run_onnx(folder / "model.onnx", inputs)
    return {"original": run_onnx(source, inputs), "exported": exported, "compiled": compiled(model, inputs)}


@pytest.mark.parametrize("way", ["exported", "compiled"])
@pytest.mark.parametrize("name", CASES)
def test_it_computes_what_onnx_runtime_does(answers, name, way):
    actual, expected = answers[way][name], answers["original"][name]
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert len(np.unique(expected)) > 2
    if expected.dtype == u8:  # A value near a tie may round the other way.
        assert np.abs(actual.astype(int) - expected).max() <= 1
        assert np.mean(actual != expected) <= 0.05
    elif expected.dtype == np.int32:
        np.testing.assert_array_equal(actual, expected)
    else:
        assert snr(actual, expected) > 100


def test_the_dialect_takes_these_without_a_notice():
    model = pyqpipe.load(side_by_side(IN_THE_DIALECT)[0])
    assert model.notices == ()
    assert not [name for name in kinds(model) if any(part in name for part in ("Linear", "Integer", "Cast", "Round"))]


@pytest.mark.parametrize("name", IN_ARITHMETIC)
def test_arithmetic_comes_with_its_reason(name):
    model = pyqpipe.load(side_by_side([name])[0])
    assert [IN_ARITHMETIC[name][1] in notice for notice in model.notices] == [True]
    assert not [name for name in kinds(model) if "Linear" in name or "Integer" in name]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("conv", {DQ: 1, WEIGHT: 2, "Conv": 1, Q: 1}),
        ("rounded float weight", {Q: 1, DQ: 1, WEIGHT: 1, "MatMul": 1}),
        ("dynamic sums", {"qpipe.dynamic_quantize": 1, "qpipe.dynamic_dequantize": 1, WEIGHT: 1, "MatMul": 1}),
        ("gathered codes", {WEIGHT: 1, "Gather": 1}),
        ("n bits", {WEIGHT: 1, "Transpose": 1, "MatMul": 1}),
    ],
)
def test_the_form_is_the_one_that_compress_gives(name, expected):
    assert kinds(pyqpipe.load(side_by_side([name])[0])) == expected


@pytest.mark.parametrize(("name", "size"), [("n bits", 120), ("2 bits", 60), ("blocks of 4 bits", 140)])
def test_narrow_codes_stay_packed(name, size):
    store = pyqpipe.load(side_by_side([name])[0]).program.store
    assert max(array.nbytes for array in store.values() if array.dtype.kind != "f") == size


def test_the_bias_of_a_wide_layer_is_a_constant():
    net = Net()
    weight = codes(net, 2048, 4, 1, 1), scales(net, 2048), np.zeros(2048, i8)
    y = net.QLinearConv(net.input("b", [1, 4, 2, 2], u8), *X, *weight, *Y, codes(net, 2048).astype(np.int32))
    assert kinds(pyqpipe.load(net.model(y))) == {DQ: 1, WEIGHT: 2, "Conv": 1, Q: 1}


def test_the_float_op_keeps_the_name_and_a_needless_rounding_goes():
    net = Net()
    a = net.QuantizeLinear(net.DequantizeLinear(net.input("a", [2, 8], u8), *X), *X)
    model = pyqpipe.load(net.model(net.QLinearMatMul(a, *X, codes(net, 8, 4), f32(0.1), i8(0), *Y, name="fc")))
    assert kinds(model) == {DQ: 1, WEIGHT: 1, "MatMul": 1, Q: 1}
    with ir_context():
        assert [node_name(op) for op in model.program.ops() if kind(op) == "MatMul"] == ["fc"]


def test_integer_sums_are_exact():
    """Unsigned zero points are not sign-extended, and sums past 2^24 lose no bit."""
    net, rng = Net(), np.random.default_rng(0)
    weight, image = rng.integers(200, 256, (2, 300, 3, 3), u8), rng.integers(200, 256, (1, 300, 3, 3), u8)
    inputs = {"row": u8([[130, 126]]), "image": image, "flat": image.reshape(1, -1)}
    row, x, flat = (net.input(name, array.shape, u8) for name, array in inputs.items())
    outputs = (
        net.MatMulInteger(row, u8([[129], [125]]), u8(128), u8(128)),
        net.ConvInteger(x, weight, u8(1), u8([3, 255])),
        net.MatMulInteger(flat, weight.reshape(2, -1).T, u8(1), u8([3, 255])),
    )
    small, conv, matmul = compiled(net.model(*outputs), inputs).values()
    expected = ((image.astype(int) - 1) * (weight - np.array([3, 255]).reshape(2, 1, 1, 1))).sum((1, 2, 3))
    assert small.tolist() == [[8]]
    assert expected.max() > 2**24
    assert conv.ravel().tolist() == matmul.ravel().tolist() == expected.tolist()


def test_float16_and_a_branch(tmp_path):
    net, branch = Net(opset=21), Net(opset=21)
    x, half = net.input("x", ["rows", 8], np.float16), (np.float16(0.25), u8(128))
    y = branch.QLinearSigmoid(branch.QuantizeLinear(x, *half, name="inner"), *X, f32(1 / 256), u8(0), **MS)
    y = branch.DequantizeLinear(y, *half, name="last")
    body = onnx.helper.make_graph(branch.nodes, "body", [], [onnx.ValueInfoProto(name=y)], branch.constants)
    source = net.model(net.If(net.input("flag", [], bool), then_branch=body, else_branch=body))
    source.opset_import.add(domain="com.microsoft", version=1)
    pyqpipe.load(source).save(tmp_path / "model.onnx", exact=True)
    (inputs,) = random_inputs(source, 1, rows=3)
    (actual,), (expected,) = (run_onnx(each, inputs).values() for each in (tmp_path / "model.onnx", source))
    np.testing.assert_array_equal(actual, expected, strict=True)


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_onnx_runtimes_quantizer_writes_runs_in_integers(form, tmp_path):
    net = Net()
    x = net.Relu(net.Conv(net.input("x", [1, 3, 12, 12]), net.weight(16, 3, 3, 3), net.weight(16)))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.Relu(net.Add(x, net.Conv(x, net.weight(16, 16, 3, 3), net.weight(16), pads=[1] * 4)))
    source = net.model(net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.weight(16, 10), net.weight(10)))
    samples, path = random_inputs(source, 8), tmp_path / "int8.onnx"
    onnx.save(source, tmp_path / "float.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(tmp_path / "float.onnx", path, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        form = quantization.QuantFormat[form]
        quantization.quantize_static(tmp_path / "float.onnx", path, Reader(samples), form, **options)
    model = pyqpipe.load(path)
    fused = pyqpipe.run_passes(model, "fuse")
    with ir_context():
        assert {op.is_integer for op in fused.program.ops() if kind(op) in ("qpipe.conv", "qpipe.matmul")} == {True}
    assert not kinds(fused).keys() & {"Conv", "Gemm", "MatMul"}
    session = pyqpipe.Session(pyqpipe.compile(model, target="cpu"), threads=1)
    ours, theirs, exact = (
        np.stack([value for inputs in samples for value in run(inputs).values()])
        for run in (session.run, lambda inputs: run_onnx(path, inputs), lambda inputs: run_onnx(source, inputs))
    )
    assert snr(ours, exact) > snr(theirs, exact) - 1


def test_a_quantized_lstm_keeps_its_weights_and_says_that_it_runs_in_float(tmp_path):
    net = Net()
    x = net.input("x", [5, 1, 8])
    source = net.model(
        net.LSTM(x, net.weight(2, 24, 8), net.weight(2, 24, 6), hidden_size=6, direction="bidirectional")
    )
    onnx.save(source, tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", per_channel=True)
    model = pyqpipe.load(tmp_path / "int8.onnx")
    assert kinds(model)[WEIGHT] == 2
    assert "computes in float" in model.notices[0]
    model.save(tmp_path / "again.onnx")
    (inputs,) = random_inputs(source, 1)
    paths = (tmp_path / f"{name}.onnx" for name in ("again", "int8", "float"))
    (ours,), (theirs,), (exact,) = (run_onnx(path, inputs).values() for path in paths)
    assert snr(ours, exact) >= snr(theirs, exact)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n: n.DequantizeLinear("a", scales(n, 3)), "do not fit axis 1"),
        (lambda n: n.DequantizeLinear("a", scales(n, 40), axis=2), "do not fit axis 2"),
        (lambda n: n.DequantizeLinear("a", scales(n, 2, 2), block_size=16), "in blocks of 16"),
        (lambda n: n.DequantizeLinear("a", scales(n, 40), codes(n, 3, dtype=u8)), "do not fit"),
        (lambda n: n.DequantizeLinear("a", scales(n, 40), X[1], axis=0), "do not fit"),
        (lambda n: n.DequantizeLinear("a", X[0], i8(1)), "zero point"),
        (lambda n: n.DequantizeLinear("a", **MS), "do not fit it"),
        (lambda n: n.QLinearAdd("a", *X, **MS), "do not fit it"),
        (lambda n: n.QLinearAdd("a", *X, "a", *X, "", **MS), "needs an operand, a scale"),
        (lambda n: n.QLinearSigmoid("a", *X, *Y, colour=1, **MS), "attribute: colour"),
        (lambda n: n.QLinearGlobalAveragePool("a", *X, *Y, channels_last=1, **MS), "one runtime's own"),
        (lambda n: n_bits(n, "x", 3, 40), "do not fit it"),
        (lambda n: n.MatMulNBits("x", "a", scales(n, 2), K=40, N=2, block_size=64, **MS), "constant weights"),
        (lambda n: n.QOrderedGelu("a", "a", **MS), "not in standard ONNX"),
    ],
)
def test_bad_quantized_ops_are_refused(build, message):
    net = Net(opset=21)
    net.input("a", [2, 40], u8), net.input("x", [2, 40])
    with pytest.raises(pyqpipe.Error, match=message):
        pyqpipe.load(net.model(build(net)))
