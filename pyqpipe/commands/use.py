"""The commands that run a model: run and validate; and targets, which tells where they can."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import pyqpipe
from pyqpipe.commands.accuracy import MaxLoss, MetricName
from pyqpipe.commands.options import (
    CheckFloat,
    Json,
    MinAgreement,
    MinSnr,
    Shapes,
    Threads,
    inputs_of,
    output_option,
    parse_shapes,
    show,
    show_notices,
)
from pyqpipe.support.files import check_output


def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL.vmfb", help="A compiled model.")],
    data: Annotated[Path, typer.Option("--input", metavar="DATA", help="Texts, images, an .npz, an .npy or a folder.")],
    output: Annotated[Path | None, output_option("OUT.npz")] = None,
    threads: Threads = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Skips the checksums of the weights.")] = False,
    as_json: Json = False,
) -> None:
    """Run a compiled model on samples, and save its outputs. Without -o, print a classifier's answers."""
    from pyqpipe.commands.answers import answers
    from pyqpipe.samples import read_samples
    from pyqpipe.samples.output_arrays import OutputArrays
    from pyqpipe.samples.progress import track

    if output:
        check_output(output, inputs_of(model, data))
    session = pyqpipe.Session(model, threads, verify=not no_verify)
    samples, results = read_samples(data, session), OutputArrays()
    if not output:
        fields, text = answers(session, samples)
        show_notices(samples.notices)
        return show(as_json, fields, text)
    for batch in track(samples, "Running"):
        results.add(batch, session.run(batch.inputs))
    shapes = results.save(output)
    show_notices([*samples.notices, *results.notices])
    listed = ", ".join(f"{name} {list(shape)}" for name, shape in list(shapes.items())[:8])
    fields = {"files": [str(output)], "samples": results.count, "outputs": shapes}
    show(as_json, fields, f"Wrote {output}: {listed}{', ...' if len(shapes) > 8 else ''}")


def validate(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A .mlir, an .onnx or a .vmfb file.")],
    reference: Annotated[Path, typer.Option(metavar="FLOAT_MODEL", help="The model before compression.")],
    data: Annotated[Path, typer.Option(help="Samples that were not used for calibration.")],
    target: Annotated[list[str] | None, typer.Option(help="cpu (the default), vulkan, cuda. May be repeated.")] = None,
    labels: Annotated[Path | None, typer.Option(help="A class for each sample: .npy, .npz, or text.")] = None,
    min_snr: MinSnr = None,
    min_agreement: MinAgreement = None,
    max_accuracy_loss: Annotated[float | None, typer.Option(metavar="POINTS", help="By default 5.")] = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="OUT.pyz", help="Writes a program that checks the files on another machine.")
    ] = None,
    must_run: Annotated[bool, typer.Option("--must-run", help="Fails if a target could only be compiled.")] = False,
    shape: Shapes = None,
    as_json: Json = False,
    check_float: CheckFloat = True,
    metric: MetricName = None,
    max_loss: MaxLoss = None,
) -> None:
    """Check the compiler against the simulated model, and the compression against float. Exits with 1 on failure."""
    shapes = parse_shapes(shape)
    given = {"min_snr": min_snr, "min_agreement": min_agreement, "max_accuracy_loss": max_accuracy_loss}
    options: Any = {name: value for name, value in given.items() if value is not None}
    subject = model if model.suffix.lower() == ".vmfb" else pyqpipe.load(model, shapes)
    report = pyqpipe.validate(
        subject,
        pyqpipe.load(reference, shapes, check_float=check_float),
        data,
        target,
        labels=labels,
        bundle=bundle,
        metric=metric,
        max_loss=max_loss,
        **options,
    )
    show(as_json, report.to_dict(), str(report))
    unchecked = not all(each.passed for each in report.targets) if must_run else not (report.passed or bundle)
    if report.failed or unchecked:
        raise typer.Exit(1)


def targets(as_json: Json = False) -> None:
    """List what can be compiled here, what can be run, and for the rest what to install."""
    from pyqpipe.compiler import ptx
    from pyqpipe.compiler.runners import place_of
    from pyqpipe.compiler.targets import BACKENDS, NAMED
    from pyqpipe.support.tables import aligned

    defaults = {api: backend.at_hand() for api, backend in BACKENDS.items()}
    places = {target.name: place_of(target) for target in (*NAMED, *defaults.values())}
    rows = [["target", "runs here"]]
    rows += [
        [name, f"on {place.device}" if place.device else f"no: {place.obstacle}"] for name, place in places.items()
    ]
    ptxas = ptx.find_ptxas()
    notes = [
        "Each of these compiles here, as do cuda:sm_XX from sm_75 on and x86 variants joined by +.",
        "cpu:portable, cuda:portable and cuda:sm_XX-portable leave out the tuned kernels.",
        "Here, " + ", ".join(f"{api} is {target.name}" for api, target in defaults.items()) + ".",
        f"CUDA code that cannot run is checked with {ptxas}." if ptxas else f"To check CUDA code: {ptx.INSTALL}",
    ]
    fields = {
        "targets": [{"name": name, **asdict(place)} for name, place in places.items()],
        "defaults": {api: target.name for api, target in defaults.items()},
        "ptxas": ptxas,
    }
    show(as_json, fields, "\n".join([*aligned(rows), "", *notes]))


COMMANDS = (run, validate, targets)
