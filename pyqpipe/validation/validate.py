"""`validate`: runs the compiled model, its simulation and the float model on the same samples."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.compiled import Compiled
from pyqpipe.compiler import compile
from pyqpipe.loading import Source, load
from pyqpipe.model import Model
from pyqpipe.progress import track, waiting
from pyqpipe.samples import read_samples
from pyqpipe.session import Session
from pyqpipe.signature import Signature
from pyqpipe.targets import find_target
from pyqpipe.validation.metrics import Closeness
from pyqpipe.validation.onnx_runtime import Reference, simulate
from pyqpipe.validation.op_by_op import OpByOp
from pyqpipe.validation.quality import MAX_ACCURACY_LOSS, MIN_SNR, Quality, Thresholds
from pyqpipe.validation.report import CompilerVerdict, EndToEnd, Report, TargetReport
from qpipe_dialect.errors import Error

Outputs = dict[str, np.ndarray]

OP_SAMPLES = 8  # a fault in an op shows on any input, and returning every tensor is slow
END_TO_END_MARGIN = 3.0  # dB: the compiled model may have twice the simulation's noise
EXACT_ENOUGH = 60.0  # dB: above it, the noise is float rounding and says nothing about the compiler


class _Run:
    """One compiled file, and all that is measured of it."""

    def __init__(self, compiled: Compiled, ops: OpByOp | None) -> None:
        self.compiled, self.session, self.ops = compiled, Session(compiled), ops
        self.quality = Quality(compiled.signature.outputs)
        self.to_simulated = {spec.name: Closeness() for spec in compiled.signature.outputs}

    def report(self, simulation: Quality, op_samples: int, thresholds: Thresholds) -> TargetReport:
        outputs = []
        for name, closeness in self.to_simulated.items():
            compiled, simulated = self.quality.closeness[name].snr, simulation.closeness[name].snr
            passed = compiled >= min(simulated, EXACT_ENOUGH) - END_TO_END_MARGIN
            outputs.append(EndToEnd(name, closeness.snr, compiled, simulated, passed))
        compiler = CompilerVerdict(self.ops.results(), op_samples, tuple(outputs)) if self.ops else None
        return TargetReport(self.compiled.target, compiler, self.quality.verdict(thresholds))


def _check_alike(model: Signature, reference: Signature) -> None:
    for side in ("inputs", "outputs"):
        ours, theirs = ({spec.name: spec for spec in getattr(each, side)} for each in (model, reference))
        alike = ours.keys() == theirs.keys() and all(
            len(spec.shape) == len(theirs[name].shape)
            and all(
                a == b or isinstance(a, str) or isinstance(b, str)
                for a, b in zip(spec.shape, theirs[name].shape, strict=True)
            )
            for name, spec in ours.items()
        )
        if not alike:
            first, second = ("; ".join(map(str, each.values())) for each in (ours, theirs))
            raise Error(
                f"The model's {side} are {first}, but the reference's are {second}. "
                "Give the float model that it was made from."
            )


def _float_reference(reference: Model, notices: list[str]) -> Reference:
    """The user's own file where there is one, so that a fault in loading shows too."""
    if reference.original:
        try:
            return Reference(reference.original, optimized=True)
        except Error:
            notices.append(
                f"ONNX Runtime cannot load {reference.original}, so the reference is that model as pyqpipe read it"
            )
    return simulate(reference.program)


def validate(
    model: Source | Compiled,
    reference: Source,
    data: Any,
    targets: Sequence[str] | str | None = None,
    *,
    labels: Any = None,
    min_snr: float = MIN_SNR,
    min_agreement: float | None = None,
    max_accuracy_loss: float = MAX_ACCURACY_LOSS,
) -> Report:
    """Judges the compiler against the simulated model, and the compression against the float `reference`.

    `targets` defaults to this machine's CPU. A compiled model is judged against float alone.
    """
    thresholds = Thresholds(min_snr, min_agreement, max_accuracy_loss)
    names = [targets] if isinstance(targets, str) else list(targets or ())
    is_vmfb = isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".vmfb"
    subject = Compiled(model) if is_vmfb else model if isinstance(model, Compiled) else load(model)  # type: ignore[arg-type]
    if isinstance(subject, Compiled) and any(
        name not in (subject.target, subject.target.partition(":")[0]) for name in names
    ):
        raise Error(f"The model is already compiled for {subject.target}. To judge other targets, validate its .mlir.")
    for name in names:
        if isinstance(subject, Model) and not find_target(name).runs_here:
            raise Error(f"This processor cannot run {name}. Validate on one that can, or use the target cpu.")
    reference = load(reference)
    _check_alike(subject.signature, reference.signature)
    samples, notices = read_samples(data, subject.signature.inputs, labels=labels), list(subject.notices)

    with waiting("Compiling for validation"):
        float_model = _float_reference(reference, notices)
        if isinstance(subject, Compiled):
            simulation, runs = None, [_Run(subject, None)]
        else:
            simulation = simulate(subject.program)
            runs = [
                _Run(compile(subject, name), OpByOp(subject.program, find_target(name))) for name in names or ["cpu"]
            ]

    count, op_samples, simulated_quality = 0, 0, Quality(subject.signature.outputs)
    for batch in track(samples, "Validating"):

        def outputs_of(runner: Reference | Session, batch: Any = batch) -> Outputs:
            return {name: batch.unpadded(array) for name, array in runner.run(batch.inputs).items()}

        expected = outputs_of(float_model)
        simulated = outputs_of(simulation) if simulation else {}
        if simulated:
            simulated_quality.add(simulated, expected, None)
        for run in runs:
            actual = outputs_of(run.session)
            run.quality.add(actual, expected, batch.labels)
            for name, array in simulated.items():
                run.to_simulated[name].add(actual[name], array)
            if run.ops and count < OP_SAMPLES:
                run.ops.add(batch.inputs)
                op_samples = count + batch.count
        count += batch.count
    notices += [*samples.notices, *(notice for run in runs for notice in run.compiled.notices)]
    reports = tuple(run.report(simulated_quality, op_samples, thresholds) for run in runs)
    return Report(count, reports, tuple(dict.fromkeys(notices)))
