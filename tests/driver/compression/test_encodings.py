"""Every encoding, through the IR, ONNX Runtime and the compiler. An identity input reads a weight back exactly."""

import itertools

import numpy as np
import onnx
import pytest

import pyqpipe
from devices import need, runs_here
from models import Net, run_onnx, snr
from pyqpipe.analysis.inspection import inspect
from qpipe_dialect.context import ir_context
from qpipe_dialect.weight_ops import integer_form, integer_parts
from qpipe_passes.graph import node_name
from qpipe_passes.weights.encoding import plan_of
from qpipe_passes.weights.uses import float_weights
from quantized import decoded

ROWS, COLUMNS = 75, 43  # ragged against every block, group and vector, and rows end inside a byte
HALF = {"sparsity": 0.5}


def table(bits, **more):
    return {"method": "palettize", "bits": bits, **more}


def signs(values):
    return [-0.125, 0, 0.125], np.digitize(values, [-0.06, 0.06])


# The weights section, the prune section, the least SNR against the (pruned) float weight, and the most bits a value.
CASES = {
    "int8": ({"bits": 8}, None, 42, 8.5),
    "uint8_tensor": ({"signed": False, "granularity": "tensor"}, None, 38, 8.1),
    "int8_asymmetric": ({"symmetric": False}, None, 43, 8.6),
    "int4_block": ({"bits": 4, "block_size": 32}, None, 19, 4.7),
    "uint4_block": ({"bits": 4, "block_size": 16, "signed": False, "symmetric": False}, None, 22, 5.4),
    "int4_channel": ({"bits": 4, "symmetric": False}, None, 19, 4.5),
    "int2": ({"bits": 2, "block_size": 16, "symmetric": False}, None, 8, 3.3),
    "uint2": ({"bits": 2, "block_size": 8, "signed": False}, None, 6, 4.5),
    "float16": ("float16", None, 70, 16),
    **{
        f"lut{bits}": (table(bits, granularity="tensor"), None, least, bits + 1.3)
        for bits, least in ((1, 4), (2, 9), (3, 14), (4, 20), (6, 32), (8, 45))
    },
    "lut_groups": (table(4), None, 20, 4.3),
    "lut_uniform": (table(4, table="uniform"), None, 16, 4.3),
    "lut_scaled": (table(4, channel_scales=True), None, 20, 4.7),
    "lut_vectors": (table(6, vector_size=2), None, 15, 5),
    "lut_int8": (table(4, int8_table=True), None, 20, 4.2),
    "lut_int8_scaled": (table(3, int8_table=True, channel_scales=True), None, 14, 3.6),
    "lut_custom": ({"function": signs}, None, 6, 2.1),
    "pruned": (None, HALF, 200, 17.1),
    "pruned_float16": ("float16", HALF, 70, 9.1),
    "pruned_int8": ({"bits": 8}, HALF, 42, 5.5),
    "pruned_uint4": ({"bits": 4, "signed": False, "symmetric": False, "block_size": 32}, HALF, 22, 3.9),
    "pruned_int2": ({"bits": 2, "symmetric": False}, HALF, 7, 2.5),
    "pruned_lut": (table(4), HALF, 24, 3.3),
    "pruned_lut_int8": (table(3, int8_table=True, channel_scales=True), HALF, 17, 3.1),
}
INTEGER = {name for name in CASES if "int8" in name} | {"int4_channel", "pruned_int2"}
EYE = {"x": np.eye(ROWS, dtype=np.float32), "ids": np.arange(ROWS)}


@pytest.fixture(scope="module")
def built():
    net, overrides, outputs = Net(), [], []
    x = net.input("x", [ROWS, ROWS])
    for name, (weights, prune, *_) in CASES.items():
        outputs.append(net.MatMul(x, net.weight(ROWS, COLUMNS, name=name), name=f"by_{name}"))
        overrides.append({"name": name, "weights": weights, "prune": prune})
    model = net.model(*outputs)
    recipe = pyqpipe.Recipe(overrides=overrides)
    return model, recipe, pyqpipe.compress(model, recipe)


def assert_read_back(outputs, model):
    for name, weight in decoded(model).items():
        np.testing.assert_array_equal(outputs[f"by_{name}_out"], weight, name)


def test_error_and_size(built):
    model, _, small = built
    floats, weights = decoded(pyqpipe.load(model)), decoded(small)
    for info in inspect(small).weights:
        _, prune, least, bits = CASES[info.name]
        weight = wanted = floats[info.name]
        if prune:
            wanted = np.where(np.abs(weight) >= np.median(np.abs(weight)), weight, 0)
            assert not weights[info.name][wanted == 0].any(), info.name
        assert snr(weights[info.name], wanted) > least, info.name
        assert info.bytes * 8 / weight.size <= bits, info.name
        assert -20 * np.log10(info.error) == pytest.approx(snr(weights[info.name], weight), abs=0.01)
        assert info.consumers == (("MatMul", f"by_{info.name}"),)
        assert info.distinct_values == len(set(weights[info.name].flat))
        assert info.sparsity == np.mean(weights[info.name] == 0)
    assert not small.summary().skips


def test_fake_and_decompressed_equal_real(built):
    model, recipe, small = built
    planned = pyqpipe.compress(model, recipe, plan_only=True)
    for dense in (
        pyqpipe.compress(model, recipe, fake=True),
        pyqpipe.run_passes(small, "decompress-weights"),
        pyqpipe.run_passes(planned, "compress-weights{fake},decompress-weights"),
    ):
        assert "constexpr" not in str(dense)
        np.testing.assert_equal(decoded(dense), decoded(small))


def pyqpipe_copy(path):
    pyqpipe.load(path).save(copy := path.with_name("copy.onnx"), exact=True)
    return copy


def test_onnx_export(built, tmp_path):
    _, _, small = built
    small.save(path := tmp_path / "small.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert_read_back(run_onnx(path, {"x": EYE["x"]}), small)
    assert_read_back(run_onnx(pyqpipe_copy(path), {"x": EYE["x"]}), small)
    tensors = onnx.load(path).graph.initializer
    types = {tensor.name: onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in tensors}
    assert [types[f"{name}.codes"] for name in ("int4_block", "uint4_block", "int2", "uint2")] == [
        "INT4",
        "UINT4",
        "INT2",
        "UINT2",
    ]
    assert sum(len(tensor.raw_data) for tensor in tensors) < 1.1 * small.summary().bytes_after


def test_saved_files_repeat_and_load(built, tmp_path):
    model, recipe, small = built
    small.save(tmp_path / "a.mlir")
    pyqpipe.compress(model, recipe).save(tmp_path / "b.mlir")
    for suffix in ("mlir", "safetensors"):
        assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()
    np.testing.assert_equal(decoded(pyqpipe.load(tmp_path / "a.mlir")), decoded(small))


def test_integer_form_agrees_with_the_plan(built):
    model, recipe, small = built
    planned = pyqpipe.compress(model, recipe, plan_only=True)
    with ir_context():
        plans = {node_name(op): plan_of(op) for op in float_weights(planned.program)}
        assert {name for name, plan in plans.items() if plan and plan.is_integer(1)} == INTEGER
        for op in float_weights(small.program):
            assert integer_form(op.output, 1) == (node_name(op) in INTEGER)
            if node_name(op) in INTEGER:
                codes, scales = integer_parts(op.output, 1, small.program.array)
                assert codes.dtype.kind in "iu"
                np.testing.assert_allclose(codes * scales, small.program.array(op.output), rtol=3e-7)


def test_compiled_elements_are_exact():
    """A Gather decodes single elements from the packed bytes."""
    net = Net()
    ids = net.input("ids", [ROWS], np.int64)
    outputs = [net.Gather(net.weight(ROWS, COLUMNS, name=name), ids, name=f"by_{name}") for name in CASES]
    overrides = [{"name": name, "weights": weights, "prune": prune} for name, (weights, prune, *_) in CASES.items()]
    small = pyqpipe.compress(net.model(*outputs), pyqpipe.Recipe(overrides=overrides))
    assert not small.summary().skips
    assert_read_back(pyqpipe.Session(pyqpipe.compile(small, "cpu:portable")).run({"ids": EYE["ids"]}), small)


@pytest.mark.parametrize("target", ["cpu", "vulkan:generic", "cuda"])
def test_four_bit_codes_are_read_right(target):
    """Each weight spans just the range of its codes, so its scale is 1. Rows of 5 end inside a byte."""
    if target == "cuda" and not runs_here(target):
        pytest.skip("there is no GPU")
    need(target)
    net, expected, overrides = Net(), {}, []
    ids, inputs = net.input("ids", [3], np.int64), {"ids": np.int64([0, 1, -1])}
    for (rows, columns), lowest in itertools.product([(4, 16), (3, 5)], [0, -8]):
        name, codes = f"w{columns}{lowest}", np.float32((np.arange(rows * columns) + 15) % 16 + lowest)
        table = net.constant(codes.reshape(rows, columns), name=name)
        expected[net.Reshape(net.Gather(table, ids), [-1])] = codes.reshape(rows, columns)[inputs["ids"]].reshape(-1)
        overrides.append({"name": name, "weights": {"signed": lowest < 0}})
    weights = {"bits": 4, "granularity": "tensor", "symmetric": False, "min_size": 0}
    small = pyqpipe.compress(net.model(*expected), pyqpipe.Recipe(weights=weights, overrides=overrides))
    assert {info.encoding for info in inspect(small).weights} == {"int4 per tensor", "uint4 per tensor"}
    np.testing.assert_equal(pyqpipe.Session(pyqpipe.compile(small, target)).run(inputs), expected)


def test_compiled_weights_stay_packed(tmp_path):
    """Each is under the size at which IREE would fold it, and any one in float32 would break the bound."""
    net, names = Net(), ["int4_block", "lut3", "float16", "pruned_uint4", "pruned_lut"]
    x = net.input("x", [2, 256])
    model = net.model(*(net.MatMul(x, net.weight(256, 512, name=name)) for name in names))
    overrides = [{"name": name, "weights": CASES[name][0], "prune": CASES[name][1]} for name in names]
    small = pyqpipe.compress(model, pyqpipe.Recipe(overrides=overrides))
    pyqpipe.compile(small).save(path := tmp_path / "small.vmfb")
    assert path.stat().st_size < 1.03 * small.summary().bytes_after + 200_000
    x = np.random.default_rng(0).standard_normal((2, 256), np.float32)
    for output, weight in zip(pyqpipe.Session(path).run({"x": x}).values(), decoded(small).values(), strict=True):
        assert snr(output, x @ weight) > 110
