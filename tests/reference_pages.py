"""Writes docs/reference/ from the code. `make reference` runs it, and test_manual.py checks that it has been run."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import typer

import pyqpipe
from pyqpipe import cli
from pyqpipe.commands.sample_options import OPTIONS
from pyqpipe.recipe import PRESETS
from pyqpipe.recipe.tables import SECTIONS, hints_of
from qpipe_dialect import ops, weight_ops
from qpipe_dialect.base import Op, OptionalAttribute

FOLDER = Path(__file__).parents[1] / "docs/reference"
# Members that serve only pyqpipe itself.
INNER = {"DeviceArray." + name for name in ("view", "upload", "empty", "borrow")} | {"Recipe.check"}


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines)


def prose(thing):
    """Its own docstring, and not one that it inherits or that `dataclass` makes up."""
    text = inspect.cleandoc((vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__) or "")
    return "" if text.startswith(f"{getattr(thing, '__name__', '')}(") else text


def comments(kind):
    """The comment after each field of a class, or above it."""
    found = re.findall(r"^((?:    # .*\n)*)    (\w+): .*?(?:  # (.*))?$", inspect.getsource(kind), re.MULTILINE)
    return {name: " ".join(above.replace("    # ", "").split()) or after for above, name, after in found}


def call(name, function):
    """Without annotations, whose spelling depends on Python's version."""
    listed = (each for each in inspect.signature(function).parameters.values() if each.name != "self")
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in listed])}"


def _members(kind):
    for name, member in vars(kind).items():
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        is_public = not name.startswith("_") and not name.endswith("_for") and name != "prepare"
        if is_public and inspect.isfunction(function) and f"{kind.__name__}.{name}" not in INNER:
            yield f"- `{name if isinstance(member, property) else call(name, function)}`", prose(function)


def api():
    """Everything here is `pyqpipe.NAME`. What a user can mend raises `pyqpipe.Error`."""
    for name in sorted(pyqpipe.__all__, key=str.lower):
        thing = getattr(pyqpipe, name)
        is_result = name in ("Calibration", "DeviceArray", "Error", "Model", "Report", "TargetNotMet")
        yield from (f"## {name}", "" if is_result else f"`{call(name, thing)}`", prose(thing))
        if inspect.isclass(thing):
            fields = comments(thing) if dataclasses.is_dataclass(thing) and name != "Model" else {}
            listed = [*((f"- `{field}`", text) for field, text in fields.items() if text), *_members(thing)]
            yield "\n".join(f"{head}: {' '.join(text.split())}" if text else head for head, text in listed)


def _option_rows(parameters):
    for each in parameters:
        flags = ", ".join((*each.opts, *each.secondary_opts)) if each.param_type_name == "option" else ""
        default = "needed" if each.required else "" if each.default in (None, False, "") else f"`{each.default}`"
        yield f"`{' '.join(filter(None, (flags, each.metavar))) or each.name.upper()}`", default, each.help or ""


def commands():
    """The exit code is 0, 1 for a failed validation or a missed target, or 2 for bad input."""
    shared = {}
    for name, command in typer.main.get_command(cli.app).commands.items():
        takes_samples = OPTIONS.keys() <= {each.name for each in command.params}
        own = [each for each in command.params if not (takes_samples and each.name in OPTIONS)]
        shared |= {each.name: each for each in command.params if each not in own}
        yield f"## pyqpipe {name}"
        yield (
            inspect.cleandoc(command.help)
            + " It also takes the [options for samples](#options-for-samples)." * takes_samples
        )
        yield table(("Argument", "Default", "Meaning"), _option_rows(own))
    yield from ("## Options for samples", table(("Option", "Default", "Meaning"), _option_rows(shared.values())))


def _word(value):
    return f"`{str(value).lower()}`"


def _values(hint):
    hint = typing.get_args(hint)[0] if type(None) in typing.get_args(hint) else hint
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return ", ".join(map(_word, parts))
    if origin is typing.Annotated:
        return f"{parts[1]:g} or more" if parts[2] >= 2**31 else f"{parts[1]:g} to {parts[2]:g}"
    return "`true`, `false`" if hint is bool else "a function, in Python only"


def recipes():
    """[Recipes](../recipes.md) says how these combine. A key with no default is chosen by the plan."""
    for section, (kind, _) in SECTIONS.items():
        notes, defaults = comments(kind), kind()
        rows = [
            (f"`{key}`", _values(hint), "" if (value := getattr(defaults, key)) is None else _word(value), notes[key])
            for key, hint in hints_of(section).items()
        ]
        yield from (f"## [{section}]", table(("Key", "Values", "Default", "Meaning"), rows))

    def changes(options):
        defaults = dataclasses.asdict(type(options)())
        changed = {key: value for key, value in dataclasses.asdict(options).items() if value != defaults[key]}
        return ", ".join(_word(f"{key} = {value}") for key, value in changed.items())

    rows = ((f"`{name}`", *map(changes, sections)) for name, sections in PRESETS.items())
    yield from ("## Presets", table(("Preset", "`[weights]`", "`[activations]`"), rows))


def _fields(kind):
    """Of an op: its operands, its attributes and its results."""
    declared = re.findall(r"^    (\w+): (.*?)(?: = .*)?$", inspect.getsource(kind), re.MULTILINE)
    named = {"Operand": [], "Attribute": [], "Result": []}
    for name, hint in declared:
        role = next((role for role in named if role in hint), "Attribute")
        named[role].append(name + "?" * ("None" in hint) + "..." * hint.startswith("Sequence"))
    optional = [name for name, _ in inspect.getmembers(kind, lambda member: isinstance(member, OptionalAttribute))]
    named["Attribute"] += [f"{name}?" for name in optional]
    return [f"{role}s: {', '.join(map(_word, names))}." for role, names in named.items() if names]


def dialect_ops():
    """`name?` is optional, and `name...` is any number. [The dialect](../dialect.md) has the rules."""
    members = (each for module in (weight_ops, ops) for each in vars(module).values() if inspect.isclass(each))
    for kind in dict.fromkeys(each for each in members if issubclass(each, Op) and "OPERATION_NAME" in vars(each)):
        yield from (f"## {kind.OPERATION_NAME}", prose(kind), " ".join(_fields(kind)))


def pages():
    """The text of each, by its path."""
    makers = {"api": ("The API", api), "commands": ("Commands", commands), "recipe-keys": ("Recipe keys", recipes)}
    makers["ops"] = "Ops", dialect_ops
    mark = "<!-- generated from the code by `make reference` -->"
    return {
        FOLDER / f"{name}.md": "\n\n".join(filter(None, (f"# {title}", mark, prose(make), *make()))) + "\n"
        for name, (title, make) in makers.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8", newline="\n")
