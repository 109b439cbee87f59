import threading
import tomllib
from pathlib import Path
from unittest import mock

from pyqpipe.support import progress
from pyqpipe.support.extras import PACKAGES


def test_a_log_gets_plain_lines_of_the_innermost_work(monkeypatch):
    lines, has_line = [], threading.Event()

    def write(text):
        if "3 of 8" in text:
            lines.append(text)
            has_line.set()

    monkeypatch.setattr(progress, "SECONDS", 0.01)
    monkeypatch.setattr(progress, "_under_way", [])
    monkeypatch.setattr("sys.stderr", mock.Mock(write=write, isatty=lambda: False, encoding="utf-8"))
    with progress.waiting("Compressing"), progress.count_up("Calibrating", 8) as advance:
        advance(3)
        assert has_line.wait(30)
    assert lines[0].startswith("Calibrating: 3 of 8 (") and not progress._under_way


def test_messages_name_the_packages_of_each_extra():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8"))["project"]
    assert {name: project["optional-dependencies"][name] for name in PACKAGES} == PACKAGES
