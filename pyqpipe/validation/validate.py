"""`validate`: runs the compiled model, its simulation and the float model on the same samples."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyqpipe.calibration.float_check import FloatCheck, check_float
from pyqpipe.compiler import compile
from pyqpipe.compiler.building import target_for
from pyqpipe.compiler.runners import Runner, place_of, start
from pyqpipe.compiler.targets import Target, backend_of, find_target
from pyqpipe.loading import Source, load, load_or_open
from pyqpipe.model import Model
from pyqpipe.samples import Batch, Samples, read_samples
from pyqpipe.samples.progress import track
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.signature import Signature
from pyqpipe.simulation.measures import Metric
from pyqpipe.simulation.metrics import MIN_SNR, Comparison
from pyqpipe.simulation.onnx_runtime import Reference, simulate
from pyqpipe.support.files import StrPath
from pyqpipe.support.progress import waiting
from pyqpipe.validation import end_to_end
from pyqpipe.validation.bundle import Bundle
from pyqpipe.validation.end_to_end import Limits
from pyqpipe.validation.op_by_op import Cuts, OpByOp
from pyqpipe.validation.quality import MAX_ACCURACY_LOSS, Quality, Thresholds
from pyqpipe.validation.report import Agreement, CompilerVerdict, EndToEnd, Report, TargetReport
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_dialect.ops import DynamicQuantize, Quantize, RoundBlocks
from qpipe_dialect.tensors import dtype_of, is_tensor
from qpipe_passes.graph import is_constant
from qpipe_passes.onnx_ops import DynamicQuantizeLinear, QuantizeLinear

Outputs = dict[str, np.ndarray]

OP_SAMPLES = 8  # a fault in an op shows on any input, and returning every tensor is slow
_QUANTIZES = Quantize | DynamicQuantize | RoundBlocks | QuantizeLinear | DynamicQuantizeLinear


class _Run:
    """One compiled file that runs here, and all that is measured of it."""

    def __init__(self, compiled: Compiled, device: str, ops: OpByOp | None, metric: Metric | None) -> None:
        self.target, self.device, self.runner, self.ops = compiled.target, device, start(compiled), ops
        self.quality, self.to_simulated = Quality(compiled.signature, metric), Comparison()
        self.op_samples = 0

    def add(self, batch: Batch, expected: Outputs, simulated: Outputs) -> Outputs:
        actual = _outputs(self.runner, batch)
        self.quality.add(actual, expected, batch)
        if self.ops:
            self.to_simulated.add(actual, simulated)
            if self.op_samples < OP_SAMPLES:
                self.ops.add(batch.inputs)
                self.op_samples += batch.count
        return actual

    def report(self, simulation: Comparison, limits: dict[str, Limits], thresholds: Thresholds) -> TargetReport:
        outputs = []
        for name, least in limits.items():
            to_simulated, to_float = self.to_simulated.outputs[name].snr, self.quality.closeness[name].snr
            passed = to_simulated >= least.to_simulated and to_float >= least.to_float
            outputs.append(EndToEnd(name, to_simulated, to_float, simulation.outputs[name].snr, least, passed))
        compiler = CompilerVerdict(self.ops.results(), self.op_samples, tuple(outputs)) if self.ops else None
        return TargetReport(self.target, compiler, self.quality.verdict(thresholds), self.device)


def _outputs(runner: Reference | Runner, batch: Batch) -> Outputs:
    return {name: batch.unpadded(array) for name, array in runner.run(batch.inputs).items()}


def _rounds(model: Model) -> bool:
    """Whether it rounds values that are computed at run time: to codes, or to float16."""
    with ir_context():
        return any(
            isinstance(op, _QUANTIZES) or (dtype_of(result) == np.float16 and not is_constant(result))
            for op in model.program.all_ops()
            for result in op.results
            if is_tensor(result)
        )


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
    if reference.source and not reference.pooled_from:
        try:
            return Reference(reference.source, optimized=True)
        except Error:
            source = reference.original or "the float model"
            notices.append(f"ONNX Runtime cannot load {source}, so the reference is that model as pyqpipe read it")
    return simulate(reference.program)


def _choose(subject: Model | Compiled, names: Sequence[str]) -> list[Target]:
    if isinstance(subject, Model):
        return list(
            {target.name: target for name in names or ["cpu"] for target in [target_for(subject, name)]}.values()
        )
    own = find_target(subject.target)
    if any(name.lower() != own.api and find_target(name).name != own.name for name in names):
        raise Error(f"The model is already compiled for {subject.target}. To judge other targets, validate its .mlir.")
    return [own]


class _Validation:
    def __init__(
        self, subject: Model | Compiled, reference: Model, targets: Sequence[Target], metric: Metric | None
    ) -> None:
        self.notices = list(subject.notices)
        self.float_model = _float_reference(reference, self.notices)
        self.simulation = simulate(subject.program) if isinstance(subject, Model) else None
        self.rounds = {"model_rounds": isinstance(subject, Model) and _rounds(subject)}
        self.rounds["reference_rounds"] = _rounds(reference)
        if self.simulation and self.rounds["reference_rounds"]:
            self.notices.append("the reference rounds its activations too, so the end-to-end limits are loose")
        self.files = [subject if isinstance(subject, Compiled) else compile(subject, target) for target in targets]
        self.notices += [notice for compiled in self.files for notice in compiled.notices]
        self.runs: list[_Run] = []
        self.reports: dict[str, TargetReport] = {}
        cuts = None
        for target, compiled in zip(targets, self.files, strict=True):
            place = place_of(target)
            if place.device:
                cuts = cuts or (Cuts(subject.program) if isinstance(subject, Model) else None)
                self.runs.append(_Run(compiled, place.device, OpByOp(cuts, target) if cuts else None, metric))
            else:
                checked = backend_of(target).check_without_device(compiled)
                remark = f"{place.obstacle} ({checked})" if checked else str(place.obstacle)
                self.reports[target.name] = TargetReport(target.name, remark=remark)
        self.simulated_to_float = Comparison()
        names = [run.target for run in self.runs]
        self.pairs = {pair: Comparison() for pair in itertools.combinations(names, 2)}
        self.count, self.reference = 0, reference
        self.float_check: FloatCheck | None = None

    def measure(self, samples: Samples, bundle: Bundle | None) -> None:
        for batch in track(samples, "Validating"):
            if not self.runs and (bundle is None or bundle.is_full):
                break
            self.float_check = self.float_check or check_float(self.reference, batch.inputs)
            expected = _outputs(self.float_model, batch)
            simulated = _outputs(self.simulation, batch) if self.simulation else {}
            if simulated:
                self.simulated_to_float.add(simulated, expected)
            actual = {run.target: run.add(batch, expected, simulated) for run in self.runs}
            for (first, second), comparison in self.pairs.items():
                comparison.add(actual[second], actual[first])
            if bundle and not bundle.is_full:
                bundle.add(batch, expected, simulated)
            self.count += batch.count
        self.notices += samples.notices

    def limits(self, simulated_to_float: float) -> Limits:
        return end_to_end.limits(simulated_to_float, **self.rounds)

    def report(self, thresholds: Thresholds) -> Report:
        limits = {name: self.limits(closeness.snr) for name, closeness in self.simulated_to_float.outputs.items()}
        reports = self.reports | {
            run.target: run.report(self.simulated_to_float, limits, thresholds) for run in self.runs
        }
        agreements = tuple(
            Agreement(pair, name, closeness.snr, limits[name].to_simulated)
            for pair, comparison in self.pairs.items()
            for name, closeness in comparison.outputs.items()
        )
        ordered = tuple(reports[compiled.target] for compiled in self.files)
        notices = tuple(dict.fromkeys(self.notices))
        return Report(self.count, ordered, agreements, notices, tuple(self.files), self.float_check)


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
    bundle: StrPath | None = None,
    metric: Metric | None = None,
    max_loss: float | None = None,
) -> Report:
    """Judges the compiler against the simulated model, and the compression against the float `reference`.

    `targets` defaults to this machine's CPU. One that cannot run here is only compiled. A compiled model is judged
    against float alone. `bundle` is a `.pyz` file to write, which checks the compiled files on another machine.
    `metric` is the name of a task's measure, or a function of the outputs and the labels of which more is better. It
    may be worse than the float model's by `max_loss`.
    """
    thresholds = Thresholds(min_snr, min_agreement, max_accuracy_loss, metric, max_loss)
    writer = None if bundle is None else Bundle(bundle)
    subject = load_or_open(model)
    chosen = _choose(subject, [targets] if isinstance(targets, str) else list(targets or ()))
    reference = load(reference)
    _check_alike(subject.signature, reference.signature)
    samples = read_samples(data, subject, labels=labels, like=reference)
    with waiting("Compiling for validation"):
        validation = _Validation(subject, reference, chosen, metric)
    validation.measure(samples, writer)
    if any(run.quality.ignored_labels for run in validation.runs):
        misfit = "output holds a class, or scores of classes, for each label"
        if labels is not None:
            raise Error(f"No {misfit}. Validate without labels.")
        validation.notices.append(f"the labels that came with the samples are ignored: no {misfit}")
    if writer:
        writer.save(validation.files, validation.limits, min_snr)
        validation.notices.append(f"wrote {bundle}. Check it where the device is, with: python {writer.path.name}")
    return validation.report(thresholds)
