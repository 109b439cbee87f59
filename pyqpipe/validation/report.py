"""The result of `validate`: two questions, each with its own verdict."""

from dataclasses import asdict, dataclass
from typing import Any

from pyqpipe.calibration.float_check import FloatCheck
from pyqpipe.session.compiled import Compiled
from pyqpipe.simulation.measures import Figure
from pyqpipe.support.tables import aligned
from pyqpipe.validation.end_to_end import Limits

PASSED, FAILED, COMPILED_ONLY = "passed", "FAILED", "compiled only"


@dataclass(frozen=True)
class OpCheck:
    """`error` is in steps for codes, and otherwise a fraction of the tensor's largest magnitude."""

    node: str
    tensor: str
    is_codes: bool
    error: float
    differing: float  # the share of values that differ: codes at all, and floats by more than the tolerance
    passed: bool

    def __str__(self) -> str:
        if self.is_codes:
            return f"{self.node}: {self.differing:.2%} of its codes differ, by up to {self.error:.0f} steps"
        return f"{self.node}: its values differ by up to {self.error:.2g} of their range"


@dataclass(frozen=True)
class EndToEnd:
    """Signal-to-noise ratios of one output, in dB."""

    output: str
    compiled_to_simulated: float
    compiled_to_float: float
    simulated_to_float: float
    limits: Limits
    passed: bool


@dataclass(frozen=True)
class CompilerVerdict:
    """Did the compiler do what the IR says?"""

    ops: tuple[OpCheck, ...]
    samples: int  # on which the ops were checked
    outputs: tuple[EndToEnd, ...]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.ops) and all(check.passed for check in self.outputs)

    @property
    def first_divergence(self) -> OpCheck | None:
        return next((check for check in self.ops if not check.passed), None)

    def lines(self) -> list[str]:
        failed = [check for check in self.ops if not check.passed]
        codes = [check.differing for check in self.ops if check.is_codes]
        ties = f"; at most {max(codes):.3%} of an op's codes differ" if codes and not failed else ""
        matching = f"{len(self.ops) - len(failed)} of {len(self.ops)}"
        lines = [f"{matching} tensors match the simulation on {self.samples} samples{ties}"]
        lines += [f"the first to diverge is {check}" for check in failed[:1]]
        if not failed and not self.passed:
            lines.append("no op diverges by itself, so the fault shows only where IREE fuses ops")
        for each in self.outputs:
            lines.append(
                f"{each.output}: {each.compiled_to_simulated:.1f} dB against the simulation; against float, "
                f"{each.compiled_to_float:.1f} dB compiled and {each.simulated_to_float:.1f} dB simulated"
                + (
                    ""
                    if each.passed
                    else f", but {each.limits.to_simulated:.1f} dB against the simulation and "
                    f"{each.limits.to_float:.1f} dB against float are needed"
                )
            )
        return lines


@dataclass(frozen=True)
class OutputQuality:
    """Agreement and accuracies are percentages."""

    output: str
    snr: float
    cosine: float
    agreement: float | None
    accuracy: float | None
    float_accuracy: float | None
    failures: tuple[str, ...]
    kl_divergence: float | None = None  # of a language model's predictions, in nats for each token
    perplexity: float | None = None
    float_perplexity: float | None = None
    is_one_number: bool = False  # for each sample, whose cosine then tells only its sign

    def lines(self) -> list[str]:
        figures = [f"{self.snr:.1f} dB"]
        if not self.is_one_number:
            figures.append(f"cosine {self.cosine:.5f}")
        if self.agreement is not None:
            figures.append(f"same top-1 on {self.agreement:.1f}%")
        if self.kl_divergence is not None:
            figures.append(f"KL divergence {self.kl_divergence:.4f}")
        if self.perplexity is not None:
            figures.append(f"perplexity {self.perplexity:.2f} (float: {self.float_perplexity:.2f})")
        if self.accuracy is not None:
            figures.append(f"accuracy {self.accuracy:.1f}% (float: {self.float_accuracy:.1f}%)")
        return [f"{self.output}: {', '.join(figures)}", *(f"{self.output}: {failure}" for failure in self.failures)]


@dataclass(frozen=True)
class CompressionVerdict:
    """What did compression cost?"""

    outputs: tuple[OutputQuality, ...]
    measures: tuple[Figure, ...] = ()  # in the task's own terms
    failures: tuple[str, ...] = ()  # of those

    @property
    def passed(self) -> bool:
        return not self.failures and not any(output.failures for output in self.outputs)

    def lines(self) -> list[str]:
        return [*(line for output in self.outputs for line in output.lines()), *map(str, self.measures), *self.failures]


@dataclass(frozen=True)
class TargetReport:
    target: str
    compiler: CompilerVerdict | None = None  # a .vmfb has no IR to be judged against
    compression: CompressionVerdict | None = None  # none if it did not run
    device: str | None = None  # that it ran on
    remark: str | None = None  # why it did not run, and what was checked instead

    @property
    def status(self) -> str:
        if self.compression is None:
            return COMPILED_ONLY
        return PASSED if self.compression.passed and (self.compiler is None or self.compiler.passed) else FAILED

    @property
    def passed(self) -> bool:
        return self.status == PASSED

    def to_dict(self) -> dict[str, Any]:
        fields = {**asdict(self), "status": self.status.lower(), "passed": self.passed}
        for name in ("compiler", "compression"):
            if fields[name]:
                fields[name]["passed"] = getattr(self, name).passed
        return fields

    def lines(self) -> list[str]:
        if self.compression is None:
            return [f"Target {self.target}: compiled only, since {self.remark}"]
        lines = [f"Target {self.target}, on {self.device}"]
        for question, verdict in (
            ("Did the compiler do what the IR says?", self.compiler),
            ("Is the result close enough to float?", self.compression),
        ):
            if verdict is None:
                lines.append(f"  {question} NOT CHECKED (validate the .mlir for that)")
            else:
                lines.append(f"  {question} {'PASS' if verdict.passed else 'FAIL'}")
                lines += [f"    {line}" for line in verdict.lines()]
        return lines


@dataclass(frozen=True)
class Agreement:
    """Of two targets on one output, in dB."""

    targets: tuple[str, str]
    output: str
    snr: float
    least: float

    @property
    def passed(self) -> bool:
        return self.snr >= self.least

    def __str__(self) -> str:
        figures = f"{self.snr:.1f} dB, and {self.least:.1f} dB are needed"
        return f"{' and '.join(self.targets)} disagree on {self.output}: {figures}"


@dataclass(frozen=True)
class Report:
    """The result of `validate`. It prints as text, and is true if it has `passed`."""

    samples: int
    targets: tuple[TargetReport, ...]
    agreements: tuple[Agreement, ...] = ()
    notices: tuple[str, ...] = ()
    compiled: tuple[Compiled, ...] = ()  # the very files that were judged, one for each target
    float_check: FloatCheck | None = None  # None if nothing ran

    @property
    def failed(self) -> bool:
        if self.float_check and self.float_check.failed:
            return True
        return any(each.status == FAILED for each in self.targets) or not all(each.passed for each in self.agreements)

    @property
    def passed(self) -> bool:
        """Something ran, and all that ran is right. This says nothing of a target that was only compiled."""
        return not self.failed and any(target.passed for target in self.targets)

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "samples": self.samples,
            "float_check": asdict(self.float_check) if self.float_check else None,
            "targets": [target.to_dict() for target in self.targets],
            "agreements": [{**asdict(each), "passed": each.passed} for each in self.agreements],
            "notices": list(self.notices),
        }

    def _table(self) -> list[str]:
        """Each figure is that of the worst output."""
        ran = [each.target for each in self.targets if each.compression]
        rows = [["dB against", "float", "simulated", *ran, "result"]]
        for each in self.targets:
            figures = [
                [output.snr for output in each.compression.outputs] if each.compression else [],
                [output.compiled_to_simulated for output in each.compiler.outputs] if each.compiler else [],
                *([pair.snr for pair in self.agreements if {*pair.targets} == {each.target, other}] for other in ran),
            ]
            disagrees = any(each.target in pair.targets and not pair.passed for pair in self.agreements)
            status = "disagrees" if disagrees and each.passed else each.status
            rows.append([each.target, *(f"{min(snrs):.1f}" if snrs else "-" for snrs in figures), status])
        return aligned(rows)

    def __str__(self) -> str:
        lines = [line for each in self.targets for line in each.lines()]
        if self.float_check:
            lines.append(str(self.float_check).replace("the", "The", 1))
        if len(self.targets) > 1:
            lines += ["", *self._table(), *(str(each) for each in self.agreements if not each.passed)]
        ran = ", ".join(each.target for each in self.targets if each.compression)
        verdict = f"{'FAILED' if self.failed else 'Passed'} on {self.samples} samples, run on {ran}."
        return "\n".join(
            [*lines, *(f"Notice: {notice}" for notice in self.notices), verdict if ran else "Nothing ran."]
        )
