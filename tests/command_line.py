"""Runs the command line in this process, which saves a second of imports for each command."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

from pyqpipe import cli


class Result(NamedTuple):
    code: int
    out: str
    err: str


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["pyqpipe", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as end:
            return Result(end.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")
