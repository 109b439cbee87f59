"""The command that times a model."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pyqpipe
from pyqpipe.commands.options import RECIPE_HELP, CalibrationPath, Json, Shapes, parse_shapes, show, show_notices
from qpipe_dialect.errors import Error


def bench(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A .mlir, an .onnx or a .vmfb file.")],
    reference: Annotated[Path | None, typer.Option(metavar="FLOAT_MODEL", help="Is timed beside it.")] = None,
    recipe: Annotated[str | None, typer.Option(help=f"Compresses MODEL, and times both. {RECIPE_HELP}")] = None,
    calibration: CalibrationPath = None,
    data: Annotated[Path | None, typer.Option(help="Samples. Their first batch is timed. By default, made up.")] = None,
    target: Annotated[str, typer.Option(help="cpu, vulkan or cuda.")] = "cpu",
    threads: Annotated[int | None, typer.Option(help="By default, one for each core.")] = None,
    seconds: Annotated[float, typer.Option(help="How long to measure.")] = 3.0,
    profile: Annotated[bool, typer.Option("--profile", help="Adds the time of each node.")] = False,
    shape: Shapes = None,
    as_json: Json = False,
) -> None:
    """Measure latency, throughput, memory and load time, with float beside compressed."""

    def opened(path: Path | None) -> Any:
        return path if path is None or path.suffix.lower() == ".vmfb" else pyqpipe.load(path, parse_shapes(shape))

    if calibration and not recipe:
        raise Error("--calibration is for a recipe. Add --recipe, or leave it out.")
    subject, original = opened(model), opened(reference)
    if recipe:
        subject, original = pyqpipe.compress(subject, recipe, calibration), original or subject
    result = pyqpipe.bench(subject, original, data, target=target, threads=threads, seconds=seconds, by_node=profile)
    show_notices(result.notices)
    show(as_json, result.to_dict(), str(result))


COMMANDS = (bench,)
