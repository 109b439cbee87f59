"""The command line. Exit codes: 0, 1 for a failed validation, 2 for bad input."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from pyqpipe.commands import build, measure, use
from qpipe_dialect.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (*build.COMMANDS, *use.COMMANDS, *measure.COMMANDS):
    app.command()(command)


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
    try:
        app(prog_name="pyqpipe")
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
