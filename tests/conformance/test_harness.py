"""The suites must notice a wrong answer, and find its cause. Nothing here is compiled."""

import numpy as np

from conformance import oracle
from conformance.judging import RIGHT, WRONG, Verdict, difference, merged_feeds
from conformance.merging import merge
from conformance.random_graphs.generate import generate
from conformance.random_graphs.shrink import shrink

GRAPHS = [generate(seed) for seed in range(6)]


def answers(model, feeds):
    return [oracle.session(model).run(None, feed) for feed in feeds]


def test_a_seed_gives_one_graph():
    assert generate(3).model() == GRAPHS[3].model()


def test_merged_graphs_keep_their_answers():
    cases = [graph.case() for graph in GRAPHS]
    runs = [iter(run) for run in answers(merge([case.model for case in cases]), merged_feeds(cases))]
    for graph in GRAPHS:
        assert graph.check([[next(run) for _ in graph.outputs] for run in runs]) == Verdict(RIGHT)


def test_one_value_that_is_slightly_off_is_wrong():
    tried = 0
    for graph in GRAPHS:
        for index, value in enumerate(graph.values[name] for name in graph.outputs):
            if value.dtype == np.float32 and value.arrays[1].size:
                runs = answers(graph.model(), graph.feeds())
                runs[1][index].flat[0] += 2e-3 * max(np.abs(value.arrays[1]).max(), 0.5)
                assert graph.check(runs).kind == WRONG
                tried += 1
    assert tried >= 3


def test_types_shapes_and_large_integers_count():
    large = np.array([2**62], np.int64)
    assert difference(large, large) is None
    assert "differ" in difference(large + 1, large, rtol=1e-3)
    assert "type" in difference(large.astype(np.uint64), large)
    assert "shape" in difference(large[None], large)


def test_a_failure_shrinks_to_its_node():
    graph = max(GRAPHS, key=lambda each: len(each.nodes))
    culprit = graph.nodes[-1]

    def judge(cases):
        return {case.name: Verdict(WRONG if culprit in case.model.graph.node else RIGHT) for case in cases}

    smallest, _ = shrink(graph, Verdict(WRONG), judge)
    assert len(graph.nodes) > 3
    assert smallest.nodes == [culprit]
    assert f"= {culprit.op_type}" in str(smallest)
    assert smallest.check(answers(smallest.model(), smallest.feeds())) == Verdict(RIGHT)
