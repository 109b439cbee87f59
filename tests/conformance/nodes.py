"""Runs ONNX's node tests, and adds the verdicts to a JSON file for the target."""

import argparse
import json
import random
import re
import sys

from conformance import judging, node_cases
from conformance.judging import CRASH, REFUSED, RIGHT, WRONG, Verdict, judge

SIZES = ("fixed", "symbolic")


def run(tests, sizes, target="cpu", **options):
    """A symbolic test that is refused gets a second try, in which its lists of axes and sizes keep their lengths."""
    if sizes == "fixed":
        return judge([test.fixed() for test in tests], target, **options)
    verdicts = judge([test.symbolic() for test in tests], target, **options)
    again = [test for test in tests if test.per_axis and verdicts[test.name].kind == REFUSED]
    if again and options.get("verbose"):
        print(f"A second try for {len(again)}, with the lengths of their lists of axes and sizes kept")
    verdicts |= judge([test.symbolic(test.per_axis) for test in again], target, **options)
    for test in again:
        if verdicts[test.name].kind == RIGHT:
            verdicts[test.name] = Verdict(RIGHT, f"kept fixed: the length of {', '.join(test.per_axis)}")
    return verdicts


def results_path(target):
    return judging.RESULTS / f"nodes-{target.replace(':', '-')}.json"


def read_results(target):
    """For "fixed" and "symbolic", each test's verdict by its name."""
    path = results_path(target)
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {sizes: {name: Verdict(*each) for name, each in stored.get(sizes, {}).items()} for sizes in SIZES}


def _chosen(options, earlier):
    tests = [
        test
        for test in node_cases.all_tests()
        if (not options.op or test.op in options.op)
        and re.search(options.match, test.name)
        and not (options.skip and re.search(options.skip, test.name))
        and not (options.failed and (test.name not in earlier or earlier[test.name].kind == RIGHT))
        and not (options.resume and test.name in earlier)
    ]
    if options.sample is None or options.sample >= len(tests):
        return tests
    return [tests[index] for index in sorted(random.Random(options.seed).sample(range(len(tests)), options.sample))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="a regular expression for the tests' names")
    parser.add_argument("--skip", help="a regular expression for names to leave out, such as _expanded")
    parser.add_argument("--op", nargs="+", help="op types, such as Resize")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--failed", action="store_true", help="only those whose stored verdict is not right")
    parser.add_argument("--resume", action="store_true", help="only those with no stored verdict")
    parser.add_argument("--sample", type=int, help="this many, at random")
    parser.add_argument("--seed", type=int, default=0)
    judging.add_options(parser)
    options = parser.parse_args()
    kinds = {}
    for sizes in options.sizes:
        tests, kinds[sizes] = _chosen(options, read_results(options.target)[sizes]), []
        step = 4 * options.group  # so that a run that is interrupted loses little
        for start in range(0, len(tests), step):
            print(f"With {sizes} sizes, from test {start + 1} of {len(tests)}", flush=True)
            part = tests[start : start + step]
            verdicts = run(part, sizes, options.target, jobs=options.jobs, size=options.group, verbose=True)
            results = read_results(options.target)
            results[sizes] |= verdicts
            results_path(options.target).write_text(json.dumps(results, indent=1))
            kinds[sizes] += [verdict.kind for verdict in verdicts.values()]
    for sizes, found in kinds.items():
        print(f"{sizes}: {judging.tally(found)}")
    return any(kind in (WRONG, CRASH) for found in kinds.values() for kind in found)


if __name__ == "__main__":
    sys.exit(main())
