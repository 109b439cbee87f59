"""From ONNX to the IR, through a saved file, and back to ONNX or on to a compiled model."""

import numpy as np
import onnx
import pytest
from onnx import helper

import pyqpipe
from models import Net, random_inputs, run_onnx
from qpipe_dialect.context import ir_context
from qpipe_passes.graph import kind, node_name

ODD_NAMES = ['say "hi"', "a/b\\c", "größe 大小", "%0 = {x}\n", "__metadata__"]


def body(net, inputs, outputs):
    described = [helper.make_tensor_value_info(*each) for each in inputs]
    return helper.make_graph(
        net.nodes, "body", described, [onnx.ValueInfoProto(name=n) for n in outputs], net.constants
    )


def odd_names():
    net = Net()
    x = net.input(ODD_NAMES[0], ['rows "r"', 6])
    x = net.MatMul(x, net.weight(6, 6, name=ODD_NAMES[4]), name=ODD_NAMES[1])
    x = net.MatMul(x, net.weight(6, 6, name=ODD_NAMES[2]), name=ODD_NAMES[2])
    return net.model(net.Relu(x, name=ODD_NAMES[3]))


def branches():
    net, yes, no = Net(), Net(1), Net(2)
    x = net.input("x", [2, 6])
    then_branch = body(yes, [], [yes.MatMul(x, yes.weight(6, 6, name="inner"), name="yes")])
    else_branch = body(no, [], [no.Identity(x, name="no")])
    flags = net.input("flag", [], bool), net.Not("flag")
    return net.model(*(net.If(flag, then_branch=then_branch, else_branch=else_branch) for flag in flags))


def add_loop(net, count, start, stop=None, stacks=False):
    inner, types = Net(1), onnx.TensorProto
    step = inner.Cast("step", to=types.FLOAT)
    state = inner.Tanh(inner.Add(inner.MatMul("state", net.weight(6, 6)), step))
    again = inner.Identity("go") if stop is None else inner.Less("step", net.constant(stop))
    inputs = [("step", types.INT64, []), ("go", types.BOOL, []), ("state", types.FLOAT, [2, 6])]
    graph = body(inner, inputs, [again, state, *([inner.Neg(state)] if stacks else [])])
    results = net.Loop(count, start, "x", body=graph, outputs=1 + stacks)
    return results if stacks else [results]


def loops():
    """Ended by the count, by the condition, and before they begin. IREE by itself gets several wrong."""
    net = Net()
    net.input("x", [2, 6])
    forms = [(3, ""), (3, False), (5, True, 1), (2, True, 9), ("", True, 2), (3, True, None, True), (5, True, 2, True)]
    return net.model(*(result for form in forms for result in add_loop(net, *form)))


def unusual_ends():
    """An unused input, and outputs that are an input, a weight, a number, and one value twice."""
    net = Net()
    x, _ = net.input("x", [2, 6]), net.input("unused", [3], np.int32)
    y = net.Relu(x)
    model = net.model(net.weight(6, 6), net.constant(7), y, net.Identity(y))
    model.graph.output.append(model.graph.input[0])
    return model


def optional_parts():
    net = Net()
    x = net.input("x", [1, 2, 4, 4])
    resized = net.Resize(x, "", "", [1, 2, 8, 8], mode="nearest", nearest_mode="floor")
    return net.model(net.Clip(x, "", 0.5), resized, *net.Split(x, outputs=2, axis=1, num_outputs=2))


def omitted_result():
    net = Net()
    net.LSTM(net.input("x", [3, 1, 4]), net.weight(1, 8, 4), net.weight(1, 8, 2), hidden_size=2, outputs=2, name="cell")
    net.nodes[0].output[0] = ""
    return net.model("cell_out1")


def types(dtypes=(np.float16, np.float64, np.int8, np.uint8, np.int32, np.int64)):
    """A number, a short constant that stays in the IR, and a long one that goes to the store, of each type."""
    net, outputs = Net(), []
    for dtype in dtypes:
        x = net.input(np.dtype(dtype).name, [], dtype)
        for shape in (), (3,), (300,):
            outputs.append(net.Add(x, net.constant(net.rng.uniform(1, 100, shape), dtype)))
    flag = net.input("flag", [], bool)
    outputs += [net.Xor(flag, net.rng.random(shape) < 0.5) for shape in ((), (11,), (300,))]
    outputs.append(net.Concat(net.input("x", [2]), np.zeros(0, np.float32), [-np.inf, np.inf], axis=0))
    return net.model(*outputs)


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        tolerance = 1e-5 if array.dtype == np.float32 else 0
        np.testing.assert_allclose(actual[name], array, tolerance, tolerance, err_msg=name, strict=True)


def inputs_for(source):
    return random_inputs(source, 1, **{'rows "r"': 3})[0]


@pytest.mark.parametrize("build", [odd_names, branches, loops, unusual_ends, optional_parts, omitted_result, types])
def test_a_model_survives_saving_and_export(build, tmp_path):
    source = build()
    model = pyqpipe.load(source)
    model.save(tmp_path / "model.mlir")
    again = pyqpipe.load(tmp_path / "model.mlir")
    assert str(model) == str(pyqpipe.load(source))
    assert [spec.name for spec in again.signature.inputs] == [value.name for value in source.graph.input]
    again.save(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    inputs = inputs_for(source)
    assert_same(run_onnx(tmp_path / "model.onnx", inputs), run_onnx(source, inputs))


@pytest.mark.parametrize("build", [odd_names, branches, loops, unusual_ends, optional_parts, types])
def test_a_model_compiles(build):
    source = build()
    inputs = inputs_for(source)
    assert_same(pyqpipe.Session(pyqpipe.compile(source, target="cpu"), threads=1).run(inputs), run_onnx(source, inputs))


def test_names_stay_text():
    program = pyqpipe.load(odd_names()).program
    with ir_context():
        assert [node_name(op) for op in program.ops() if kind(op) in ("MatMul", "Relu")] == ODD_NAMES[1:4]
        assert {ODD_NAMES[0], ODD_NAMES[2], f"{ODD_NAMES[3]}_out"} <= program.values_by_name().keys()


def test_the_weights_of_a_branch_stand_in_the_main_graph():
    program = pyqpipe.load(branches()).program
    with ir_context():
        assert [kind(op) for op in program.ops()].count("qpipe.weight") == len(program.store) == 2


def test_an_unsupported_type_is_refused_by_name():
    net = Net()
    with pytest.raises(pyqpipe.Error, match="'z': tensors of type complex64 are not supported"):
        pyqpipe.load(net.model(net.Identity(net.input("z", [2], np.complex64))))
