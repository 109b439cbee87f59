"""The lines with which `build` ends."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pyqpipe.model.summary import SKIP_HEADS, Summary
from pyqpipe.session.signature import Signature
from pyqpipe.session.usage import Carried
from pyqpipe.validation.report import Report


def code_for(output: Path, carried: Carried, signature: Signature) -> list[str]:
    """Python that runs the file. Its names go in as Python's own literals."""
    path, usage = repr(str(output)), carried.usage
    if carried.language and carried.tokenizer:
        prompt = '[{"role": "user", "content": "Hello"}]' if carried.language.chat_template else '"Once upon a time"'
        return [f'print("".join(pyqpipe.Generator({path}).generate({prompt}, max_tokens=64)))']
    if usage.task and (usage.images or (usage.text and carried.tokenizer)):
        inputs = '["one text", "another"]' if usage.text else '["photo.jpg"]'
        if usage.text and usage.text.pairs:
            inputs = '[("a query", "a passage")]' if len(usage.labels) == 1 else '[("one text", "another")]'
        if usage.task == "vectors":
            return [f"vectors = pyqpipe.Encoder({path}).encode({inputs})"]
        return [f"print(pyqpipe.Classifier({path}).{'scores' if len(usage.labels) == 1 else 'classify'}({inputs}))"]
    arrays = ", ".join(f"{spec.name!r}: ..." for spec in signature.inputs)
    return [f"outputs = pyqpipe.Session({path}).run({{{arrays}}})"]


def command_for(output: Path, carried: Carried) -> str:
    path, usage = shlex.quote(str(output)), carried.usage
    if carried.language and carried.tokenizer:
        return f'pyqpipe generate {path} "Hello"'
    texts = "pairs.txt" if usage.text and usage.text.pairs else "texts.txt"
    data = "photos/" if usage.images else texts if carried.tokenizer else "inputs.npz"
    return f"pyqpipe run {path} --input {data}" + " -o outputs.npz" * (usage.task not in ("classes", "tags"))


def closeness(report: Report | None, without_data: bool) -> list[str]:
    if report is None or not (verdict := report.targets[0].compression):
        return ["NOT CHECKED, " + ("since there is no --data" if without_data else "since it cannot run here")]
    return [*verdict.lines(), f"on {report.samples} samples that took no part in calibration"]


def skips(summary: Summary) -> list[str]:
    """Counts, where `compress` lists the names."""
    counts = Counter((skip.kind, skip.reason) for skip in summary.skips)
    cures = Counter(cure.name for cure in summary.cures.chosen for _ in cure.nodes) if summary.cures else Counter()
    lines = [f"Cured with {name}: {count} node{'s' * (count > 1)}" for name, count in cures.items()]
    for (kind, reason), count in counts.items():
        things = ("weight" if kind == "weight" else "node") + ("s, each" if count > 1 else ",")
        lines.append(f"{SKIP_HEADS[kind]}: {count} {things} because {reason}")
    return lines


def size(summary: Summary) -> str:
    before, after = summary.bytes_before, summary.bytes_after
    unit, name = (1e6, "MB") if after >= 1e6 else (1e3, "kB")
    return f"{after / unit:,.1f} {name}, {after / max(before, 1):.0%} of the original's {before / unit:,.1f} {name}"


def as_text(rows: Sequence[tuple[str, Sequence[str]]]) -> str:
    return "\n".join(f"  {'' if at else title:<9}{line}" for title, lines in rows for at, line in enumerate(lines))
