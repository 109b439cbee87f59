"""The command line. Exit codes: 0, 1 for a failed validation or a missed target, 2 for bad input."""

import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from pyqpipe.commands import accuracy, build, describe, measure, speed, use
from pyqpipe.commands.sample_options import with_sample_options
from qpipe_dialect.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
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
        print(f"pyqpipe {version('pyqpipe')}")
        raise typer.Exit


@app.callback()
def _program(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Prints the version.")] = False,
) -> None:
    """Make a model smaller and faster, and prove that it still gives the right answers."""


def main() -> None:
    warnings.filterwarnings("ignore", "this recipe has ruined")  # the commands print it among their notices
    try:
        app(prog_name="pyqpipe")
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
