"""The ONNX files that `save` writes."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest

import pyqpipe
from models import Net, random_inputs, run_onnx, snr
from pyqpipe.model.onnx_export.files import write_model
from quantized import exported, quantize, simulated, w8a8
from small_models import MODELS, samples


def optimized_ops(data, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    onnxruntime.InferenceSession(data, options)
    return Counter(node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node)


@pytest.mark.parametrize("recipe", ["w8a8", "w8a8-dynamic"])
@pytest.mark.parametrize("name", MODELS)
def test_both_exports_are_valid_and_close_to_float(name, recipe):
    proto = MODELS[name]()
    inputs = samples(proto, 2, seed=0)
    model, expected = quantize(proto, recipe, inputs), run_onnx(proto, inputs[0])
    for exact in True, False:
        file = onnx.load_from_string(exported(model, exact))
        onnx.checker.check_model(file, full_check=True)
        assert [each.name for each in file.graph.input] == [each.name for each in proto.graph.input]
        actual = run_onnx(file, inputs[0], optimized=not exact)
        assert list(actual) == list(expected) and all(snr(actual[key], expected[key]) > 25 for key in expected)


def test_onnx_runtime_runs_every_contraction_in_integers(tmp_path):
    for name, count in ("residual", 4), ("transformer", 6):
        model = quantize(MODELS[name](), "w8a8")
        ops = optimized_ops(exported(model, exact=False), tmp_path)
        integer = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulInteger", "MatMulIntegerToFloat")
        assert sum(ops[each] for each in integer) == count, ops


def test_equalization_goes_into_the_convolution_before_it(tmp_path):
    net, sizes = Net(), np.r_[80.0, np.ones(15)]
    first = net.rng.standard_normal((16, 16, 1, 1)) * sizes.reshape(-1, 1, 1, 1)
    second = net.rng.standard_normal((16, 16, 1, 1)) / sizes.reshape(-1, 1, 1)
    proto = net.model(y := net.Conv(net.Relu(net.Conv(net.input("x", [1, 16, 8, 8]), first, net.weight(16))), second))
    model, inputs = quantize(proto), random_inputs(proto, 2)[0]
    data = exported(model, exact=False)
    assert "onnx.Mul" in str(model) and not optimized_ops(data, tmp_path)["Mul"]
    assert snr(run_onnx(data, inputs, optimized=True)[y], run_onnx(proto, inputs)[y]) > 33


def test_added_roundings_are_reported(tmp_path):
    model = quantize(MODELS["residual"](), "w8a8")
    assert "more results than the model does" in model.save(tmp_path / "fast.onnx")[0]
    assert model.save(tmp_path / "exact.onnx", exact=True) == ()


def test_a_dead_channel_keeps_its_bias():
    net = Net()
    weight = net.rng.standard_normal((4, 4, 1, 1)) * np.reshape([1, 1e-12, 0, 1], (4, 1, 1, 1))
    proto = net.model(y := net.Conv(net.input("x", [1, 4, 3, 3]), net.constant(weight), np.float32([1, 2, 3, 4])))
    inputs = random_inputs(proto, 2)[0]
    actual = run_onnx(exported(quantize(proto), exact=False), inputs, optimized=True)[y]
    assert snr(actual, run_onnx(proto, inputs)[y]) > 35


def test_an_exported_file_loads_again_in_integers():
    model, (inputs,) = quantize(proto := MODELS["transformer"](), "w8a8"), random_inputs(proto, 1)
    again = pyqpipe.load(onnx.load_from_string(exported(model)))
    assert again.summary().integer_share == model.summary().integer_share > 0.9
    assert snr(*(next(iter(simulated(each, inputs).values())) for each in (again, model))) > 60


def test_large_weights_go_into_a_data_file(tmp_path):
    proto = MODELS["transformer"]()
    write_model(onnx_ir.from_proto(MODELS["transformer"]()), path := tmp_path / "model.onnx", limit=1000)
    assert path.stat().st_size < (tmp_path / "model.onnx.data").stat().st_size / 10
    (inputs,) = random_inputs(proto, 1)
    np.testing.assert_array_equal(*(list(run_onnx(each, inputs).values()) for each in (path, proto)))


def test_a_fused_model_is_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(pyqpipe.Error, match="before the fuse stage"):
        pyqpipe.run_passes(quantize(MODELS["residual"](), w8a8()), "fuse").save(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def in_stock_runtime(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


@pytest.mark.parametrize(
    ("name", "recipe", "exact"),
    [
        ("residual", "w8a8", False),
        ("residual", "w8a8", True),
        ("transformer", "w8a8", False),
        ("transformer", "w8a8-dynamic", False),
        ("transformer", w8a8(symmetric=True), False),
        ("transformer", pyqpipe.Recipe("w8a8", prune={"sparsity": 0.5}), False),
    ],
)
def test_no_accumulator_saturates_in_stock_onnx_runtime(tmp_path, name, recipe, exact):
    """The ratio shows it on a processor without VNNI, and the types on any."""
    proto, path = MODELS[name](), tmp_path / "model.onnx"
    inputs = samples(proto, 2, seed=0)
    quantize(proto, recipe, inputs).save(path, exact=exact)
    onnx.checker.check_model(path, full_check=True)
    assert snr(in_stock_runtime(path, inputs[0]), next(iter(run_onnx(path, inputs[0]).values()))) > 45
    graph = onnx.load(path).graph
    types = {each.name: each.data_type for each in graph.initializer}
    readers = [node for node in graph.node if node.op_type in ("DequantizeLinear", "MatMulInteger")]
    assert {types[node.input[-1]] for node in readers} - {onnx.TensorProto.INT32} == {onnx.TensorProto.UINT8}


def test_signed_weights_have_the_same_values_and_a_warning(tmp_path):
    model, (inputs,) = quantize(proto := MODELS["transformer"](), "w8a8"), random_inputs(proto, 1)
    unsigned, signed = tmp_path / "unsigned.onnx", tmp_path / "signed.onnx"
    assert not any("saturate" in each for each in model.save(unsigned))
    assert "saturate" in model.save(signed, signed_weights=True)[-1]
    assert onnx.TensorProto.INT8 in {each.data_type for each in onnx.load(signed).graph.initializer}
    np.testing.assert_array_equal(*(list(run_onnx(each, inputs).values()) for each in (signed, unsigned)))
