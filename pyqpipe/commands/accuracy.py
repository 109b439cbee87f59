"""The command that shows where accuracy goes, and the options of `compress` that keep it."""

from pathlib import Path
from typing import Annotated

import typer

import pyqpipe
from pyqpipe.commands.options import (
    RECIPE_HELP,
    CalibrationPath,
    CheckFloat,
    Json,
    ModelPath,
    Shapes,
    inputs_of,
    parse_shapes,
    show,
)
from pyqpipe.support.files import check_output
from qpipe_dialect.errors import Error

ReportPath = Annotated[
    Path | None, typer.Option(metavar="FILE.html", help="Writes a page with each layer's size and error.")
]
Data = Annotated[Path | None, typer.Option(help="Samples to measure on. By default, calibration samples.")]
TargetSnr = Annotated[
    float | None, typer.Option(metavar="DB", help="Finds the cheapest mix of precisions that reaches this SNR.")
]
TargetSize = Annotated[
    str | None, typer.Option(metavar="20MB|25%", help="Finds the most exact mix of precisions that fits.")
]
MetricName = Annotated[
    str | None, typer.Option(metavar="characters|words|boxes|neighbours", help="The task's own measure.")
]
MaxLoss = Annotated[
    float | None, typer.Option(metavar="POINTS", help="By how much --metric may be worse than the float model's.")
]
MaxSize = Annotated[
    str | None,
    typer.Option(metavar="92MB", help="For w4a8: gives each weight the bits that best fill this .vmfb size."),
]


def check_report(path: Path | None, protect: list[Path]) -> None:
    if path:
        check_output(path, protect)
        if path.suffix.lower() not in (".html", ".htm"):
            raise Error(f"Cannot write {path}: a report is a web page. End its name in .html.")


def analyze(
    model: ModelPath,
    recipe: Annotated[str | None, typer.Option(help=f"{RECIPE_HELP} By default w8a8.")] = None,
    calibration: CalibrationPath = None,
    data: Data = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="FLOAT_MODEL", help="If MODEL is compressed already: what it was made from.")
    ] = None,
    samples: Annotated[int | None, typer.Option(help="How many to measure on. By default 4 to 32.")] = None,
    report: ReportPath = None,
    shape: Shapes = None,
    as_json: Json = False,
    check_float: CheckFloat = True,
) -> None:
    """Rank the layers by the error that compression gives them."""
    check_report(report, inputs_of(model, recipe, calibration, data, reference))
    shapes = parse_shapes(shape)
    original = pyqpipe.load(reference, shapes) if reference else None
    result = pyqpipe.analyze(
        pyqpipe.load(model, shapes, check_float=check_float),
        recipe,
        calibration,
        data=data,
        reference=original,
        samples=samples,
    )
    if report:
        result.save(report, model.name)
    show(as_json, result.to_dict(), f"{result}\nWrote {report}" if report else str(result))


COMMANDS = (analyze,)
