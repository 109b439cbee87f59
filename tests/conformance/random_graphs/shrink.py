"""Cuts a failing graph down to a few nodes that fail in the same way."""

from dataclasses import replace


def _smaller(graph):
    """Each node alone, each with what it needs, the graph less one node, and the graph less one output."""
    nodes, outputs = graph.nodes, graph.outputs
    alone = [graph.part([node], node.output) for node in nodes]
    cones = [graph.part(nodes, node.output) for node in nodes]
    cut = [
        graph.part(
            [other for other in nodes if other is not node], [name for name in outputs if name not in node.output]
        )
        for node in nodes
    ]
    fewer = [graph.part(nodes, [name for name in outputs if name != gone]) for gone in outputs]
    for stage in (alone, cones, cut + fewer):
        distinct = {
            _key(each): each for each in stage if each.outputs and each.feeds()[0] and _size(each) < _size(graph)
        }
        yield sorted(distinct.values(), key=_size)


def _key(graph):
    return tuple(node.output[0] for node in graph.nodes), tuple(graph.outputs)


def _size(graph):
    return len(graph.nodes), len(graph.outputs)


def shrink(graph, verdict, judge):
    """`judge` gives the verdicts of cases by their names. Returns the smallest graph found, and its verdict."""
    passed = set()
    while True:
        for stage in _smaller(graph):
            fresh = [each for each in stage if _key(each) not in passed]
            verdicts = judge([replace(each.case(), name=str(number)) for number, each in enumerate(fresh)]).values()
            failing = [
                (each, found)
                for each, found in zip(fresh, verdicts, strict=True)
                if found.kind == verdict.kind and not found.detail.startswith("only in one model")
            ]
            if failing:
                graph, verdict = failing[0]
                break
            passed.update(map(_key, fresh))
        else:
            return graph, verdict
