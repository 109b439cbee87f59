"""Describes what programs may rely on: names, members, parameters, commands, flags, passes, presets and targets."""

import dataclasses
import inspect
import pkgutil

import typer

import pyqpipe
from pyqpipe import cli
from qpipe_passes import pipeline

# Beside `pyqpipe.__all__`: the names in the manual, and the classes that public functions return.
DOCUMENTED = {
    "pyqpipe.analysis.findings": "Analysis Layer",
    "pyqpipe.analysis.search": "Choice",
    "pyqpipe.benchmarking": "Benchmark Timing",
    "pyqpipe.cli": "main",
    "pyqpipe.inspection": "Inspection WeightInfo",
    "pyqpipe.profiling": "NodeTime",
    "pyqpipe.regions": "RegionReport",
    "pyqpipe.session": "WrongDevice",
    "pyqpipe.signature": "Signature TensorSpec",
    "pyqpipe.summary": "Skip Summary",
    "pyqpipe.testing": "assert_valid",
    "pyqpipe.validation.report": "CompilerVerdict CompressionVerdict TargetReport",
    "qpipe_dialect.reference": "evaluate",
    "qpipe_passes.base": "Pass",
    "qpipe_passes.graph": "before kind literal node_name onnx_op replace",
    "qpipe_passes.plan.options": "ActivationOptions Node",
    "qpipe_passes.program": "Program",
    "qpipe_passes.weights.options": "PruneOptions WeightOptions",
}


def _default(value):
    return repr(value) if isinstance(value, str | int | float | tuple | None) else "..."


def parameters(function):
    """Each as `name`, `name=default` or `*name=default`, where the star marks one that goes only by keyword."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    stars = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_POSITIONAL: "**"}
    stars[inspect.Parameter.VAR_KEYWORD] = "***"
    return [
        stars.get(each.kind, "") + each.name + ("" if each.default is each.empty else f"={_default(each.default)}")
        for each in listed
    ]


def members(thing):
    """The parameters of the thing itself, under "", and of each public member of a class."""
    found = {"": " ".join(parameters(thing))}
    if inspect.isclass(thing) and not issubclass(thing, Exception):
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        for name in sorted(name for name in {*dir(thing), *fields} if not name.startswith("_")):
            member = getattr(thing, name, None)
            found[name] = " ".join(parameters(member)) if inspect.isfunction(member) else ""
    return found


def commands():
    """Each argument's name, and each option's flags. A required one ends in "!"."""
    return {
        name: [flag + "!" * each.required for each in command.params for flag in (*each.opts, *each.secondary_opts)]
        for name, command in typer.main.get_command(cli.app).commands.items()
    }


def passes():
    return {name: " ".join(parameters(kind)) for name, kind in pipeline.PASSES.items()}


def describe():
    from pyqpipe.targets import NAMED

    from pyqpipe.recipe import PRESETS

    paths = [f"{getattr(pyqpipe, name).__module__}:{name}" for name in pyqpipe.__all__]
    paths += [f"{module}:{name}" for module, names in DOCUMENTED.items() for name in names.split()]
    return {
        "exported": pyqpipe.__all__,
        "names": {path: members(pkgutil.resolve_name(path)) for path in paths},
        "commands": commands(),
        "passes": passes(),
        "stages": list(pipeline.STAGES),
        "presets": list(PRESETS),
        "targets": [target.name for target in NAMED],
    }
