"""From a seed to a graph."""

import onnx

from conformance import oracle
from conformance.random_graphs import control, elementwise, movement, reductions, windows  # noqa: F401
from conformance.random_graphs.builder import MAKERS, Builder
from conformance.random_graphs.graph import Graph, reads
from conformance.random_graphs.layers import LAYERS
from conformance.workers import Crash, isolated

OPSETS = (13, 18, 21, 23)
_BLOCK = 24  # seeds in a row that have one opset, so that they can share a compile


def _draw(seed, attempt, recipe):
    opset = OPSETS[seed // _BLOCK % len(OPSETS)]
    g = Builder(f"{seed}/{attempt}", opset, plain=bool(recipe))
    makers = [make for make, (weight, _) in MAKERS.items() for _ in range(weight)]
    for step in range(g.between(2, 7)):
        choices = LAYERS if recipe and (step == 0 or g.chance(0.35)) else makers
        while not any(g.attempt(make) for make in [g.choice(*choices)] * 4):
            pass
    made = [name for node in g.nodes for name in node.output]
    read = {name for node in g.nodes for name in reads(node)}
    outputs = [name for name in made if name not in read or g.chance(0.1)]
    return Graph(f"seed_{seed}", opset, g.nodes, g.values, outputs, recipe)


def _is_sound(graph):
    """Whether ONNX's checker takes it, and ONNX Runtime runs it whole as it ran its nodes."""
    model = graph.model()
    try:
        onnx.checker.check_model(model, full_check=True)
        session = oracle.session(model)
        runs = [session.run(None, feed) for feed in graph.feeds()]
    except Exception:
        return False
    return bool(model.graph.input) and not any(graph.fault(run, outputs) for run, outputs in enumerate(runs))


def generate(seed, recipe=None, first_attempt=0):
    """With a `recipe`, the graph has layers for it to compress."""
    for attempt in range(first_attempt, first_attempt + 20):
        if _is_sound(graph := _draw(seed, attempt, recipe)):
            return graph
    raise AssertionError(f"the seed {seed} gives no valid graph")


def _generate_each(seeds, recipe, first_attempt):
    return [generate(seed, recipe, first_attempt) for seed in seeds]


def generate_safely(seeds, recipe=None):
    """ONNX Runtime crashes on a few valid nodes. Such a seed draws again."""
    try:
        return isolated(_generate_each, seeds, recipe, 0)
    except Crash as crash:
        if len(seeds) > 1:
            return [graph for seed in seeds for graph in generate_safely([seed], recipe)]
        print(f"seed_{seeds[0]} draws again, after: {crash}")
        return isolated(_generate_each, seeds, recipe, 100)
