"""Recipes: presets, TOML files, and which options hold for which node."""

import dataclasses
import fnmatch
import os
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyqpipe.files import StrPath
from pyqpipe.recipe_tables import checked_keys, read_section
from qpipe_dialect.errors import Error, suggest
from qpipe_passes.plan.options import ActivationOptions, Node
from qpipe_passes.weights.options import WeightOptions

FORMAT = 1
PRESETS: dict[str, tuple[WeightOptions, ActivationOptions]] = {
    "float": (WeightOptions(), ActivationOptions()),
    "w8a8": (WeightOptions("affine"), ActivationOptions("static")),
}

Section = Mapping[str, Any] | str | None  # a table, or just its method


def _matches(name: str | None, pattern: str) -> bool:
    return name is not None and (name == pattern or fnmatch.fnmatchcase(name, pattern))


@dataclass(frozen=True)
class _Override:
    name: str | None
    op_type: str | None
    changes: Mapping[str, Mapping[str, Any]]  # by section

    @staticmethod
    def read(table: object, where: str) -> "_Override":
        entries = checked_keys(table, ("name", "op_type", "weights", "activations"), where)
        name, op_type = entries.pop("name", None), entries.pop("op_type", None)
        if not all(isinstance(each, str | None) for each in (name, op_type)) or not (name or op_type):
            raise Error(f"{where} needs a name or an op_type, as text, to say where it applies.")
        if not entries:
            raise Error(f"{where} changes nothing. Give it weights or activations.")
        return _Override(
            name, op_type, {key: read_section(key, value, f"{where} {key}") for key, value in entries.items()}
        )

    def applies(self, node: Node) -> bool:
        named = self.name is None or _matches(node.name, self.name) or _matches(node.weight, self.name)
        return named and (self.op_type is None or self.op_type.lower() == node.op_type.lower())


def _changed(options: Any, changes: Mapping[str, Any]) -> Any:
    """Settings for something that is switched off switch it on."""
    switch, default = ("method", "affine") if isinstance(options, WeightOptions) else ("scales", "static")
    switched = {switch: default} if changes and getattr(options, switch) == "none" else {}
    return dataclasses.replace(options, **{**switched, **changes})


class Recipe:
    """A preset with changes. The arguments are the sections of a recipe file; see docs/recipes.md."""

    def __init__(
        self,
        base: str = "float",
        *,
        weights: Section = None,
        activations: Section = None,
        overrides: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        if str(base).lower() not in PRESETS:
            raise Error(f"There is no preset {base!r}. {suggest(str(base), PRESETS)}")
        base_weights, base_activations = PRESETS[base.lower()]
        self.weights: WeightOptions = _changed(base_weights, read_section("weights", weights, "[weights]"))
        self.activations: ActivationOptions = _changed(
            base_activations, read_section("activations", activations, "[activations]")
        )
        if not isinstance(overrides, list | tuple):
            raise Error("Overrides are a list of tables. In a file, write [[override]] with two pairs of brackets.")
        read = [_Override.read(table, f"[[override]] {number}") for number, table in enumerate(overrides, 1)]
        self._overrides = sorted(read, key=lambda override: override.name is not None)  # a name beats an op type

    @staticmethod
    def of(recipe: "Recipe | StrPath") -> "Recipe":
        """From a preset's name, a file, or a Recipe."""
        if isinstance(recipe, Recipe):
            return recipe
        if not isinstance(recipe, str | os.PathLike):
            raise Error(f"A recipe is a preset's name, a TOML file or a Recipe, not {type(recipe).__name__}.")
        is_word = (
            isinstance(recipe, str) and not Path(recipe).suffix and not os.path.isfile(recipe) and os.sep not in recipe
        )
        return Recipe(str(recipe)) if is_word or str(recipe).lower() in PRESETS else Recipe.load(recipe)

    @staticmethod
    def load(path: StrPath) -> "Recipe":
        try:
            table = tomllib.loads(Path(path).read_text("utf-8-sig"))
            entries = checked_keys(table, ("format", "base", "weights", "activations", "override"), "The recipe")
            if (version := entries.pop("format", FORMAT)) != FORMAT:
                raise Error(f"It has format {version}, and this pyqpipe reads format {FORMAT}. Upgrade pyqpipe.")
            if not entries:
                raise Error('It is empty. Start it with base = "w8a8", say.')
            return Recipe(overrides=entries.pop("override", ()), **entries)
        except OSError as error:
            raise Error(
                f"Cannot read {path}: {error.strerror}. Give a TOML file or a preset: {', '.join(PRESETS)}."
            ) from None
        except UnicodeError:
            raise Error(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise Error(f"{path} is not valid TOML: {error}. Mend that line.") from None
        except Error as error:
            raise Error(f"{path}: {error}") from None

    def _options(self, section: str, node: Node) -> Any:
        options = getattr(self, section)
        for override in self._overrides:
            if section in override.changes and override.applies(node):
                options = _changed(options, override.changes[section])
        return options

    def weights_for(self, node: Node) -> WeightOptions:
        return self._options("weights", node)

    def activations_for(self, node: Node) -> ActivationOptions:
        return self._options("activations", node)

    def check(self, nodes: Collection[Node]) -> None:
        """Refuses an override that applies to none of the nodes that a recipe can change."""
        for override in self._overrides:
            if any(map(override.applies, nodes)):
                continue
            op_types = sorted({node.op_type for node in nodes})
            if override.op_type and override.op_type.lower() not in map(str.lower, op_types):
                hint = suggest(override.op_type, op_types)
                raise Error(f"The recipe's op_type {override.op_type!r} matches no node with a weight. {hint}")
            names = dict.fromkeys(name for node in nodes for name in (node.name, node.weight) if name)
            hint = suggest(str(override.name).strip("*"), names)
            raise Error(f"The recipe's name {override.name!r} matches no weight, and no node with one. {hint}")
