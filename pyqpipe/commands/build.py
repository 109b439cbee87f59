"""The commands that make files from a model: compress, compile and opt."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import pyqpipe
from pyqpipe.commands.options import (
    RECIPE_HELP,
    CalibrationPath,
    Json,
    ModelPath,
    Shapes,
    inputs_of,
    output_option,
    parse_shapes,
    show,
    show_notices,
)
from pyqpipe.files import check_output
from qpipe_dialect.errors import Error

if TYPE_CHECKING:
    from pyqpipe.model import Model


def _check_model_output(path: Path, protect: list[Path]) -> None:
    from pyqpipe.mlir_files import check_outputs
    from pyqpipe.model import check_suffix

    (check_outputs if check_suffix(path) == ".mlir" else check_output)(path, protect)


def _report(model: "Model", output: Path, notices: Iterable[str], as_json: bool) -> None:
    """The size after is that of what was written."""
    beside = {".mlir": output.with_suffix(".safetensors"), ".onnx": output.with_name(f"{output.name}.data")}
    files = [path for path in (output, beside.get(output.suffix.lower())) if path and path.exists()]
    summary = model.summary()
    size, notices = sum(path.stat().st_size for path in files), tuple(dict.fromkeys((*summary.notices, *notices)))
    summary = replace(summary, bytes_after=size, notices=notices)
    names = [str(path) for path in files]
    show(as_json, {"files": names, **summary.to_dict()}, f"Wrote {' and '.join(names)}\n{summary}")


def compress(
    model: ModelPath,
    output: Annotated[Path, output_option("OUT.mlir|OUT.onnx")],
    recipe: Annotated[str, typer.Option(help=RECIPE_HELP)] = "w8a8",
    calibration: CalibrationPath = None,
    shape: Shapes = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Adds no roundings to an ONNX file for its runtimes' sake.")
    ] = False,
    plan_only: Annotated[
        bool, typer.Option("--plan-only", help="Writes the plan into the IR, and stops there.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compress a model, and save it as .mlir or as ONNX."""
    _check_model_output(output, inputs_of(model, recipe, calibration))
    chosen = pyqpipe.Recipe.of(recipe)
    small = pyqpipe.compress(pyqpipe.load(model, parse_shapes(shape)), chosen, calibration, plan_only=plan_only)
    _report(small, output, small.save(output, exact=exact), as_json)


def compile(
    model: ModelPath,
    output: Annotated[Path, output_option("OUT.vmfb")],
    recipe: Annotated[
        str | None, typer.Option(help=f"{RECIPE_HELP} Without it, the model is compiled as it is.")
    ] = None,
    calibration: CalibrationPath = None,
    target: Annotated[str, typer.Option(help="cpu for this machine, or a variant such as cpu:x86-64-v3.")] = "cpu",
    shape: Shapes = None,
    as_json: Json = False,
) -> None:
    """Compile a model to a .vmfb, compressing it first if there is a recipe."""
    from pyqpipe.progress import waiting
    from pyqpipe.targets import find_target

    check_output(output, inputs_of(model, recipe, calibration))
    if output.suffix.lower() != ".vmfb":
        raise Error(f"Cannot write {output}: a compiled model's name ends in .vmfb. For .mlir or .onnx, use compress.")
    if calibration and not recipe:
        raise Error("--calibration is of no use without a recipe. Add --recipe w8a8.")
    find_target(target)
    chosen = pyqpipe.Recipe.of(recipe) if recipe else None
    loaded = pyqpipe.load(model, parse_shapes(shape))
    small = pyqpipe.compress(loaded, chosen, calibration) if chosen else loaded
    with waiting("Compiling"):
        compiled = pyqpipe.compile(small, target)
    compiled.save(output)
    _report(small, output, compiled.notices, as_json)


def opt(
    model: ModelPath,
    passes: Annotated[str, typer.Option(metavar="PIPELINE", help="Such as 'fuse,layout,lower{isa=avx2}'.")] = "",
    output: Annotated[Path | None, output_option("OUT.mlir")] = None,
    shape: Shapes = None,
) -> None:
    """Run passes on a model, and print the IR or save it."""
    from qpipe_passes.pipeline import parse

    if output:
        _check_model_output(output, inputs_of(model))
    pipeline = parse(passes)
    result = pyqpipe.run_passes(pyqpipe.load(model, parse_shapes(shape)), pipeline)
    show_notices(result.notices)
    if output:
        show_notices(result.save(output))
    else:
        print(result, end="")


COMMANDS = (compress, compile, opt)
