"""The commands that make files from a model: compress, compile and opt."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import pyqpipe
from pyqpipe.commands.accuracy import (
    Data,
    MaxLoss,
    MaxSize,
    MetricName,
    ReportPath,
    TargetSize,
    TargetSnr,
    check_report,
)
from pyqpipe.commands.options import (
    RECIPE_HELP,
    CacheType,
    CalibrationPath,
    CheckFloat,
    Json,
    ModelPath,
    Shapes,
    TargetName,
    inputs_of,
    output_option,
    parse_shapes,
    show,
    show_notices,
)
from pyqpipe.support.files import check_output
from qpipe_dialect.errors import Error

if TYPE_CHECKING:
    from pyqpipe.analysis.search import Choice
    from pyqpipe.model import Model
    from pyqpipe.model.summary import Summary


def _check_model_output(path: Path, protect: list[Path]) -> None:
    from pyqpipe.model.mlir_files import check_outputs
    from pyqpipe.model.model import check_suffix

    (check_outputs if check_suffix(path) == ".mlir" else check_output)(path, protect)


def check_compiled_output(path: Path, protect: list[Path]) -> None:
    check_output(path, protect)
    if path.suffix.lower() != ".vmfb":
        raise Error(f"Cannot write {path}: a compiled model's name ends in .vmfb. For .mlir or .onnx, use compress.")


def written_summary(model: "Model", files: Iterable[Path], notices: Iterable[str]) -> "Summary":
    """The size after is that of what was written."""
    summary, size = model.summary(), sum(path.stat().st_size for path in files)
    return replace(summary, bytes_after=size, notices=tuple(dict.fromkeys((*summary.notices, *notices))))


def describe_written(
    model: "Model",
    output: Path,
    notices: Iterable[str],
    extras: Sequence[Path] = (),
    choice: "Choice | None" = None,
) -> tuple[dict[str, Any], str]:
    """As JSON and as text."""
    beside = {".mlir": output.with_suffix(".safetensors"), ".onnx": output.with_name(f"{output.name}.data")}
    files = [path for path in (output, beside.get(output.suffix.lower())) if path and path.exists()]
    summary = written_summary(model, files, notices)
    names = [str(path) for path in (*files, *extras)]
    fields = {"files": names, **summary.to_dict(), **({"search": choice.to_dict()} if choice else {})}
    return fields, "\n".join(map(str, filter(None, (f"Wrote {' and '.join(names)}", summary, choice))))


def compress(
    model: ModelPath,
    output: Annotated[Path, output_option("OUT.mlir|OUT.onnx")],
    recipe: Annotated[str, typer.Option(help=RECIPE_HELP)] = "w8a8",
    calibration: CalibrationPath = None,
    shape: Shapes = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Adds no quantization to an ONNX file for its runtimes' sake.")
    ] = False,
    plan_only: Annotated[
        bool, typer.Option("--plan-only", help="Writes the plan into the IR, and stops there.")
    ] = False,
    target_snr: TargetSnr = None,
    target_size: TargetSize = None,
    data: Data = None,
    save_recipe: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Writes the recipe. A search writes OUT.recipe.toml.")
    ] = None,
    report: ReportPath = None,
    check: Annotated[bool, typer.Option(help="Tries the result on a few samples, and warns if it is ruined.")] = True,
    as_json: Json = False,
    check_float: CheckFloat = True,
    signed_weights: Annotated[
        bool, typer.Option("--signed-weights", help="Keeps an ONNX file's weights int8, for processors with VNNI.")
    ] = False,
    max_size: MaxSize = None,
    metric: MetricName = None,
    max_loss: MaxLoss = None,
) -> None:
    """Compress a model, and save it as .mlir or as ONNX. Exits with 1 if nothing meets a target."""
    from pyqpipe.analysis.analyze import describe
    from pyqpipe.calibration.statistics import is_statistics
    from pyqpipe.samples import read_samples

    is_search = any(each is not None for each in (target_snr, target_size, metric, max_loss))
    protect = inputs_of(model, recipe, calibration, data)
    _check_model_output(output, protect)
    check_report(report, protect)
    if save_recipe := save_recipe or (output.with_suffix(".recipe.toml") if is_search else None):
        check_output(save_recipe, protect)
        if save_recipe.suffix.lower() != ".toml":
            raise Error(f"Cannot write {save_recipe}: a recipe is a TOML file. End its name in .toml.")
    if plan_only and (is_search or report):
        raise Error("--plan-only stops before there is a model to measure. Leave it out.")
    if max_size and is_search:
        raise Error("--max-size chooses each weight's bits, and so does a search for a target. Leave one out.")
    if data and not (is_search or report):
        raise Error("--data is for --target-snr, --target-size and --report. Give samples with --calibration.")
    chosen, loaded, choice = (
        pyqpipe.Recipe.of(recipe),
        pyqpipe.load(model, parse_shapes(shape), check_float=check_float),
        None,
    )
    if is_search:
        try:
            choice = pyqpipe.search(
                loaded,
                chosen,
                calibration,
                target_snr=target_snr,
                target_size=target_size,
                metric=metric,
                max_loss=max_loss,
                data=data,
                suffix=output.suffix,
            )
        except pyqpipe.TargetNotMet as miss:
            if as_json:
                show(True, {"files": [], "missed": str(miss)}, "")
            print(miss, file=sys.stderr)
            raise typer.Exit(1) from None
        small, chosen = choice.model, choice.recipe
    else:
        small = pyqpipe.compress(loaded, chosen, calibration, plan_only=plan_only, check=check, max_size=max_size)
        chosen = chosen.with_cures(small.cures)
    analysis = None
    if report:
        source = data or (None if is_statistics(calibration) else calibration)
        analysis = describe(loaded, small, read_samples(source, small) if source else None)
    notices = small.save(output, exact=exact, signed_weights=signed_weights)
    if save_recipe:
        chosen.save(save_recipe)
    if report and analysis:
        analysis.save(report, f"{model.name}, {Path(recipe).name}")
    show(as_json, *describe_written(small, output, notices, [path for path in (save_recipe, report) if path], choice))


def compile(
    model: ModelPath,
    output: Annotated[Path, output_option("OUT.vmfb")],
    recipe: Annotated[
        str | None, typer.Option(help=f"{RECIPE_HELP} Without it, the model is compiled as it is.")
    ] = None,
    calibration: CalibrationPath = None,
    target: TargetName = "cpu",
    shape: Shapes = None,
    as_json: Json = False,
    check_float: CheckFloat = True,
    cache: CacheType = None,
    max_size: MaxSize = None,
) -> None:
    """Compile a model to a .vmfb, compressing it first if there is a recipe."""
    from pyqpipe.compiler.targets import find_target
    from pyqpipe.support.progress import waiting

    check_compiled_output(output, inputs_of(model, recipe, calibration))
    if calibration and not recipe:
        raise Error("--calibration is of no use without a recipe. Add --recipe w8a8.")
    if max_size and not recipe:
        raise Error("--max-size needs a recipe. Add --recipe w4a8.")
    find_target(target)
    chosen = pyqpipe.Recipe.of(recipe) if recipe else None
    loaded = pyqpipe.load(model, parse_shapes(shape), check_float=check_float)
    small = pyqpipe.compress(loaded, chosen, calibration, max_size=max_size) if chosen else loaded
    with waiting("Compiling"):
        compiled = pyqpipe.compile(small, target, cache=cache)
    compiled.save(output)
    show(as_json, *describe_written(small, output, compiled.notices))


def opt(
    model: ModelPath,
    passes: Annotated[str, typer.Option(metavar="PIPELINE", help="Such as 'fuse,layout,lower{isa=avx2}'.")] = "",
    output: Annotated[Path | None, output_option("OUT.mlir")] = None,
    shape: Shapes = None,
    recipe: Annotated[str | None, typer.Option(help=f"{RECIPE_HELP} The passes that plan need it.")] = None,
    calibration: CalibrationPath = None,
    check_float: CheckFloat = True,
) -> None:
    """Run passes on a model, and print the IR or save it."""
    from pyqpipe.loading import hand_written
    from qpipe_passes.pipeline import parse

    if output:
        _check_model_output(output, inputs_of(model, recipe, calibration))
    pipeline = parse(passes)

    def run(source: "Path | pyqpipe.Model") -> "pyqpipe.Model":
        return pyqpipe.run_passes(
            pyqpipe.load(source, parse_shapes(shape), check_float=check_float),
            pipeline,
            recipe=recipe,
            calibration=calibration,
        )

    functions = hand_written.read_functions(model) if hand_written.is_hand_written(model) else {}
    if functions and not output:
        print(*(hand_written.to_text(name, run(each)) for name, each in functions.items()), sep="\n", end="")
        return
    if len(functions) > 1:
        raise pyqpipe.Error(f"{model} has {len(functions)} functions, and -o saves one model. Leave -o out.")
    result = run(next(iter(functions.values()), model))
    show_notices(result.notices)
    if output:
        show_notices(result.save(output))
    else:
        print(result, end="")


COMMANDS = (compress, compile, opt)
