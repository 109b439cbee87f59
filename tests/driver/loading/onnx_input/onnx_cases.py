"""Builds models from ONNX's text form, and checks cleaned ones against ONNX Runtime."""

import os

import numpy as np
import onnx
import onnx_ir as ir

from pyqpipe.loading.onnx_input import read_model
from pyqpipe.loading.onnx_input.graphs import all_graphs, all_nodes, own_values

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import.
import onnxruntime


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def build(text, opset=20, **weights):
    """A model whose nodes are named `to_` and their first output. Python floats become float32."""
    imports = f'"" : {opset}, "local" : 1, "com.microsoft" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> main {text}")
    for name, value in weights.items():
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    return model


def run(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def clean(proto, shapes=None, *, tolerance=1e-5, **feeds):
    """The cleaned graph, once it is known to be valid and to compute what `proto` does, in the shapes that it says."""
    before = proto.SerializeToString()
    model = read_model(proto, shapes).model
    assert proto.SerializeToString() == before
    graph, cleaned = model.graph, ir.to_proto(model)
    onnx.checker.check_model(cleaned, full_check=True)
    assert "Constant" not in ops(graph)
    assert [value.name for value in graph.outputs] == [value.name for value in proto.graph.output]
    assert all(value.shape is not None and value.dtype for each in all_graphs(graph) for value in own_values(each))
    for seed, value in enumerate(graph.inputs):
        shape = [dim if isinstance(dim, int) else 3 + 2 * axis for axis, dim in enumerate(value.shape)]
        feeds.setdefault(value.name, random(*shape, seed=seed).astype(value.dtype.numpy()))
    for value, actual, expected in zip(graph.outputs, run(cleaned, feeds), run(proto, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
        assert all(dim == size for dim, size in zip(value.shape, expected.shape, strict=True) if isinstance(dim, int))
    return graph


def ops(graph):
    return [node.op_type for node in all_nodes(graph)]


def shape_of(graph, name):
    (value,) = (value for each in all_graphs(graph) for value in own_values(each) if value.name == name)
    return [dim if isinstance(dim, int) else dim.value for dim in value.shape]
