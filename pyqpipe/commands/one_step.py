"""The command that goes from a model's name to a proven file: build."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import pyqpipe
from pyqpipe.commands.accuracy import MaxSize
from pyqpipe.commands.options import (
    RECIPE_HELP,
    CacheType,
    CheckFloat,
    Json,
    MinAgreement,
    MinSnr,
    ModelPath,
    Shapes,
    TargetName,
    Threads,
    inputs_of,
    output_option,
    parse_shapes,
    show,
)
from pyqpipe.support.files import check_output
from qpipe_dialect.errors import Error

if TYPE_CHECKING:
    from pyqpipe.model import Model
    from pyqpipe.samples import Batch


def _step(doing: str) -> None:
    print(doing, file=sys.stderr, flush=True)


def _read_data(model: "Model", data: Any) -> tuple["Model", list["Batch"], list["Batch"], list[str]]:
    """The model, carrying the rules by which the samples were prepared; two parts of those; and notices."""
    from pyqpipe.commands.choices import MOST, hold_out
    from pyqpipe.samples import read_samples
    from pyqpipe.session.usage import Carried
    from qpipe_dialect.context import ir_context

    most = None if getattr(data, "limit", None) else MOST
    samples = read_samples(data, model, most=most)
    calibration, held_out = hold_out(model, samples, most)
    if samples.prepared and samples.prepared.carried != Carried.of(model.attached):
        with ir_context():
            model = replace(model, program=model.program.copy())
            for name, content in samples.prepared.carried.files().items():
                model.program.attach(name, content)
    return model, calibration, held_out, samples.notices


def build(
    model: ModelPath,
    output: Annotated[Path, output_option("OUT.vmfb")],
    data: Annotated[
        Path | None, typer.Option(help="Texts, images or arrays to calibrate on. Some are held out, to validate.")
    ] = None,
    recipe: Annotated[str | None, typer.Option(help=f"{RECIPE_HELP} By default it picks one.")] = None,
    max_size: MaxSize = None,
    target: TargetName = "cpu",
    cache: CacheType = None,
    min_snr: MinSnr = None,
    min_agreement: MinAgreement = None,
    shape: Shapes = None,
    threads: Threads = None,
    as_json: Json = False,
    check_float: CheckFloat = True,
) -> None:
    """Compress, compile, validate and time a model. Exits with 1, and writes nothing, if validation fails."""
    from pyqpipe.benchmarking.glance import glance, idle_cores
    from pyqpipe.commands import outcome
    from pyqpipe.commands.build import check_compiled_output, written_summary
    from pyqpipe.commands.choices import Pick, pick_recipes
    from pyqpipe.compiler.targets import find_target
    from pyqpipe.session.hardware import check_threads
    from pyqpipe.session.usage import Carried
    from pyqpipe.support.progress import waiting
    from pyqpipe.validation.quality import Thresholds
    from qpipe_passes.lower.generation import AddGeneration

    check_compiled_output(output, inputs_of(model, recipe, data))
    given = {"min_snr": min_snr, "min_agreement": min_agreement}
    limits: Any = {name: value for name, value in given.items() if value is not None}
    if limits and not data:
        raise Error("A threshold needs samples to judge the model on. Add --data.")
    if data and not Path(data).exists():
        raise Error(f"There is no {data}. Check the path.")
    find_target(target), Thresholds(**limits), check_threads(threads)  # so that they fail before the long work
    _ = recipe and pyqpipe.Recipe.of(recipe), cache and AddGeneration(cache)

    _step(f"Loading {model.as_posix()}")
    loaded = pyqpipe.load(model, parse_shapes(shape))
    loaded = replace(loaded, check_float=check_float and loaded.source is not None)
    check_output(output, loaded.sources)
    if cache and not Carried.of(loaded.attached).language:
        raise Error("Only a language model from a checkpoint has a cache. Leave --cache out.")
    loaded, calibration, held_out, notices = _read_data(loaded, data) if data else (loaded, [], [], [])
    judged = [each.inputs if each.labels is None else (each.inputs, each.labels) for each in held_out]
    picks = pick_recipes(loaded, has_samples=bool(data), has_budget=bool(max_size))
    report = None
    for pick in [Pick(recipe, "you asked for it")] if recipe else picks:
        if report is not None:
            missed = "; ".join(outcome.closeness(report, False)[:-1])
            notices.append(f"{picks[0].recipe} was tried first, and failed validation: {missed}")
        _step(f"Compressing with {pick.recipe}" + f", on {len(calibration)} samples" * bool(data))
        samples = [each.inputs for each in calibration] or None
        small = pyqpipe.compress(loaded, pick.recipe, samples, check=False, max_size=max_size)
        _step("Compiling")
        with waiting("Compiling"):
            compiled = pyqpipe.compile(small, target, cache=cache)
        if not data:
            break
        _step(f"Validating on {len(held_out)} other samples")
        # Where the reference is the source itself, this is the check of the float model too.
        reference = replace(loaded, check_float=loaded.check_float and bool(loaded.pooled_from))
        if not (report := pyqpipe.validate(compiled, reference, judged, **limits)).failed:
            break
    fields: dict[str, Any] = {"recipe": pick._asdict(), "validation": None if report is None else report.to_dict()}
    if report is not None and report.failed:
        show(as_json, {"files": [], **fields}, f"{report}\n{output} was not written.")
        raise typer.Exit(1)

    compiled.save(output)
    _step("Timing")
    idle, carried = idle_cores(), Carried.of(small.attached)
    speed = glance(compiled, loaded, [each.inputs for each in held_out], threads)
    if idle < speed.threads - 0.5:
        notices.append(
            f"only {idle:.1f} cores were idle for {speed.threads} thread(s), so the speed may be far too low"
        )
    summary = written_summary(
        small, [output], (*compiled.notices, *notices, *(() if report is None else report.notices))
    )
    code = ["import pyqpipe", *outcome.code_for(output, carried, compiled.signature)]
    rows = [
        ("Recipe", [f"{pick.recipe}, because {pick.reason}"]),
        ("Size", [outcome.size(summary)]),
        ("Speed", [str(speed)]),
        ("To float", outcome.closeness(report, not data)),
        ("Run it", [outcome.command_for(output, carried)]),
        ("Python", code),
    ]
    lines = [*outcome.skips(summary), *(f"Notice: {notice}" for notice in summary.notices), f"Wrote {output}"]
    fields |= {"files": [str(output)], **summary.to_dict(), "speed": asdict(speed), "code": "\n".join(code)}
    show(as_json, fields, "\n".join([*lines, outcome.as_text(rows)]))


COMMANDS = (build,)
