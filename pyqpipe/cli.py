"""The command line. Exit codes: 0, 1 for a failed validation or a missed target, 2 for bad input."""

import io
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from pyqpipe.commands import accuracy, build, describe, language, measure, one_step, speed, use
from pyqpipe.commands.interrupts import interruptible
from pyqpipe.commands.sample_options import with_sample_options
from qpipe_dialect.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    *one_step.COMMANDS,
    *language.COMMANDS,
    *build.COMMANDS,
    *describe.COMMANDS,
    *use.COMMANDS,
    *accuracy.COMMANDS,
    *measure.COMMANDS,
    *speed.COMMANDS,
):
    app.command()(with_sample_options(command))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"pyqpipe {version('pyqpipe')}")
        raise typer.Exit


@app.callback()
def _program(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Prints the version.")] = False,
) -> None:
    """Make a model smaller and faster, and prove that it still gives the right answers."""


def _refuse_code(arguments: list[str]) -> None:
    for path in map(Path, arguments):
        if path.suffix.lower() == ".pt2":
            raise Error(
                f"{path}: reading a .pt2 file can run code that it holds, so no command does. If you trust the file, "
                'convert it in Python: pyqpipe.load("model.pt2").save("model.onnx")'
            )


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a node's name may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "this recipe has ruined")  # the commands print it among their notices
    try:
        with interruptible():
            _refuse_code(sys.argv[1:])
            app(prog_name="pyqpipe")
    except (Error, MemoryError) as error:
        lack = "Out of memory. Free some, or make the inputs smaller with --shape."
        print(f"Error: {error if isinstance(error, Error) else lack}", file=sys.stderr)
        sys.exit(2)
