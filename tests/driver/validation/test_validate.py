"""The two verdicts of `validate`. tests/cross_target plants faults in the compiler."""

import json

import numpy as np
import onnx
import pytest

import pyqpipe
from command_line import command
from models import run_onnx, snr
from pyqpipe.samples import Batch
from pyqpipe.session.signature import Signature, TensorSpec
from pyqpipe.simulation.metrics import Closeness
from pyqpipe.validation.op_by_op import _Tally
from pyqpipe.validation.quality import Quality, Thresholds
from small_models import residual, tiny


def answers(run):
    return np.concatenate([value for inputs in tiny().data for value in run(inputs).values()])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("validate"), tiny()
    onnx.save(model.model, folder / "float.onnx")
    model.small.save(folder / "small.mlir")
    pyqpipe.compile(model.small).save(folder / "small.vmfb")
    labels = answers(lambda inputs: run_onnx(model.model, inputs)).argmax(1)
    labels[:10] = (labels[:10] + 20) % 40
    np.savez(folder / "data.npz", x=np.concatenate([inputs["x"] for inputs in model.data]), labels=labels)
    return folder


def validate(files, name, *options):
    return command(
        "validate", files / name, "--reference", files / "float.onnx", "--data", files / "data.npz", *options
    )


def test_a_healthy_model_passes_with_figures_that_numpy_confirms(files):
    result = validate(files, "small.mlir", "--json")
    report = json.loads(result.out)
    (target,) = report["targets"]
    assert (result.code, report["passed"], report["samples"]) == (0, True, 40)
    assert {"first", "second", "third"} <= {check["node"] for check in target["compiler"]["ops"]}

    ours, theirs = answers(pyqpipe.Session(files / "small.vmfb").run), answers(lambda x: run_onnx(tiny().model, x))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    (figures,) = target["compression"]["outputs"]
    assert figures["snr"] == pytest.approx(snr(ours, theirs), abs=0.01)
    assert figures["cosine"] == pytest.approx(cosines.mean(), abs=1e-6)
    assert figures["agreement"] == pytest.approx(100 * np.mean(ours.argmax(1) == theirs.argmax(1)))
    assert figures["accuracy"] == pytest.approx(100 * np.mean(ours.argmax(1) == np.load(files / "data.npz")["labels"]))
    assert figures["float_accuracy"] == 75


def test_the_defaults_catch_a_ruined_model_and_do_not_blame_the_compiler():
    ruined = pyqpipe.compress(tiny().model, pyqpipe.Recipe(weights={"bits": 2, "granularity": "tensor"}))
    report = pyqpipe.validate(ruined, tiny().model, tiny().data)
    (target,) = report.targets
    assert not report and target.compiler.passed and not target.compression.passed
    assert "under 10 dB" in str(report) and "under 80%" in str(report)


def test_a_compiled_file_is_judged_against_float_alone(files):
    result = validate(files, "small.vmfb")
    assert result.code == 0 and "NOT CHECKED" in result.out
    result = validate(files, "small.vmfb", "--min-snr", 70)
    assert result.code == 1 and "under 70 dB" in result.out
    result = validate(files, "small.vmfb", "--target", "vulkan")
    assert result.code == 2 and "already compiled" in result.err


def test_another_reference_is_refused():
    with pytest.raises(pyqpipe.Error, match="Give the float model that it was made from"):
        pyqpipe.validate(tiny().small, residual(), tiny().data)


def test_lost_accuracy_fails_though_the_outputs_are_close():
    scores = np.tile(np.float32([5, 4.99, 0]), (20, 1))
    changed = scores.copy()
    changed[:2, 1] = 5.01
    quality = Quality(Signature((), (TensorSpec("y", "float32", (20, 3)),)))
    quality.add({"y": changed}, {"y": scores}, Batch({}, 20, np.zeros(20, int)))
    assert quality.verdict(Thresholds()).outputs[0].failures == ("the accuracy fell by more than 5 points",)
    assert quality.verdict(Thresholds(max_accuracy_loss=10)).passed


@pytest.mark.parametrize(("width", "is_shown"), [(1, False), (2, True)])
def test_one_number_for_each_sample_has_no_cosine(width, is_shown):
    scores = np.ones((4, width), np.float32)
    quality = Quality(Signature((), (TensorSpec("y", "float32", scores.shape),)))
    quality.add({"y": 1.1 * scores}, {"y": scores}, Batch({}, 4))
    assert ("cosine" in quality.verdict(Thresholds()).outputs[0].lines()[0]) == is_shown


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_value_that_is_not_finite_fails_unless_float_has_it_too(fault):
    right, wrong, shared = np.ones((2, 3)), Closeness(), Closeness()
    broken = np.where(np.eye(2, 3), fault, right)
    wrong.add(broken, right)
    shared.add(broken, broken)
    assert wrong.snr < -100 and shared.snr > 100


@pytest.mark.parametrize(("count", "steps", "passed"), [(10, 1, True), (100, 1, False), (1, 2, False)])
def test_only_a_few_codes_may_be_one_step_off(count, steps, passed):
    tally, codes = _Tally("node", is_codes=True), np.zeros(1000, np.uint8)
    tally.add(np.where(np.arange(1000) < count, steps, codes).astype(np.uint8), codes, [])
    assert tally.result("tensor").passed == passed
