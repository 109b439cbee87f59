"""Arguments and output that several commands share."""

import json
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from qpipe_dialect.errors import Error

ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An .onnx or .mlir file, a checkpoint's folder, or hf:OWNER/NAME.")
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1x128", help="Fixes an input's dynamic dimensions.")
]
CalibrationPath = Annotated[
    Path | None,
    typer.Option("--calibration", metavar="DATA|STATS", help="Texts, images, arrays, or saved statistics."),
]
Json = Annotated[bool, typer.Option("--json", help="Prints the report as JSON.")]
CheckFloat = Annotated[bool, typer.Option(help="Compares the float model with ONNX Runtime on the first sample.")]
TargetName = Annotated[str, typer.Option(help="cpu, vulkan, cuda, or a variant such as cpu:x86-64-v3.")]
CacheType = Annotated[str | None, typer.Option(help="A language model's keys and values: float32, float16 or int8.")]
Threads = Annotated[int | None, typer.Option(help="How many threads run the model. By default, one for each core.")]
MinSnr = Annotated[
    float | None, typer.Option(metavar="DB", help="The least signal-to-noise ratio against float. By default 10.")
]
MinAgreement = Annotated[
    float | None,
    typer.Option(
        metavar="PERCENT", help="The least share of float's top-1 answers. By default 80, or 50 for each token."
    ),
]
RECIPE_HELP = "A preset, such as w8a8 or float, or a TOML file."


def output_option(metavar: str) -> Any:
    return typer.Option("--output", "-o", metavar=metavar, help="The file to write.")


def parse_shapes(texts: Iterable[str] | None) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts or ():
        found = re.fullmatch(r"(.+)=\s*([0-9]+(?:\s*[xX,]\s*[0-9]+)*)\s*", text)
        if not found:
            raise Error(f"--shape {text!r} cannot be read. Write it as NAME=1x128.")
        shape = tuple(map(int, re.findall(r"[0-9]+", found[2])))
        if shapes.setdefault(found[1], shape) != shape:
            raise Error(f"--shape gives {found[1]!r} two shapes. Keep one.")
    return shapes


def inputs_of(*paths: Path | str | None) -> list[Path]:
    """The files that an output must not replace."""
    given = [Path(path) for path in paths if path is not None]
    return given + [path.with_suffix(".safetensors") for path in given if path.suffix.lower() == ".mlir"]


def show(as_json: bool, fields: Mapping[str, Any], text: str) -> None:
    print(json.dumps(fields, indent=2) if as_json else text)


def show_notices(notices: Iterable[str]) -> None:
    for notice in notices:
        print(f"Notice: {notice}", file=sys.stderr)
