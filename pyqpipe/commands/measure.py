"""The commands that measure a model on samples."""

from pathlib import Path
from typing import Annotated

import typer

import pyqpipe
from pyqpipe.commands.options import (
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


def calibrate(
    model: ModelPath,
    calibration: Annotated[Path, typer.Option(metavar="DATA", help="Samples: an .npz, an .npy or a folder of them.")],
    output: Annotated[Path, output_option("STATS")],
    shape: Shapes = None,
    as_json: Json = False,
) -> None:
    """Run the float model on samples, and save statistics that serve any recipe."""
    check_output(output, inputs_of(model, calibration))
    result = pyqpipe.calibrate(pyqpipe.load(model, parse_shapes(shape)), calibration)
    result.save(output)
    show_notices(result.notices)
    fields = {"files": [str(output)], "tensors": len(result.tensors), "samples": result.samples}
    show(as_json, fields, f"Wrote {output}: statistics of {len(result.tensors)} tensors on {result.samples} samples")


COMMANDS = (calibrate,)
