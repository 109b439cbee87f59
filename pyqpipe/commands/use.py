"""The commands that run a model: run and validate."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pyqpipe
from pyqpipe.commands.options import Json, Shapes, inputs_of, output_option, parse_shapes, show, show_notices
from pyqpipe.files import check_output


def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL.vmfb", help="A compiled model.")],
    data: Annotated[Path, typer.Option("--input", metavar="DATA", help="Samples: an .npz, an .npy or a folder.")],
    output: Annotated[Path, output_option("OUT.npz")],
    threads: Annotated[int | None, typer.Option(help="By default, one for each core.")] = None,
    as_json: Json = False,
) -> None:
    """Run a compiled model on samples, and save its outputs with the samples along the first axis."""
    from pyqpipe.output_arrays import OutputArrays
    from pyqpipe.progress import track
    from pyqpipe.samples import read_samples

    check_output(output, inputs_of(model, data))
    session = pyqpipe.Session(model, threads)
    samples, results = read_samples(data, session.signature.inputs), OutputArrays()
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
    target: Annotated[list[str] | None, typer.Option(help="By default cpu. May be given several times.")] = None,
    labels: Annotated[Path | None, typer.Option(help="A class for each sample: .npy, .npz, or text.")] = None,
    min_snr: Annotated[float | None, typer.Option(metavar="DB", help="By default 10.")] = None,
    min_agreement: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="Of top-1 answers. By default 80, or 50 for each token.")
    ] = None,
    max_accuracy_loss: Annotated[float | None, typer.Option(metavar="POINTS", help="By default 5.")] = None,
    shape: Shapes = None,
    as_json: Json = False,
) -> None:
    """Check the compiler against the simulated model, and the compression against float. Exits with 1 on failure."""
    shapes = parse_shapes(shape)
    given = {"min_snr": min_snr, "min_agreement": min_agreement, "max_accuracy_loss": max_accuracy_loss}
    thresholds: Any = {name: value for name, value in given.items() if value is not None}
    subject = model if model.suffix.lower() == ".vmfb" else pyqpipe.load(model, shapes)
    report = pyqpipe.validate(subject, pyqpipe.load(reference, shapes), data, target, labels=labels, **thresholds)
    show(as_json, report.to_dict(), str(report))
    if not report.passed:
        raise typer.Exit(1)


COMMANDS = (run, validate)
