"""The precisions that a layer can take, and the order in which to raise layers."""

import glob
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyqpipe.recipe import Recipe
from qpipe_passes.plan.options import Node

Changes = dict[str, Any]  # the sections of an override
Mix = tuple[int, ...]  # each group's place on its ladder

AS_IS = "the recipe"
BELOW = ("4 bits", "3 bits", "2 bits")  # for a size that the recipe misses
ABOVE = ("8 bits", "run-time scales", "16-bit input", "float input", "float16", "float32")


def _eight_bits(recipe: Recipe, node: Node) -> Changes:
    weights = recipe.weights_for(node)
    changes: Changes = {"prune": "none"} if weights.prune.is_on else {}
    if weights.encoding.quantizes and (weights.bits < 8 or weights.vector_size > 1):
        granularity = "block" if node.op_type == "Gather" else "channel"
        wanted = {"method": "affine", "bits": 8, "granularity": granularity, "symmetric": True, "vector_size": 1}
        changes["weights"] = {key: value for key, value in wanted.items() if getattr(weights, key) != value}
    return changes


def changes_at(rung: str, recipe: Recipe, node: Node) -> Changes:
    """What takes a node from the recipe to a rung. Each rung above the recipe includes those before it."""
    weights, activations = recipe.weights_for(node), recipe.activations_for(node)
    float_input = {} if activations.scales == "none" or node.op_type == "Gather" else {"activations": "none"}
    is_static = bool(float_input and node.weight) and activations.needs_statistics
    if rung in BELOW:
        bits = int(rung[0])
        if not node.weight or (weights.encoding.quantizes and weights.bits <= bits):
            return {}
        coding = (
            {"method": "affine", "symmetric": False} if bits == 4 else {"method": "palettize", "channel_scales": True}
        )
        return {"weights": {**coding, "bits": bits, "granularity": "block"}, **float_input}
    raised = _eight_bits(recipe, node)
    match rung:
        case "8 bits":
            return raised
        case "run-time scales":
            return raised | ({"activations": "dynamic"} if is_static and activations.bits == 8 else {})
        case "16-bit input":
            has_range = is_static or (node.weight and activations.is_in_rows and recipe.activations.needs_statistics)
            wide = {"activations": {"scales": "static", "bits": 16}}
            return raised | (wide if float_input and has_range and activations.bits == 8 else {})
        case "float input":
            return raised | float_input
        case "float16":
            return (
                raised | float_input | ({"weights": "float16"} if weights.encoding.compresses and node.weight else {})
            )
        case "float32":
            compute = {"compute": "float32"} if recipe.compute_for(node) != "float32" else {}
            return float_input | compute | ({"weights": "none"} if weights.is_on and node.weight else {})
    return {}


def with_rungs(recipe: Recipe, rungs: Iterable[tuple[Node, str]]) -> Recipe:
    changes = ((node, changes_at(rung, recipe, node)) for node, rung in rungs)
    return recipe.with_overrides(*({"name": glob.escape(node.name), **each} for node, each in changes if each))


@dataclass(frozen=True)
class Step:
    """A group of layers on one rung."""

    rung: str
    bytes: int
    cost: float
    noise: float  # that it adds to the model's outputs, as a share of their power


@dataclass(frozen=True)
class Group:
    """Layers that read one weight, and so move together."""

    nodes: tuple[Node, ...]
    steps: tuple[Step, ...]  # the cheapest first


def total(groups: Sequence[Group], mix: Mix, what: str) -> float:
    return math.fsum(getattr(group.steps[place], what) for group, place in zip(groups, mix, strict=True))


def moved(mix: Mix, number: int, place: int) -> Mix:
    return (*mix[:number], place, *mix[number + 1 :])


def climb(groups: Sequence[Group], room: float = math.inf) -> list[Mix]:
    """From the cheapest mix on, each takes the step that removes the most noise for its cost, within `room` bytes."""
    mixes: list[Mix] = [(0,) * len(groups)]
    while True:
        mix, gains = mixes[-1], {}
        spare = room - total(groups, mix, "bytes")
        for number, group in enumerate(groups):
            now = group.steps[mix[number]]
            for place, step in enumerate(group.steps):
                if place > mix[number] and step.bytes - now.bytes <= spare:
                    gains[number, place] = (now.noise - step.noise) / max(step.cost - now.cost, 1e-9)
        if not gains:
            return mixes
        mixes.append(moved(mix, *max(gains, key=gains.__getitem__)))


def trimmed(groups: Sequence[Group], mix: Mix, noise: float) -> Mix:
    """A large last step can make earlier ones needless. This takes back what fits within `noise`, the dearest first."""
    while True:
        savings = {
            lower: total(groups, mix, "cost") - total(groups, lower, "cost")
            for number, place in enumerate(mix)
            for lower in (moved(mix, number, each) for each in range(place))
            if total(groups, lower, "noise") <= noise
        }
        if not savings:
            return mix
        mix = max(savings, key=savings.__getitem__)


def rungs_of(groups: Sequence[Group], mix: Mix) -> Mapping[Node, str]:
    return {node: group.steps[place].rung for group, place in zip(groups, mix, strict=True) for node in group.nodes}
