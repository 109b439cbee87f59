"""Measures what each precision costs each layer, and how much noise it leaves at the model's outputs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pyqpipe.analysis.ladder import Group, Step, with_rungs
from pyqpipe.analysis.trials import Builder
from pyqpipe.model import Model
from pyqpipe.recipe import Recipe
from pyqpipe.samples import Batch
from pyqpipe.simulation.errors import affordable, first_batches, layer_errors
from pyqpipe.simulation.metrics import EXACT
from pyqpipe.simulation.sites import Site, find_sites
from qpipe_passes.plan.options import Node

_WORTHWHILE = 0.8  # a step must leave at most this share of the noise


def _share(snr: float) -> float:
    return 0.0 if snr >= EXACT else 10 ** (-snr / 10)


def survey(
    model: Model, builder: Builder, recipe: Recipe, rungs: Sequence[str], batches: Sequence[Batch]
) -> list[Group]:
    """Compresses the whole model once on each rung.

    Only on the first is each layer's error followed to the outputs. On the others it is taken to grow by as much.
    """
    members: dict[str, list[Node]] = defaultdict(list)
    exact, small = model.program, builder.build(recipe)
    for site in (sites := find_sites(exact, small.program)):
        members[site.weight or site.result].append(site.node)
    nodes, batches = [site.node for site in sites], first_batches(batches, affordable(sites))
    size = sum(site.bytes for site in sites) or 1
    time = sum(site.time for site in sites) or 1
    in_float = {site.node: replace(site, scales="none") for site in sites}
    steps: dict[str, list[Step]] = defaultdict(list)
    growth: dict[str, float] = {}
    tried = []
    for rung in rungs:
        if (uniform := with_rungs(recipe, ((node, rung) for node in nodes))) in tried:
            continue
        tried.append(uniform)
        small = builder.build(uniform)
        found = find_sites(exact, small.program)
        errors = layer_errors(exact, small.program, found, batches, follow=not growth)
        local = {site: _share(errors.local[site.result].snr) for site in found}
        growth = growth or {site.result: _share(errors.own[site.result].snr) / (local[site] or 1) for site in found}
        by_name = {site.node.name: site for site in found}
        for key, group in members.items():
            # A product of two computed tensors is a layer only while they are quantized.
            known: list[Site] = [by_name[node.name] for node in group if node.name in by_name]
            stored = max((site.bytes for site in known), default=0)
            work = sum(by_name.get(node.name, in_float[node]).time for node in group)
            noise = sum(growth.get(site.result, 0.0) * local[site] for site in known)
            if not steps[key] or noise < _WORTHWHILE * steps[key][-1].noise:
                steps[key].append(Step(rung, stored, stored / size + work / time, noise))
    return [Group(tuple(group), tuple(steps[key])) for key, group in members.items()]
