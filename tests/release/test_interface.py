"""Programs that were written against a release keep working."""

import json
import pkgutil
from pathlib import Path

import pytest

import pyqpipe
from pyqpipe.compiler.targets import find_target
from qpipe_passes import pipeline
from release import interface

RELEASES = {path.parent.name: json.loads(path.read_bytes()) for path in Path(__file__).parent.glob("*/interface.json")}
pytestmark = pytest.mark.parametrize("released", RELEASES.values(), ids=RELEASES)


def accepts_old_calls(old, new):
    """Positions and defaults stay, and whatever is new has a default."""
    old, new = old.split(), new.split()
    positional = [each for each in old if not each.startswith("*")]
    bare = [each.partition("=")[0] for each in new]
    kept = all(each in new or each in bare for each in old)
    in_order = bare[: len(positional)] == [each.partition("=")[0] for each in positional]
    return kept and in_order and all("=" in each or each in old for each in new)


def test_names_import_from_their_modules_and_take_the_same_arguments(released):
    for path, members in released["names"].items():
        now = interface.members(pkgutil.resolve_name(path))
        for member, old in members.items():
            assert member in now, f"{path}.{member}"
            assert accepts_old_calls(old, now[member]), f"{path}.{member}: {old} -> {now[member]}"


def test_exported_names_are_those_of_their_modules(released):
    homes = {path.partition(":")[2]: path for path in released["names"]}
    for name in released["exported"]:
        assert name in pyqpipe.__all__
        assert getattr(pyqpipe, name) is pkgutil.resolve_name(homes[name])


def test_commands_keep_their_flags(released):
    now = interface.commands()
    for name, flags in released["commands"].items():
        assert {flag.rstrip("!") for flag in flags} <= {flag.rstrip("!") for flag in now[name]}, name
        assert {flag for flag in now[name] if flag.endswith("!")} <= set(flags), name


def test_passes_presets_and_targets_keep_their_names(released):
    now = interface.passes()
    for name, options in released["passes"].items():
        assert accepts_old_calls(options, now[name]), name
    assert all(pipeline.parse(stage) for stage in released["stages"])
    assert [pyqpipe.Recipe(preset).base for preset in released["presets"]] == released["presets"]
    assert [find_target(target).name for target in released["targets"]] == released["targets"]
