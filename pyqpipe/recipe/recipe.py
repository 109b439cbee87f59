"""Recipes: presets, their changes, and which options hold for which node."""

import fnmatch
import glob
import os
import reprlib
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pyqpipe.recipe.files import read_toml, to_toml
from pyqpipe.recipe.tables import CHANGES, SECTIONS, checked_keys, keyword, read_changes, unquoted
from pyqpipe.support.files import StrPath, writing
from qpipe_dialect.errors import Error, suggest
from qpipe_passes.encodings.base import ENCODINGS, WeightOptions
from qpipe_passes.plan.cures import CURES, Cures
from qpipe_passes.plan.options import ActivationOptions, Node

FORMAT = 1
_WEIGHTS = {name: options for encoding in ENCODINGS.values() for name, options in encoding.presets.items()}
_INT8 = _WEIGHTS["w8"]
PRESETS: dict[str, tuple[WeightOptions, ActivationOptions]] = {
    **{name: (_WEIGHTS[name], ActivationOptions()) for name in sorted(_WEIGHTS)},
    "w4a8": (WeightOptions("blocks", bits=4), ActivationOptions("blocks")),
    "w8a8": (_INT8, ActivationOptions("auto")),
    "w8a16": (_INT8, ActivationOptions("static", bits=16)),
    "w8a8-dynamic": (_INT8, ActivationOptions("dynamic")),
}

Section = Mapping[str, Any] | str | None  # a table, or just its method
Selector = Callable[[Node], object]  # false leaves a node alone, a table of sections changes it

_LEFT_ALONE = {"weights": {"method": "none"}, "activations": {"scales": "none"}, "compute": "float32"}


def _composed(name: str) -> str:
    """macOS stores an accent as a character of its own."""
    return unicodedata.normalize("NFC", name)


@dataclass(frozen=True)
class _Options:
    """All that holds for one node."""

    weights: WeightOptions
    activations: ActivationOptions
    compute: str = "float32"

    def changed(self, changes: Mapping[str, Any]) -> "_Options":
        """Settings for something that is switched off switch it on."""
        weights, activations = self.weights, self.activations
        if asked := changes.get("weights"):
            if not weights.encoding.compresses:
                chosen = (name for name, encoding in ENCODINGS.items() if encoding.keys & asked.keys())
                weights = replace(weights, method=next(chosen, _INT8.method))
            implied = {key: value for each in ENCODINGS.values() for key, value in each.implied(asked).items()}
            weights = replace(weights, **(implied | asked))
        if asked := changes.get("prune"):
            method = weights.prune.method if weights.prune.is_on else "magnitude"
            weights = replace(weights, prune=replace(weights.prune, **{"method": method, **asked}))
        if asked := changes.get("activations"):
            scales = "static" if activations.scales == "none" else activations.scales
            activations = replace(activations, **{"scales": scales, **asked})
        return _Options(weights, activations, changes.get("compute", self.compute))

    def check(self, where: str) -> None:
        try:
            self.weights.check()
            if self.compute == "float16" and self.activations.scales != "none":
                raise Error('compute = "float16" cannot go with quantized activations. Choose one.')
        except Error as error:
            raise Error(f"{where} cannot be built: {error}") from None


@dataclass(frozen=True)
class _Override:
    name: str | None
    op_type: str | None
    changes: Mapping[str, Any]
    where: str = field(compare=False)

    @staticmethod
    def read(table: object, where: str) -> "_Override":
        entries = checked_keys(table, ("name", "op_type", *CHANGES), where)
        name, op_type = entries.pop("name", None), entries.pop("op_type", None)
        if not all(isinstance(each, str | None) and each != "" for each in (name, op_type)) or not (name or op_type):
            raise Error(f"{where} needs a name or an op_type, as text, to say where it applies.")
        if not (changes := read_changes(entries, where)):
            raise Error(f"{where} changes nothing. Give it one of: {', '.join(CHANGES)}.")
        return _Override(name and _composed(name), op_type, changes, where)

    def to_dict(self) -> dict[str, Any]:
        place = {"name": self.name, "op_type": self.op_type}
        return {**{key: value for key, value in place.items() if value}, **read_changes(self.changes)}

    def is_named(self, name: str | None) -> bool:
        if self.name is None or name is None:
            return self.name is None
        return _composed(name) == self.name or fnmatch.fnmatchcase(_composed(name), self.name)

    def applies(self, node: Node) -> bool:
        former = node.former if str(self.name).lstrip("*").startswith(("node_", "val_")) else ()
        named = any(map(self.is_named, (node.name, node.weight, *former)))
        return named and (self.op_type is None or self.op_type.lower() == node.op_type.lower())

    def check(self, nodes: Collection[Node], what: str) -> None:
        if any(map(self.applies, nodes)):
            return
        op_types = sorted({node.op_type for node in nodes})
        if self.op_type and self.op_type.lower() not in map(str.lower, op_types):
            raise Error(f"The recipe's op_type {self.op_type!r} matches no {what}. {suggest(self.op_type, op_types)}")
        of_type = [node for node in nodes if not self.op_type or node.op_type.lower() == self.op_type.lower()]
        names = dict.fromkeys(name for node in of_type for name in (node.name, node.weight) if name)
        hint = suggest(str(self.name).strip("*"), names)
        raise Error(f"The recipe's name {self.name!r} matches no weight and no {self.op_type or what}. {hint}")


class Recipe:
    """A preset with changes. The arguments are the sections of a recipe file; see docs/recipes.md."""

    def __init__(
        self,
        base: str = "float",
        *,
        compute: str | None = None,
        weights: Section = None,
        prune: Section = None,
        activations: Section = None,
        overrides: Sequence[Mapping[str, Any]] = (),
        selector: Selector | None = None,
    ) -> None:
        if not isinstance(base, str) or keyword(base) not in PRESETS:
            raise Error(f"There is no preset {reprlib.repr(base)}. {suggest(str(base), PRESETS)}")
        if not isinstance(overrides, list | tuple):
            raise Error("Overrides are a list of tables. In a file, write [[override]] with two pairs of brackets.")
        if selector is not None and not callable(selector):
            raise Error(f"A selector is a function that takes a node, not {reprlib.repr(selector)}.")
        self.base, self.selector = keyword(base), selector
        self._changes = read_changes(
            {"compute": compute, "weights": weights, "prune": prune, "activations": activations}
        )
        self._overrides = [_Override.read(table, f"[[override]] {at}") for at, table in enumerate(overrides, 1)]
        self._common = _Options(*PRESETS[self.base]).changed(self._changes)
        self._common.check("The recipe")
        for override in self._overrides if len(self._overrides) == 1 else ():  # several may hold only together
            self._usual(override.op_type or "").changed(override.changes).check(override.where)

    @property
    def weights(self) -> WeightOptions:
        """What holds where no override applies."""
        return self._common.weights

    @property
    def activations(self) -> ActivationOptions:
        return self._common.activations

    @property
    def uses_float16(self) -> bool:
        """Whether any op is asked to compute in float16."""
        return any(each.get("compute") == "float16" for each in (self._changes, *(o.changes for o in self._overrides)))

    @staticmethod
    def of(recipe: "Recipe | StrPath") -> "Recipe":
        """From a preset's name, a file, or a Recipe."""
        if isinstance(recipe, Recipe):
            return recipe
        if not isinstance(recipe, str | os.PathLike):
            raise Error(f"A recipe is a preset's name, a TOML file or a Recipe, not {type(recipe).__name__}.")
        is_word = isinstance(recipe, str) and not ({".", "/", os.sep} & set(recipe) or os.path.isfile(recipe))
        return Recipe(str(recipe)) if is_word or str(recipe).lower() in PRESETS else Recipe.load(recipe)

    @staticmethod
    def from_dict(table: Mapping[str, Any], selector: Selector | None = None) -> "Recipe":
        """From what a recipe file holds."""
        entries = checked_keys(table, ("format", "base", *CHANGES, "override"), "The recipe")
        if (version := unquoted(entries.pop("format", FORMAT))) != FORMAT:
            found = reprlib.repr(version)
            if not isinstance(version, int):
                raise Error(f"Its format must be a whole number, not {found}. Write format = {FORMAT}.")
            raise Error(f"It has format {found}, and this pyqpipe reads format {FORMAT}. Upgrade pyqpipe.")
        if not entries:
            raise Error('It is empty. Start it with base = "w8a8", say.')
        return Recipe(overrides=entries.pop("override", ()), selector=selector, **entries)

    @staticmethod
    def load(path: StrPath) -> "Recipe":
        try:
            return Recipe.from_dict(read_toml(Path(path)))
        except OSError as error:
            presets = ", ".join(PRESETS)
            raise Error(f"Cannot read {path}: {error.strerror}. Give a TOML file or a preset: {presets}.") from None
        except Error as error:
            raise Error(f"{path}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        overrides = {"override": [each.to_dict() for each in self._overrides]} if self._overrides else {}
        return {"format": FORMAT, "base": self.base, **read_changes(self._changes), **overrides}

    def to_toml(self) -> str:
        if self.selector is not None:
            raise Error("A recipe with a selector cannot be written as TOML. Use overrides, or keep it in Python.")
        return to_toml(self.to_dict())

    def save(self, path: StrPath) -> None:
        data = self.to_toml().encode()
        with writing(path) as (temporary,):
            temporary.write_bytes(data)

    def with_overrides(self, *overrides: Mapping[str, Any]) -> "Recipe":
        """A new recipe, in which these come last. `glob.escape` makes a name match only itself."""
        table = self.to_dict()
        return Recipe.from_dict({**table, "override": [*table.get("override", ()), *overrides]}, self.selector)

    def with_cures(self, cures: Cures | None) -> "Recipe":
        """A new recipe that names the `cures` of a compressed model, and chooses no others."""
        if cures is None or not cures.chosen:
            return self
        table = self.to_dict()
        if any(cure.name == "8-bit weights" for cure in cures.chosen):
            table["weights"] = {**table.get("weights", {}), "spare": 0.0}
        if self.activations.scales == "auto":
            table["activations"] = {**table.get("activations", {}), "slowdown": 0.0}
        overrides = [
            {**each, "activations": {**each["activations"], "slowdown": 0.0}}
            if "slowdown" in each.get("activations", ()) or each.get("activations", {}).get("scales") == "auto"
            else each
            for each in table.get("override", ())
        ]
        overrides += [{"name": glob.escape(node), **CURES[cure.name]} for cure in cures.chosen for node in cure.nodes]
        return Recipe.from_dict({**table, "override": overrides}, self.selector)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and (self.to_dict(), self.selector) == (other.to_dict(), other.selector)

    def __repr__(self) -> str:
        return f"Recipe.from_dict({self.to_dict()}{f', {self.selector!r}' if self.selector else ''})"

    def _usual(self, op_type: str) -> _Options:
        weights = self._common.weights
        if op_type.lower() == "gather" and PRESETS[self.base][0].encoding.quantizes and weights.encoding.quantizes:
            return replace(self._common, weights=weights.encoding.for_embeddings(weights))
        return self._common

    def _options(self, node: Node) -> _Options:
        options = self._usual(node.op_type)
        applying = (override for override in self._overrides if override.applies(node))
        for override in sorted(applying, key=lambda each: each.name is not None):  # a name beats an op type
            options = options.changed(override.changes)
        answer = self.selector(node) if self.selector and node.weight else True
        if isinstance(answer, Mapping):
            where = f"The selector's answer for {node.name}"
            return options.changed(read_changes(checked_keys(answer, SECTIONS, where), where))
        return options if answer else options.changed(_LEFT_ALONE)

    def weights_for(self, node: Node) -> WeightOptions:
        return self._options(node).weights

    def activations_for(self, node: Node) -> ActivationOptions:
        return self._options(node).activations

    def compute_for(self, node: Node) -> str:
        return self._options(node).compute

    def check(self, nodes: Collection[Node], others: Collection[Node] = ()) -> None:
        """Refuses an override that applies nowhere, and a node whose options cannot be built.

        `nodes` have weights or multiply. Only `compute` applies to the `others`.
        """
        for override in self._overrides:
            if "compute" in override.changes:
                override.check([*nodes, *others], "node")
            if override.changes.keys() - {"compute"}:
                override.check(nodes, "node that has a weight")
        for node in nodes:
            self._options(node).check(f"The recipe for {node.name}")
