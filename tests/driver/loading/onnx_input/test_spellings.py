"""Ops that the reader spells in others: ONNX Runtime's fused ones, recurrent layers, new ones, and attention."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from pyqpipe.loading.onnx_input import read_model
from pyqpipe.loading.onnx_input.graphs import all_nodes
from quantized import computing_ops, groups, quantize, simulated

MS = {"domain": "com.microsoft"}
f32, i32 = np.float32, np.int32
RNG = np.random.default_rng(3)
INPUTS = {
    "x": RNG.standard_normal((2, 5, 8), f32),
    "y": RNG.standard_normal((2, 5, 8), f32),
    "rows": RNG.standard_normal((3, 8), f32),
    "image": RNG.standard_normal((1, 4, 6, 6), f32),
    "heads": RNG.standard_normal((2, 2, 5, 4), f32),
    "ids": RNG.integers(0, 2, (2, 5), i32),
    "mask": i32([[1, 1, 1, 0, 0], [1] * 5]),
    "lengths": i32([3, 5]),
}


def new_net(opset=20):
    net = Net(opset=opset)
    for name, array in INPUTS.items():
        net.input(name, array.shape, array.dtype)
    return net


def same_after_reading(source, inputs, least=100):
    """Returns the op types of the model as it is read."""
    model = read_model(source).model
    ops = [node.op_type for node in all_nodes(model.graph)]
    actual = (
        simulated(pyqpipe.load(source), inputs) if "DequantizeLinear" in ops else run_onnx(ir.to_proto(model), inputs)
    )
    for name, expected in run_onnx(source, inputs).items():
        assert (actual[name].shape, actual[name].dtype) == (expected.shape, expected.dtype)
        assert snr(actual[name], expected) > least, name
    return ops


def attention(n, *more, **attributes):
    return n.Attention("x", n.weight(8, 24), n.weight(24), *more, num_heads=2, **attributes, **MS)


def embeddings(n, *more, **options):
    tables = n.weight(2, 8), n.weight(7, 8), n.weight(2, 8), n.weight(8), n.weight(8)
    return n.EmbedLayerNormalization("ids", "mask", *tables, *more, **options, **MS)


def quantized_attention(n):
    x = n.QuantizeLinear("x", 0.03, np.uint8(120))
    weight = n.rng.integers(-60, 60, (8, 24)).astype(np.int8)
    return n.QAttention(x, weight, n.weight(24), 0.03, 0.01, "lengths", np.uint8(120), np.int8(0), num_heads=2, **MS)


def quantized_embeddings(n):
    tables = [n.rng.integers(0, 256, shape).astype(np.uint8) for shape in ((2, 8), (7, 8), (2, 8), 8, 8)]
    parameters = *(0.01 * k for k in range(1, 6)), *np.uint8([120, 110, 130, 10, 128])
    return n.QEmbedLayerNormalization("ids", "mask", *tables, "mask", *parameters, outputs=2, **MS)


FUSED = {
    "conv": lambda n: n.FusedConv("image", n.weight(4, 4, 1, 1), n.weight(4), "image", activation="Relu", **MS),
    "clipped conv": lambda n: n.FusedConv(
        "image", n.weight(3, 4, 3, 3), activation="Clip", activation_params=[-0.5, 0.7], strides=[2, 2], **MS
    ),
    "gemm": lambda n: n.FusedGemm("rows", n.weight(4, 8), transB=1, activation="LeakyRelu", activation_alpha=0.3, **MS),
    "matmul": lambda n: n.FusedMatMul("x", "y", transB=1, alpha=0.5, **MS),
    "matmul across batches": lambda n: n.FusedMatMul("x", "y", transA=1, transBatchA=1, transBatchB=1, **MS),
    "gelus": lambda n: [
        *(n.Gelu("x", **MS), n.BiasGelu("x", n.weight(8), **MS)),
        *(n.FastGelu("x", n.weight(8), **MS), n.QuickGelu("x", **MS)),
    ],
    "simplified norm": lambda n: n.SimplifiedLayerNormalization("x", n.weight(8), epsilon=0.1),
    "skip norm": lambda n: n.SkipLayerNormalization("x", "y", *(n.weight(8) for _ in "abc"), outputs=4, **MS)[::3],
    "skip simplified norm": lambda n: n.SkipSimplifiedLayerNormalization("x", "y", n.weight(8), outputs=4, **MS)[::3],
    "embeddings": lambda n: embeddings(n, "mask", outputs=3),
    "embeddings at positions": lambda n: embeddings(n, "", "ids", outputs=2)[0],
    "attention": attention,
    "attention with lengths": lambda n: attention(n, "lengths", scale=0.7),
    "attention with a mask and a bias": lambda n: attention(n, "mask", "", n.weight(1, 2, 5, 5)),
    "attention with a past": lambda n: attention(n, "", n.weight(2, 2, 2, 3, 4), unidirectional=1, outputs=2),
    "multi-head attention": lambda n: n.MultiHeadAttention("x", "y", "y", n.weight(24), "mask", num_heads=2, **MS),
    "multi-head attention with a past": lambda n: n.MultiHeadAttention(
        *("x", "y", "x", "", "", "", "heads", "heads"), num_heads=2, unidirectional=1, outputs=3, **MS
    ),
    "quantized attention": quantized_attention,
    "quantized embeddings": quantized_embeddings,
}


def listed(results):
    return [results] if isinstance(results, str) else results


@pytest.mark.parametrize("name", FUSED)
def test_fused_ops(name):
    net = new_net()
    ops = same_after_reading(net.model(*listed(FUSED[name](net))), INPUTS)
    assert all(onnx.defs.has(op_type, 20) for op_type in ops)


def test_fused_attention_is_fused_again():
    net = new_net()
    assert "qpipe.attention" in computing_ops(pyqpipe.run_passes(net.model(attention(net, "lengths")), "fuse"))


def test_what_the_optimizer_writes_at_an_old_opset(tmp_path):
    net = new_net(opset=13)
    centred = net.Sub("x", net.ReduceMean("x", axes=[-1]))
    deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), axes=[-1]), 1e-5))
    normed = net.Add(net.Mul(net.Div(centred, deviation), net.weight(8)), net.weight(8))
    source = net.model(normed, net.Relu(net.Conv("image", net.weight(4, 4, 3, 3))))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.intra_op_num_threads = str(tmp_path / "optimized.onnx"), 1
    onnxruntime.InferenceSession(source.SerializeToString(), options)
    optimized = onnx.load(tmp_path / "optimized.onnx")
    assert {node.op_type for node in optimized.graph.node} == {"LayerNormalization", "FusedConv"}
    assert sorted(same_after_reading(optimized, INPUTS)) == ["Conv", "LayerNormalization", "Relu"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n: attention(n, do_rotary=1), "has do_rotary=1, which is not supported"),
        (lambda n: attention(n, i32([3, 5, 0, 0])), "has a mask of shape"),
        (lambda n: n.SkipLayerNormalization("x", "y", n.weight(8), outputs=2, **MS)[1], "has the output"),
        (lambda n: n.FusedMatMul("x", **MS), "do not fit it"),
        (lambda n: n.FusedGemm("rows", n.weight(8, 4), activation="Mish", **MS), "the activation 'Mish'"),
    ],
)
def test_forms_that_are_refused(build, message):
    net = new_net()
    with pytest.raises(pyqpipe.Error, match=message):
        pyqpipe.load(net.model(build(net)))


def test_ops_newer_than_iree():
    net = new_net(opset=24)
    angles = net.rng.uniform(0, 6, (2, 5, 2))
    outputs = (
        net.Attention("heads", "heads", "heads", is_causal=1),
        net.RMSNormalization("x", net.weight(8)),
        net.RotaryEmbedding("heads", np.cos(angles), np.sin(angles)),
        net.Swish("x", alpha=0.5),
    )
    assert all(onnx.defs.has(op_type, 22) for op_type in same_after_reading(net.model(*outputs), INPUTS))


def recurrent(op_type, steps, direction="forward", full=False, **attributes):
    net, gates, ways = Net(), {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type] * 6, 1 + (direction == "bidirectional")
    operands = [net.input("x", [steps, "batch", 8]), net.weight(ways, gates, 8), net.weight(ways, gates, 6)]
    if full:
        states = [net.weight(ways, 2, 6) for _ in range(1 + (op_type == "LSTM"))]
        peepholes = [net.weight(ways, 18)] if op_type == "LSTM" else []
        operands += [net.weight(ways, 2 * gates), i32([2, 4]), *states, *peepholes]
    options = {"hidden_size": 6, "direction": direction, "outputs": 2 + (op_type == "LSTM")}
    source = net.model(*getattr(net, op_type)(*operands, **options, **attributes))
    return source, random_inputs(source, 1, batch=2, steps=4)[0]


@pytest.mark.parametrize("steps", [4, "steps"])
@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"direction": "bidirectional", "full": True}),
        ("GRU", {"direction": "reverse", "full": True, "clip": 0.5}),
        ("GRU", {"full": True, "linear_before_reset": 1}),
        ("RNN", {"direction": "bidirectional", "full": True, "activations": ["Relu", "Tanh"]}),
    ],
)
def test_recurrent_layers(op_type, options, steps):
    ops = same_after_reading(*recurrent(op_type, steps, **options))
    assert op_type not in ops
    assert ("Loop" in ops) == (steps == "steps")


def test_a_recurrent_layer_with_the_batch_first():
    net = Net()
    operands = net.input("x", [2, 3, 8]), net.weight(1, 18, 8), net.weight(1, 18, 6), "", "", net.weight(2, 1, 6)
    source, inputs = net.model(*net.GRU(*operands, hidden_size=6, layout=1, outputs=2)), {"x": INPUTS["x"][:, :3]}
    expected = onnx.reference.ReferenceEvaluator(source).run(None, inputs)  # ONNX Runtime lacks this layout.
    for actual, array in zip(run_onnx(ir.to_proto(read_model(source).model), inputs).values(), expected, strict=True):
        np.testing.assert_allclose(actual, array, atol=1e-5, strict=True)


@pytest.mark.long
def test_an_lstm_of_any_length_is_compressed_and_compiled():
    source, inputs = recurrent("LSTM", "steps", "bidirectional")
    small = pyqpipe.compress(source, pyqpipe.Recipe("w8", weights={"min_size": 0}))
    assert str(small).count("qpipe.constexpr_affine_dequantize") == 4
    actual = pyqpipe.Session(pyqpipe.compile(small), threads=1).run(inputs)
    assert all(snr(actual[name], expected) > 35 for name, expected in run_onnx(source, inputs).items())


def test_the_steps_of_a_layer_share_one_range():
    source, _ = recurrent("RNN", 20)
    small = quantize(pyqpipe.load(source, {"x": (20, 2, 8)}), samples=random_inputs(source, 2, batch=2))
    assert len(groups(small)) >= 20
    assert len(set(groups(small).values())) == 2  # of the input, and of the state


def test_a_weight_that_is_only_cut_up_is_stored_in_parts():
    net = new_net()
    weight = net.weight(8, 400)
    parts = (net.MatMul("x", net.Slice(weight, [start], [start + 200], [1])) for start in (0, 200))
    assert same_after_reading(net.model(*parts), INPUTS) == ["MatMul", "MatMul"]


MASKS = {
    "none": lambda n, scores: scores,
    "finite": lambda n, scores: n.Add(scores, n.Where("seen", 0.0, np.finfo(f32).min)),
    "infinite": lambda n, scores: n.Add(scores, n.Where("seen", 0.0, -np.inf)),
    "constant": lambda n, scores: n.Add(scores, np.triu(np.full((5, 5), -np.inf), 1)),
    "two": lambda n, scores: n.Add(n.Add(scores, n.weight(1, 2, 5, 5)), n.Where("seen", 0.0, -np.inf)),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_as_pytorch_exports_it(mask):
    net, seen = new_net(), np.tril(np.ones((2, 1, 5, 5), bool), -1)  # The first row sees nothing.
    net.input("seen", seen.shape, bool)
    keys = net.Reshape(net.Transpose(net.Reshape("heads", [-1, 5, 4]), perm=[0, 2, 1]), [2, 2, 4, 5])
    weights = net.Softmax(MASKS[mask](net, net.MatMul(net.Mul("heads", 0.7), net.Mul(keys, 0.7))))
    source = net.model(net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), "heads"))
    assert not {"IsNaN", "Reshape"} & {*same_after_reading(source, INPUTS | {"seen": seen})}
    assert "qpipe.attention" in computing_ops(pyqpipe.run_passes(source, "fuse"))


def test_small_constants_of_an_old_opset():
    net = new_net(opset=9)
    assert computing_ops(pyqpipe.load(net.model(net.Upsample("image", f32([1, 1, 2, 2]))))) == "Resize"


def test_the_phase_of_a_flat_frame_is_a_number():
    """As exporters write it. The frames are negative, which gives the first frequency a phase of pi."""
    net = Net()
    spectrum = net.STFT(net.input("x", [1, 16, 1]), np.int64(4), np.ones(8, f32))
    (result,) = run_onnx(ir.to_proto(read_model(net.model(spectrum)).model), {"x": -np.ones((1, 16, 1), f32)}).values()
    real, imaginary = result[0, 0].T
    assert np.abs(imaginary).max() < 1e-6 and real[0] == -8
    assert imaginary[0] > 0 and imaginary[-1] != 0


def test_a_first_state_with_its_own_name_for_the_batch_does_not_broadcast():
    net = Net()
    x, h = net.input("x", [3, "batch", 4]), net.input("h", [1, "rows", 2])
    lengths = net.input("lengths", ["count"], i32)
    source = net.model(
        net.GRU(x, net.weight(1, 6, 4), net.weight(1, 6, 2), net.weight(1, 12), lengths, h, hidden_size=2)
    )
    inputs = {
        "x": RNG.standard_normal((3, 2, 4), f32),
        "h": RNG.standard_normal((1, 2, 2), f32),
        "lengths": i32([3, 2]),
    }
    same_after_reading(source, inputs)
    assert not any(node.meta.get("broadcasts") for node in all_nodes(read_model(source).model.graph))
