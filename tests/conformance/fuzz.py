"""Runs random graphs against ONNX Runtime, or through presets against the simulation, and shrinks those that fail."""

import argparse
import functools
import json
import pickle
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from conformance import judging
from conformance.judging import CRASH, REFUSED, RIGHT, WRONG
from conformance.random_graphs.generate import generate_safely
from conformance.random_graphs.presets import against_simulation
from conformance.random_graphs.shrink import shrink
from pyqpipe.recipe.recipe import PRESETS


def _seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def _generated(seeds, recipe, jobs):
    with ThreadPoolExecutor(jobs) as pool:
        parts = pool.map(lambda start: generate_safely(seeds[start : start + 24], recipe), range(0, len(seeds), 24))
        return [graph for part in parts for graph in part]


def _run(graphs, recipe, options):
    action = against_simulation if recipe else judging.run_and_check
    judge = functools.partial(judging.judge, target=options.target, size=options.group, action=action)
    verdicts = judge([graph.case() for graph in graphs], jobs=options.jobs, verbose=True)
    judging.RESULTS.mkdir(parents=True, exist_ok=True)
    stem = f"random-{recipe or 'onnx'}-{options.target.replace(':', '-')}"
    (judging.RESULTS / f"{stem}.json").write_text(json.dumps(verdicts, indent=1))
    print(f"{recipe or 'against ONNX Runtime'}: {judging.tally(each.kind for each in verdicts.values())}", flush=True)
    for name, verdict in verdicts.items():
        if verdict.kind == RIGHT and verdict.detail:
            print(f"{name}  {verdict}")
    failed = [graph for kind in (WRONG, CRASH, REFUSED) for graph in graphs if verdicts[graph.name].kind == kind]
    with ThreadPoolExecutor(options.jobs) as pool:
        for graph, verdict in pool.map(lambda each: shrink(each, verdicts[each.name], judge), failed[: options.shrink]):
            path = judging.RESULTS / f"{stem}-{graph.name}.pickle"
            wanted = [[graph.values[name].arrays[run] for name in graph.outputs] for run in range(2)]
            path.write_bytes(pickle.dumps((graph.model(), graph.feeds(), wanted)))
            print(f"\n# {graph.name}  {verdict}\n{graph}\n# The model, its feeds and its answers: {path}", flush=True)
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=_seeds, help="numbers or ranges, such as 0-1999")
    parser.add_argument("--recipe", nargs="+", default=[None], help="presets, or `all`")
    parser.add_argument("--op", nargs="+", help="only the graphs that have one of these op types")
    parser.add_argument("--shrink", type=int, default=10, help="how many failures to shrink, wrong answers first")
    parser.add_argument("--coverage", action="store_true", help="compile nothing, and count the graphs with each op")
    judging.add_options(parser)
    options = parser.parse_args()
    seeds, results = [seed for each in options.seeds for seed in each], {}
    recipes = list(PRESETS) if options.recipe == ["all"] else options.recipe
    graphs = _generated(seeds, recipes[0], options.jobs)
    graphs = [graph for graph in graphs if not options.op or graph.op_types().intersection(options.op)]
    if options.coverage:
        counts = Counter(op for graph in graphs for op in graph.op_types())
        print(f"{len(counts)} ops:", ", ".join(f"{op} {count}" for op, count in counts.most_common()))
        return False
    for recipe in recipes:
        for graph in graphs:
            graph.recipe = recipe
        results[recipe] = _run(graphs, recipe, options).values()
    print()
    for recipe, verdicts in results.items():
        disputed = sum(each.kind == RIGHT and bool(each.detail) for each in verdicts)
        note = f"; {disputed} by ONNX's reference evaluator alone" if disputed else ""
        print(f"{recipe or 'against ONNX Runtime'}: {judging.tally(each.kind for each in verdicts)}{note}")
    return any(each.kind in (WRONG, CRASH) for verdicts in results.values() for each in verdicts)


if __name__ == "__main__":
    sys.exit(main())
