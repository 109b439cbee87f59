"""One network, as different exporters write it, gives the same answers after w8a8."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from quantized import computing_ops, quantize, simulated


def clean():
    net = Net()
    x = net.Relu(net.Conv(net.input("x", ["batch", 3, 6, 6]), net.weight(8, 3, 3, 3), net.weight(8)))
    x = net.Relu(net.Gemm(net.Flatten(x), net.weight(128, 32), net.weight(32)))
    return net.model(net.Gemm(x, net.weight(32, 10)), net.Softmax(net.Mul(net.MatMul(x, net.weight(32, 4)), 0.5)))


def constant_nodes(model):
    nodes = [helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer]
    nodes += model.graph.node
    for field in "node", "initializer":
        model.graph.ClearField(field)
    model.graph.node.extend(nodes)


def listed_as_inputs(model):
    for each in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(each.name, each.data_type, each.dims))


def local_function(model):
    graph = model.graph
    ends = ["x", *(each.name for each in graph.initializer)], [each.name for each in graph.output]
    model.functions.append(helper.make_function("local", "Body", *ends, graph.node, model.opset_import))
    model.opset_import.add(domain="local", version=1)
    graph.ClearField("node")
    graph.node.append(helper.make_node("Body", *ends, domain="local"))


def named(name):
    def rename(model):
        for node in model.graph.node:
            node.name = name

    return rename


FORMS = {
    "constant nodes": constant_nodes,
    "listed as inputs": listed_as_inputs,
    "local function": local_function,
    "unnamed": named(""),
    "one odd name for all": named('/größe/"層"\\'),
}
SAMPLES = random_inputs(clean(), 2, batch=8)


@pytest.fixture(scope="module")
def expected():
    small = quantize(clean(), samples=SAMPLES)
    return computing_ops(small), simulated(small, SAMPLES[0])


@pytest.mark.parametrize("form", FORMS)
def test_the_same_as_the_clean_file(form, expected):
    FORMS[form](model := clean())
    small = quantize(model, samples=SAMPLES)
    np.testing.assert_equal((computing_ops(small), simulated(small, SAMPLES[0])), expected)


@pytest.mark.long
def test_a_float16_model_is_compressed_and_keeps_its_types():
    model = clean()
    for each in model.graph.initializer:
        each.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(each).astype(np.float16), each.name))
    for value in *model.graph.input, *model.graph.output:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    model.graph.ClearField("value_info")
    small = pyqpipe.compress(model, pyqpipe.Recipe("w8a8", weights={"min_size": 0}), SAMPLES, check=False)
    assert not small.summary().skips and "float32" in small.notices[0]
    inputs, exact = {"x": SAMPLES[0]["x"].astype(np.float16)}, run_onnx(clean(), SAMPLES[0])
    for outputs in simulated(small, inputs), pyqpipe.Session(pyqpipe.compile(small), threads=1).run(inputs):
        for name, array in outputs.items():
            assert array.dtype == np.float16 and snr(array, exact[name]) > 30
