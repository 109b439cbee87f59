"""The float model is compared with ONNX Runtime's run of the user's file."""

import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import pyqpipe
from conformance import oracle
from pyqpipe.calibration.culprit import Original
from pyqpipe.calibration.float_check import check_float
from pyqpipe.loading import sources

rng = np.random.default_rng(0)
X = {"x": rng.standard_normal((4, 16), np.float32)}
W = rng.standard_normal((16, 16), np.float32)


def model_of(body, result="float[4,16] y", dtype="float", **weights):
    text = f'<ir_version: 10, opset_import: ["": 20]> g ({dtype}[4,16] x) => ({result}) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    return model


def leaky(alpha):
    return model_of(f"a = MatMul(x, w) b = LeakyRelu<alpha={alpha}>(a) y = Tanh(b)", w=W)


@pytest.fixture(scope="module")
def misread(tmp_path_factory):
    """A file, with external data, in which loading gets an attribute wrong."""
    path, read = tmp_path_factory.mktemp("misread") / "model.onnx", sources.read_model

    def misreading(source, shapes):
        clean = read(source, shapes)
        next(node for node in clean.model.graph if node.op_type == "LeakyRelu").attributes.clear()
        return clean

    onnx.save(leaky(0.2), path, save_as_external_data=True, size_threshold=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "read_model", misreading)
        return pyqpipe.load(path)


def test_each_step_with_samples_stops_and_names_the_node(misread):
    for step in (lambda: pyqpipe.compress(misread, "w8", iter([X])), lambda: pyqpipe.calibrate(misread, X)):
        with pytest.raises(
            pyqpipe.Error, match=r"differs from ONNX Runtime.* 'make_b' \(LeakyRelu\).*--no-check-float"
        ):
            step()


def test_validation_fails_though_the_simulation_shares_the_fault(misread):
    report = pyqpipe.validate(misread, misread, X, min_snr=0, min_agreement=0)
    assert report.targets[0].passed and report.failed
    assert report.to_dict()["float_check"]["node"] == "make_b"
    assert "The float model differs from ONNX Runtime" in str(report)


def test_it_can_be_turned_off(misread):
    assert not any(
        "ONNX Runtime" in each for each in pyqpipe.compress(pyqpipe.load(misread, check_float=False), "w8", X).notices
    )


def test_a_proto_that_was_edited_after_loading_is_no_oracle():
    model = pyqpipe.load(proto := leaky(0.2))
    proto.graph.node[1].attribute[0].f = 0.9
    assert "has changed since it was loaded" in str(check_float(model, X))


@pytest.mark.long
def test_rounding_errors_that_build_up_are_no_alarm():
    """Each step magnifies an error a hundred times, and Floor jumps."""
    steps = " ".join(f"p{n} = Mul(s{n}, k) s{n + 1} = Sin(p{n})" for n in range(4))
    model = model_of(f"s0 = Tanh(x) {steps} m = Mul(s4, k) y = Floor(m)", k=np.float32(200))
    check = check_float(pyqpipe.load(model), X)
    assert check.status == "passed" and check.snr < 30


def test_the_notices_say_when_it_was_not_made(tmp_path, monkeypatch):
    pyqpipe.load(leaky(0.2)).save(tmp_path / "saved.mlir")
    notices = pyqpipe.compress(tmp_path / "saved.mlir", "w8", X).notices
    assert any("was not made: there is no unchanged ONNX file" in notice for notice in notices)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    notices = pyqpipe.compress(leaky(0.2), "w8", X).notices
    assert any("was not made: ONNX Runtime is missing" in notice for notice in notices)


def test_random_numbers_are_found():
    assert "'make_r' (RandomNormalLike)" in Original(model_of("r = RandomNormalLike(x) y = Add(x, r)")).random_node()
    assert Original(leaky(0.2)).random_node() is None


def first_difference(model, inputs, **changes):
    """With ONNX Runtime's own tensors in the place of ours, and some of them changed."""
    names = [name for node in model.graph.node for name in node.output]
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    exposed.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names[:-1]))
    tensors = dict(zip([names[-1], *names[:-1]], oracle.session(exposed).run(None, inputs), strict=True))
    culprit = Original(model).first_difference(
        inputs, tensors | {name: how(tensors[name]) for name, how in changes.items()}
    )
    return culprit and culprit.node


@pytest.mark.parametrize("change", [lambda a: a * 1.01, lambda a: a[:, :3], lambda a: a * np.nan])
def test_wrong_values_shapes_and_nan_are_found(change):
    assert first_difference(leaky(0.2), X, a=change) == "make_a"


def test_half_precision_may_be_off_in_its_last_bits():
    model = model_of("y = MatMul(x, w)", "float16[4,16] y", "float16", w=W.astype(np.float16))
    inputs = {"x": X["x"].astype(np.float16)}
    assert first_difference(model, inputs, y=lambda y: y * np.float16(1.004)) is None
    assert first_difference(model, inputs, y=lambda y: y * np.float16(1.1)) == "make_y"


def test_codes_may_be_one_step_off_and_indices_not():
    codes = model_of("y = QuantizeLinear(x, s, z)", "uint8[4,16] y", s=np.float32(0.1), z=np.uint8(128))
    assert first_difference(codes, X, y=lambda y: y + 1) is None
    assert first_difference(codes, X, y=lambda y: y + 2) == "make_y"
    assert first_difference(model_of("y = ArgMax(x)", "int64[1,16] y"), X, y=lambda y: y + 1) == "make_y"


def test_what_becomes_of_a_nan_is_left_open():
    model = model_of("a = Log(x) y = Max(a, z)", z=np.float32(0))
    assert first_difference(model, X, y=lambda y: np.where(X["x"] < 0, np.nan, y)) is None
    assert first_difference(model, X, y=lambda y: np.where(X["x"] < 0, y, y + 1)) == "make_y"
