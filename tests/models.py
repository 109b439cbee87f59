"""Builds small ONNX models for tests, and runs them in ONNX Runtime, the oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Net:
    """`net.Conv(x, net.weight(8, 3, 3, 3), pads=[1] * 4)` adds a node and returns its output's name."""

    def __init__(self, seed=0, opset=20):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.inputs, self.constants = [], [], []

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value, dtype=None, name=None):
        array = np.asarray(value, dtype)
        array = array.astype(np.float32) if dtype is None and array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape, name=None):
        """Random, and sized to keep activations near 1."""
        depth = np.prod(shape[1:]) if len(shape) > 2 else shape[0] if len(shape) == 2 else 4
        return self.constant(self.rng.standard_normal(shape) / np.sqrt(depth), name=name)

    def __getattr__(self, op_type):
        def add(*inputs, name=None, outputs=1, **attributes):
            name = name or f"{op_type.lower()}{len(self.nodes)}"
            results = [f"{name}_out{index or ''}" for index in range(outputs)]
            operands = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(op_type, operands, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.constants)
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=10))


def run_onnx(model, inputs, optimized=False):
    """The outputs, by name, of a ModelProto or a path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


def random_inputs(model, count=4, seed=1, integers=2, **sizes):
    """Input dicts for a ModelProto. `sizes` gives its named dimensions, and integer inputs lie under `integers`."""
    rng = np.random.default_rng(seed)

    def array(value):
        kind = value.type.tensor_type
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in kind.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        return np.asarray(rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, integers, shape), dtype)

    return [{value.name: array(value) for value in model.graph.input} for _ in range(count)]


def snr(actual, expected):
    """In dB."""
    expected = np.asarray(expected, np.float64)
    return 10 * np.log10(np.square(expected).sum() / max(np.square(actual - expected).sum(), 1e-300))
