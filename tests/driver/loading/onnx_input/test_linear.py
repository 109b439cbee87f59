import numpy as np
import onnx_ir as ir
import pytest

from models import Net, run_onnx
from pyqpipe.loading.onnx_input import read_model


def cleaned(net, output, shape):
    model = net.model(output)
    result = read_model(model).model
    inputs = {"x": np.random.default_rng(0).standard_normal(shape).astype(np.float32)}
    actual, expected = (run_onnx(each, inputs)[output] for each in (ir.to_proto(result), model))
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    return {node.name: node.op_type for node in result.graph}


@pytest.mark.parametrize("shape", [[2, 3, 8], [2, "tokens", 8], ["batch", "tokens", 8], [2, None, 8]])
@pytest.mark.parametrize("transposed", [0, 1])
def test_a_flattened_gemm_becomes_a_matmul_of_the_same_name(shape, transposed):
    net = Net()
    x = net.input("x", shape)
    weight = net.weight(5, 8) if transposed else net.weight(8, 5)
    y = net.Gemm(net.Reshape(x, [-1, 8]), weight, net.weight(5), name="fc", transB=transposed)
    nodes = cleaned(net, net.Reshape(y, net.Concat(net.Shape(x, end=2), [5], axis=0)), (2, 3, 8))
    assert nodes["fc"] == "MatMul"
    assert [op for op in nodes.values() if op != "Transpose"] == ["MatMul", "Add"]


def test_a_flattening_that_also_merges_heads_keeps_one_reshape():
    net = Net()
    y = net.Gemm(net.Reshape(net.input("x", [1, "tokens", 2, 4]), [-1, 8]), net.weight(8, 5), name="fc")
    nodes = cleaned(net, net.Reshape(y, [1, -1, 5]), (1, 3, 2, 4))
    assert list(nodes.values()) == ["Reshape", "MatMul"]
    assert nodes["fc"] == "MatMul"


@pytest.mark.parametrize(
    ("bias", "target", "attributes"),
    [((5,), [2, 3, 5], {"alpha": 2.0}), ((6, 5), [2, 3, 5], {}), ((5,), [2, 5, 3], {})],
)
def test_other_gemms_stay(bias, target, attributes):
    net = Net()
    y = net.Gemm(net.Reshape(net.input("x", [2, 3, 8]), [6, 8]), net.weight(8, 5), net.weight(*bias), **attributes)
    assert list(cleaned(net, net.Reshape(y, target), (2, 3, 8)).values()) == ["Reshape", "Gemm", "Reshape"]
