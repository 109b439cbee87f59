"""Where the plan quantizes activations, what it shares, and the reasons that it gives."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from qpipe_passes.plan.records import COVERED_BY, OPERANDS, RESULT
from quantized import computing_ops, groups, marks, quantize, rounded, simulated, skips, statistics_of, w8a8


def conv(net, x, inputs=4, outputs=4, **options):
    return net.Conv(x, net.weight(outputs, inputs, 1, 1), net.weight(outputs), **options)


def image_net():
    net = Net()
    return net, net.input("x", [1, 4, 3, 3])


def two_readers(net, x):
    shared = net.Relu(conv(net, x))
    return [conv(net, shared), conv(net, shared)]


PLACEMENTS = {
    "Q DQ Conv Q DQ Conv Exp": lambda net, x: [net.Exp(conv(net, conv(net, x)))],
    "Q DQ Conv Relu Q DQ Conv Conv": two_readers,
    "Q DQ Conv Sin Q DQ Conv": lambda net, x: [conv(net, net.Sin(conv(net, x)))],
    "Exp Add": lambda net, x: [net.Add(x, net.Exp(x))],
    "AveragePool": lambda net, x: [net.AveragePool(x, kernel_shape=[2, 2])],
}


@pytest.mark.parametrize("expected", PLACEMENTS)
def test_only_what_buys_speed_is_quantized(expected):
    net, x = image_net()
    assert computing_ops(quantize(net.model(*PLACEMENTS[expected](net, x)))) == expected


def test_sharing_across_concats_is_transitive():
    net, x = image_net()
    a, b, c, d = (
        net.Mul(conv(net, x), size, name=name) for name, size in zip("abcd", (1.0, 2.0, 3.0, 40.0), strict=True)
    )
    outputs = [conv(net, net.Concat(*pair, axis=1), 8) for pair in ((a, b), (c, d), (b, c))]
    plan = quantize(net.model(*outputs), plan_only=True)
    (group,) = {marks(plan, RESULT)[name] for name in "abcd"}
    largest = max(np.abs(run_onnx(net.model(d), inputs)[d]).max() for inputs in random_inputs(net.model(d), 2))
    assert groups(plan)[group].scale * 255 >= largest


def test_every_operand_of_a_concat_has_a_range():
    net, x = image_net()
    output = conv(net, x)
    joined = net.Concat(output, net.constant(np.full((1, 4, 3, 3), 9.0)), x, axis=1)
    proto = net.model(output, last := conv(net, joined, 12, name="last"))
    model, (inputs, _) = quantize(proto), random_inputs(proto, 2)
    assert not skips(model)
    assert snr(simulated(model, inputs)[last], run_onnx(proto, inputs)[last]) > 35


def test_a_tensor_without_statistics_is_named():
    net, x = image_net()
    proto = net.model(conv(net, net.Exp(x, name="exp"), name="conv"))
    statistics = statistics_of(pyqpipe.load(proto), random_inputs(proto))
    del statistics.tensors["exp_out"]
    assert "no range for 'exp_out'" in skips(pyqpipe.compress(proto, w8a8(), statistics))["conv"]


def test_infinity_in_an_activation_gives_no_scale():
    net, x = image_net()
    model = quantize(net.model(conv(net, net.Log(net.Relu(x)), name="conv")))
    assert "infinity" in skips(model)["conv"] and not groups(model)


def test_an_add_is_merged_only_with_a_contraction_that_has_no_other_user():
    net, x = image_net()
    shared, lone = conv(net, x, name="shared"), conv(net, x, name="lone")
    total = net.Relu(net.Add(lone, shared, name="add"), name="relu")
    plan = quantize(net.model(conv(net, total), conv(net, shared)), plan_only=True)
    assert marks(plan, COVERED_BY) == {"lone": "relu_out", "add": "relu_out"}
    assert set(marks(plan, RESULT)) == {"shared", "relu"}


@pytest.mark.parametrize("observer", ["minmax", "percentile", "entropy", "mse"])
@pytest.mark.parametrize(
    ("symmetric", "signed", "zero_points"), [(True, None, {0}), (True, False, {127}), (False, True, range(-80, 0))]
)
def test_each_observer_with_each_kind_of_codes(observer, symmetric, signed, zero_points):
    net = Net()
    proto = net.model(y := net.MatMul(net.input("x", [4000, 16]), net.weight(16, 16)))
    inputs = {"x": net.rng.standard_normal((4000, 16), np.float32) + 1}
    options = {"observer": observer, "symmetric": symmetric} | ({} if signed is None else {"signed": signed})
    model = quantize(proto, w8a8(**options), [inputs])
    (quantization,) = groups(model).values()
    assert quantization.dtype == ("uint8" if signed is False else "int8") and quantization.zero_point in zero_points
    assert snr(simulated(model, inputs)[y], run_onnx(proto, inputs)[y]) > 35


def test_two_convolutions_on_a_concat_with_and_without_a_bias():
    net, x = image_net()
    joined = net.Concat(conv(net, x, outputs=32), conv(net, x, outputs=32), axis=1)
    norm = [net.constant(net.rng.uniform(0.5, 1.5, 64)) for _ in range(4)]
    outputs = [
        conv(net, joined, 64, 64),
        net.BatchNormalization(net.Conv(joined, net.weight(64, 64, 1, 1)), *norm),
        net.Conv(joined, net.weight(64, 64, 1, 1)),
    ]
    model, (inputs, _) = quantize(proto := net.model(*outputs), "w8a8"), random_inputs(proto, 2)
    summary, actual, expected = model.summary(), simulated(model, inputs), run_onnx(proto, inputs)
    assert summary.integer_share == 1 and summary.bytes_after < 0.35 * summary.bytes_before
    assert min(snr(actual[name], expected[name]) for name in outputs) > 30


def nested():
    """A MatMul in each branch of an If, in a Loop and in a local function."""
    net = Net()
    x, flag = net.input("x", [2, 64]), net.input("flag", [], bool)

    def tensor(name, kind=TensorProto.FLOAT, shape=(2, 64)):
        return helper.make_tensor_value_info(name, kind, shape)

    def product(name, source):
        return helper.make_node("MatMul", [source, net.weight(64, 64)], [name], name)

    branches = {
        f"{name}_branch": helper.make_graph([product(name, x)], name, [], [tensor(name)]) for name in ("then", "else")
    }
    inputs = [tensor("turn", TensorProto.INT64, ()), tensor("going", TensorProto.BOOL, ()), tensor("carried")]
    nodes = [helper.make_node("Identity", ["going"], ["still"]), product("body", "carried")]
    body = helper.make_graph(nodes, "body", inputs, [tensor("still", TensorProto.BOOL, ()), tensor("body")])
    looped = net.Loop(net.constant(2, np.int64), net.constant(True), net.If(flag, **branches), body=body)
    proto = net.model(net.Dense(looped, net.weight(64, 64), domain="local", name="call"))
    function = [helper.make_node("MatMul", ["a", "b"], ["c"], "inner")]
    proto.functions.append(helper.make_function("local", "Dense", ["a", "b"], ["c"], function, proto.opset_import[:1]))
    proto.graph.output[0].CopyFrom(tensor("call_out"))
    return proto, [
        {"x": net.rng.standard_normal((2, 64), np.float32), "flag": np.array(side)} for side in (True, False)
    ]


@pytest.mark.long
def test_weights_inside_control_flow_and_functions_are_compressed():
    proto, samples = nested()
    model = pyqpipe.compress(proto, "w8a8", samples)
    assert model.summary().bytes_after < 0.3 * model.summary().bytes_before
    assert set(skips(model)) == {"then", "else", "body"}
    assert all("inside an If or a Loop" in reason for reason in skips(model).values())
    session = pyqpipe.Session(pyqpipe.compile(model))
    for inputs in samples:
        compiled = session.run(inputs)["call_out"]
        assert snr(compiled, run_onnx(proto, inputs)["call_out"]) > 30
        assert snr(compiled, simulated(model, inputs)["call_out"]) > 45


def test_a_saved_plan_gives_the_same_model(tmp_path):
    net = Net()
    x = net.Mul(net.Exp(net.input("x", [30, 128])), np.r_[50.0, np.ones(127)])
    proto = net.model(net.MatMul(net.Relu(net.MatMul(x, net.weight(128, 128))), net.weight(128, 8)))
    plan, direct = quantize(proto, plan_only=True), quantize(proto)
    assert len(marks(plan, OPERANDS)) == 2 and "qpipe.quantize" not in str(plan)
    plan.save(tmp_path / "plan.mlir")
    (inputs,), finished = random_inputs(proto, 1), pyqpipe.run_passes(tmp_path / "plan.mlir", "rewrite")
    assert computing_ops(finished) == computing_ops(direct)
    np.testing.assert_array_equal(*(list(simulated(each, inputs).values()) for each in (finished, direct)))


def test_exact_values_on_compiled_code():
    """A ReLU survives symmetric codes, and an integer Add rounds ties to even."""
    net = Net()
    identity = net.constant(np.ones((1, 1, 1, 1)))
    clamped = net.Conv(net.Relu(net.Conv(net.input("x", [1, 1, 1, 2]), identity)), identity)
    left, right = (rounded(net, net.input(name, [1, 5]), 0.25) for name in "ab")
    total = net.QuantizeLinear(net.Add(left, right), np.float32(0.5), np.int8(0))
    inputs = {
        "x": np.float32([[[[-1, 1]]]]),
        "a": np.float32([[1, 1, 2, -2, -1]]) / 4,
        "b": np.float32([[0, 2, 3, 1, -2]]) / 4,
    }
    model = quantize(net.model(clamped, total), w8a8(symmetric=True), [inputs])
    assert computing_ops(pyqpipe.run_passes(model, "fuse")).count("qpipe.elementwise") == 1
    outputs = pyqpipe.Session(pyqpipe.compile(model)).run(inputs)
    np.testing.assert_allclose(outputs[clamped].ravel(), [0, 1], rtol=1e-6)
    assert outputs[total].tolist() == [[0, 2, 2, 0, -2]]
