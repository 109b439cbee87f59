"""The result of `validate`: two questions, each with its own verdict."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class OpCheck:
    """`error` is in steps for codes, and otherwise a fraction of the tensor's largest magnitude."""

    node: str
    tensor: str
    is_codes: bool
    error: float
    differing: float  # the share of values that differ at all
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

    def lines(self) -> list[str]:
        failed = [check for check in self.ops if not check.passed]
        codes = [check.differing for check in self.ops if check.is_codes]
        ties = f"; at most {max(codes):.3%} of an op's codes are one step off" if codes and not failed else ""
        matching = f"{len(self.ops) - len(failed)} of {len(self.ops)}"
        lines = [f"{matching} tensors match the simulation on {self.samples} samples{ties}"]
        lines += [f"the first to diverge is {check}" for check in failed[:1]]
        for each in self.outputs:
            lines.append(
                f"{each.output}: {each.compiled_to_simulated:.1f} dB against the simulation; against float, "
                f"{each.compiled_to_float:.1f} dB compiled and {each.simulated_to_float:.1f} dB simulated"
                + ("" if each.passed else ", which is too far apart")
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

    def lines(self) -> list[str]:
        figures = [f"{self.snr:.1f} dB", f"cosine {self.cosine:.5f}"]
        if self.agreement is not None:
            figures.append(f"same top-1 on {self.agreement:.1f}%")
        if self.accuracy is not None:
            figures.append(f"accuracy {self.accuracy:.1f}% (float: {self.float_accuracy:.1f}%)")
        return [f"{self.output}: {', '.join(figures)}", *(f"{self.output}: {failure}" for failure in self.failures)]


@dataclass(frozen=True)
class CompressionVerdict:
    """What did compression cost?"""

    outputs: tuple[OutputQuality, ...]

    @property
    def passed(self) -> bool:
        return not any(output.failures for output in self.outputs)

    def lines(self) -> list[str]:
        return [line for output in self.outputs for line in output.lines()]


@dataclass(frozen=True)
class TargetReport:
    target: str
    compiler: CompilerVerdict | None  # a .vmfb has no IR to be judged against
    compression: CompressionVerdict

    @property
    def passed(self) -> bool:
        return self.compression.passed and (self.compiler is None or self.compiler.passed)

    def to_dict(self) -> dict[str, Any]:
        fields = {**asdict(self), "passed": self.passed}
        fields["compression"]["passed"] = self.compression.passed
        if self.compiler:
            fields["compiler"]["passed"] = self.compiler.passed
        return fields


@dataclass(frozen=True)
class Report:
    samples: int
    targets: tuple[TargetReport, ...]
    notices: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return all(target.passed for target in self.targets)

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        targets = [target.to_dict() for target in self.targets]
        return {"passed": self.passed, "samples": self.samples, "targets": targets, "notices": list(self.notices)}

    def __str__(self) -> str:
        lines = []
        for each in self.targets:
            lines.append(f"Target {each.target}, {self.samples} samples")
            for question, verdict in (
                ("Did the compiler do what the IR says?", each.compiler),
                ("Is the result close enough to float?", each.compression),
            ):
                word = (
                    "NOT CHECKED (validate the .mlir for that)"
                    if verdict is None
                    else "PASS"
                    if verdict.passed
                    else "FAIL"
                )
                lines += [f"  {question} {word}", *(f"    {line}" for line in (verdict.lines() if verdict else ()))]
        return "\n".join([*lines, *(f"Notice: {notice}" for notice in self.notices)])
