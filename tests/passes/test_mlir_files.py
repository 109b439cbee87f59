"""Runs the RUN lines of the `.mlir` files in the folders here, as a shell would but in this process."""

import re
import shlex
from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

from command_line import command
from qpipe_passes import pipeline

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("*/*.mlir"))


def run_lines(path):
    """The arguments of `pyqpipe` and of `filecheck` in each. `%s` is the file, and `%S` its folder."""
    for line in re.findall(r"^// RUN: (.*)", path.read_text(), re.MULTILINE):
        words = [word.replace("%s", str(path)).replace("%S", str(path.parent)) for word in shlex.split(line)]
        pipe = words.index("|")
        assert (words[0], words[pipe + 1]) == ("pyqpipe", "filecheck")
        yield words[1:pipe], words[pipe + 1 :]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.relative_to(HERE).as_posix())
def test_file(path, tmp_path):
    assert path.read_text().startswith("// RUN: ")
    for arguments, check in run_lines(path):
        result = command(*arguments)
        assert result.code == 0, result.err
        (output := tmp_path / "output.mlir").write_text(result.out)
        assert Matcher.from_opts(parse_argv_options([*check, "--input-file", str(output)])).run() == 0, result.out


@pytest.mark.parametrize("name", pipeline.PASSES)
def test_each_pass_has_a_file_that_runs_it(name):
    (path,) = (path for path in FILES if path.stem == name)
    pipelines = [arguments[arguments.index("--passes") + 1] for arguments, _ in run_lines(path)]
    assert any(step.name == name for text in pipelines for step in pipeline.parse(text))
