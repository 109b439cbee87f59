"""The commands that measure a model on samples."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

import pyqpipe
from pyqpipe.commands.options import (
    CheckFloat,
    Json,
    ModelPath,
    Shapes,
    inputs_of,
    output_option,
    parse_shapes,
    show,
    show_notices,
)
from pyqpipe.support.files import check_output, writing


def calibrate(
    model: ModelPath,
    calibration: Annotated[
        list[Path],
        typer.Option(metavar="DATA|STATS", help="Texts, images, arrays or statistics. Repeat it to merge."),
    ],
    output: Annotated[Path, output_option("STATS")],
    shape: Shapes = None,
    as_json: Json = False,
    check_float: CheckFloat = True,
) -> None:
    """Run the float model on samples, and save statistics that serve any recipe."""
    from pyqpipe.calibration.statistics import Calibration, gather_statistics, open_calibration

    check_output(output, inputs_of(model, *calibration))
    loaded = pyqpipe.load(model, parse_shapes(shape), check_float=check_float)
    opened = filter(None, (open_calibration(loaded, source) for source in calibration))
    first, *others = (each if isinstance(each, Calibration) else gather_statistics(loaded, each) for each in opened)
    result = first.merge(*others)
    result.save(output)
    show_notices(result.notices)
    fields = {"files": [str(output)], "tensors": len(result.tensors), "samples": result.samples}
    show(as_json, fields, f"Wrote {output}: statistics of {len(result.tensors)} tensors on {result.samples} samples")


def recalibrate(
    model: ModelPath,
    calibration: Annotated[Path, typer.Option(metavar="DATA", help="Texts, images or arrays.")],
    output: Annotated[Path, output_option("OUT.mlir|OUT.onnx")],
    refresh: Annotated[bool, typer.Option("--refresh", help="Also sets the scales from the new ranges.")] = False,
    ranges: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Also writes the ranges as JSON.")] = None,
    shape: Shapes = None,
    as_json: Json = False,
) -> None:
    """Run a quantized model on samples, and record the range of each channel of each quantized contraction."""
    from pyqpipe.calibration.recalibration import channel_ranges, recalibrate
    from pyqpipe.model.model import check_suffix

    protected = inputs_of(model, calibration)
    check_suffix(output)
    check_output(output, protected)
    if ranges:
        check_output(ranges, [*protected, *inputs_of(output)])
    result = recalibrate(pyqpipe.load(model, parse_shapes(shape)), calibration, refresh=refresh)
    recorded = channel_ranges(result)
    show_notices([*result.notices, *result.save(output)])
    if ranges:
        save_ranges(recorded, ranges)
    files = [str(path) for path in (output, ranges) if path]
    show(
        as_json,
        {"files": files, "nodes": len(recorded)},
        f"Wrote {' and '.join(files)}: ranges of {len(recorded)} nodes",
    )


def save_ranges(nodes: Mapping[str, object], path: Path) -> None:
    with writing(path) as (temporary,):
        temporary.write_text(json.dumps({"format": 1, "nodes": nodes}, indent=2), "utf-8")


COMMANDS = (calibrate, recalibrate)
