"""Compares the compiled float model with ONNX Runtime's run of the user's own file, before anything is built on it."""

import hashlib
import warnings
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pyqpipe.calibration.culprit import Arrays, Original, output_snr
from pyqpipe.calibration.probe import Probe
from pyqpipe.compiler.targets import find_target
from pyqpipe.loading.onnx_input.reading import read_source
from pyqpipe.model import Model, header
from pyqpipe.samples import Batch, Samples
from pyqpipe.simulation.onnx_runtime import Reference
from pyqpipe.support.progress import waiting
from qpipe_dialect.attributes import read
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error

AGREEMENT = 50.0  # dB. Right float32 models have over 70. Below it, the nodes are compared one by one.
PASSED, FAILED, UNDECIDED, NOT_MADE = "passed", "failed", "undecided", "not made"


@dataclass(frozen=True)
class FloatCheck:
    """Does pyqpipe's float model agree with ONNX Runtime?"""

    status: str
    detail: str
    snr: float | None = None  # of the worst output
    node: str | None = None  # the first that differs

    @property
    def failed(self) -> bool:
        return self.status == FAILED

    def __str__(self) -> str:
        if self.status == NOT_MADE:
            return f"the check of the float model against ONNX Runtime was not made: {self.detail}"
        verb = {PASSED: "agrees with", FAILED: "differs from", UNDECIDED: "may differ from"}[self.status]
        return f"the float model {verb} ONNX Runtime: {self.detail}"


# A search compresses one model many times, and validation follows calibration.
_made: weakref.WeakKeyDictionary[Model, dict[bytes, FloatCheck]] = weakref.WeakKeyDictionary()


def wanted_outputs(model: Model) -> list[str]:
    """What a probe must return to serve the check."""
    names = list(model.pooled_from) or [spec.name for spec in model.signature.outputs]
    return names if model.check_float and model.source else []


def _has_changed(model: Model) -> bool:
    assert model.source
    with ir_context():
        return bool(read_source(model.source)[1] != read(model.program.module, header.SOURCE))


def _compare(model: Model, inputs: Arrays, probe: Probe | None) -> FloatCheck:
    assert model.source
    names, cpu = wanted_outputs(model), find_target("cpu")
    expected = Reference(model.source, optimized=False).run(inputs, names)
    actual = (probe or Probe(model.program, names, cpu)).run(inputs)
    snr, worst = min((output_snr(actual[name], expected[name]), name) for name in names)
    if snr >= AGREEMENT:
        return FloatCheck(PASSED, f"{snr:.1f} dB on the first sample", snr)
    if _has_changed(model):
        return FloatCheck(NOT_MADE, "its ONNX source has changed since it was loaded")
    original = Original(model.source)
    if node := original.random_node():
        return FloatCheck(NOT_MADE, f"it draws random numbers, at {node}")
    gap = f"the output {worst!r} has {snr:.1f} dB on the first sample"
    with ir_context():
        shared = original.shared_tensors([*model.program.values_by_name(), *names])
    try:
        tensors = Probe(model.program, shared, cpu).run(inputs)
        culprit = original.first_difference(inputs, tensors)
    except Error as error:
        return FloatCheck(UNDECIDED, f"{gap}, and its nodes cannot be compared: {str(error).rstrip('.')}", snr)
    if culprit:
        return FloatCheck(FAILED, f"{gap}, and the first to differ is {culprit.description}", snr, culprit.node)
    if min(output_snr(tensors[name], expected[name]) for name in names) >= AGREEMENT and not original.is_coarse:
        return FloatCheck(UNDECIDED, f"{gap}, yet it agrees when the ops are compiled apart", snr)
    return FloatCheck(PASSED, f"each node agrees on equal inputs; with the rounding errors that build up, {gap}", snr)


def check_float(model: Model, inputs: Arrays, probe: Probe | None = None) -> FloatCheck:
    """`probe` saves a compile, if the caller has one that returns the `wanted_outputs`."""
    if not model.check_float:
        return FloatCheck(NOT_MADE, "the check is turned off")
    if not model.source:
        return FloatCheck(NOT_MADE, "there is no unchanged ONNX file for ONNX Runtime to run")
    digest, made = hashlib.sha256(), _made.setdefault(model, {})
    for array in inputs.values():
        digest.update(repr(array.shape).encode() + array.tobytes())
    if (key := digest.digest()) not in made:
        try:
            with waiting("Comparing the float model with ONNX Runtime"):
                made[key] = _compare(model, inputs, probe)
        except Error as error:  # If the fault is ours, the step that needs the compiled model will say so.
            return FloatCheck(NOT_MADE, str(error).rstrip("."))
    return made[key]


def _enforce(model: Model, batch: Batch, notices: list[str], probe: Probe | None = None) -> None:
    check = check_float(model, batch.inputs, probe)
    if check.failed:
        raise Error(
            f"pyqpipe's float model differs from ONNX Runtime: {check.detail}. Export the model without that op, and "
            "report it to pyqpipe. If ONNX Runtime is the one that is wrong, add --no-check-float."
        )
    if check.status != PASSED and model.check_float and str(check) not in notices:
        notices.append(str(check))
        if check.status == UNDECIDED:
            warnings.warn(str(check), stacklevel=2)


def guard(model: Model, samples: Samples) -> None:
    """Raises on a difference. If the check cannot be made, the samples get a notice."""
    if model.check_float:
        samples.keep(1)
        _enforce(model, next(iter(samples)), samples.notices)


def guarded(model: Model, probe: Probe, batches: Iterable[Batch], notices: list[str]) -> Iterator[Batch]:
    """The same, for a caller that has a probe and reads the samples just once."""
    for number, batch in enumerate(batches):
        if not number:
            _enforce(model, batch, notices, probe)
        yield batch
