"""Compiles and runs cases in groups, and gives each a verdict."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx

import pyqpipe
from conformance.merging import merge, prefix
from conformance.workers import Crash, describe, isolated
from pyqpipe.compiler import recovery

RESULTS = Path(__file__).parents[2] / "build" / "conformance"
RIGHT, REFUSED, WRONG, CRASH = KINDS = "right", "refused", "WRONG", "CRASH"


class Verdict(NamedTuple):
    kind: str
    detail: str = ""

    def __str__(self):
        return f"{self.kind}: {self.detail}" if self.detail else self.kind


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feeds: list[dict]  # one for each run
    check: Callable | None  # from each run's list of outputs to a Verdict. With None, the run must raise
    recipe: str | None = None


def is_stand_in(dtype):
    """Whether NumPy lacks the type, so that a session may take and give its values in a wider one."""
    return dtype.type.__module__ == "ml_dtypes"


def difference(got, want, rtol=0.0, atol=0.0):
    """What is wrong with an array, or None. Integers must be equal, and so must NaN and the infinities."""
    if got.shape != want.shape:
        return f"shape {list(got.shape)}, not {list(want.shape)}"
    if got.dtype != want.dtype and not is_stand_in(want.dtype):
        return f"type {got.dtype}, not {want.dtype}"
    if is_stand_in(want.dtype) or want.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            got, want = got.astype(np.float64), want.astype(np.float64)
    same = np.isclose(got, want, rtol, atol, equal_nan=True) if want.dtype.kind in "fc" else got == want
    if same.all():
        return None
    first = tuple(np.argwhere(~same)[0].tolist())
    return f"{(~same).sum()} of {same.size} values differ; at {list(first)}, {got[first]:.8g}, not {want[first]:.8g}"


def merged_feeds(cases):
    return [
        {prefix(index) + name: array for index, feed in enumerate(feeds) for name, array in feed.items()}
        for feeds in zip(*(case.feeds for case in cases), strict=True)
    ]


def _compiled(model, target, cases):
    """A group on which IREE fails is split, which is quicker than the search for the node at fault."""
    search = recovery._search

    def search_if_alone(attempt, nodes, fault):
        if len(cases) > 1:
            raise fault
        print(f"{cases[0].name} needs a second compile for {fault.nodes}, since {fault.cause}", flush=True)
        return search(attempt, nodes, fault)

    with mock.patch.object(recovery, "_search", search_if_alone):
        return pyqpipe.compile(model, target)


def run_and_check(cases, target):
    model, feeds = pyqpipe.load(merge([case.model for case in cases])), merged_feeds(cases)
    if cases[0].recipe:
        model = pyqpipe.compress(model, cases[0].recipe)
    session = pyqpipe.Session(_compiled(model, target, cases), threads=1)
    if cases[0].check is None:
        try:
            session.run(feeds[0])
        except pyqpipe.Error as error:
            return [Verdict(RIGHT, str(error))]
        return [Verdict(WRONG, "an answer, where an error is due")]
    types = {spec.name: spec.dtype for spec in session.signature.inputs}
    results = [
        session.run(
            {name: each.astype(types[name]) if is_stand_in(each.dtype) else each for name, each in feed.items()}
        )
        for feed in feeds
    ]
    return [
        case.check([[run[prefix(index) + value.name] for value in case.model.graph.output] for run in results])
        for index, case in enumerate(cases)
    ]


def _refusal(error):
    return Verdict(REFUSED, str(error).removeprefix("The ONNX model: "))


def _load_each(cases, target):
    def load(case):
        try:
            pyqpipe.load(case.model)
        except pyqpipe.Error as error:
            return _refusal(error)
        except Exception as error:
            return Verdict(CRASH, describe(error))
        return Verdict(RIGHT)

    return [load(case) for case in cases]


def _attempt(action, cases, target):
    try:
        return action(cases, target)
    except pyqpipe.Error as error:
        return _refusal(error)


def _bisect(action, cases, target):
    """`action` gives a verdict for each case, or one for all, and then they are split until the cause stands alone."""
    try:
        outcome = isolated(_attempt, action, cases, target, seconds=120 + 10 * len(cases))
    except Crash as crash:
        outcome = Verdict(CRASH, str(crash))
    if not isinstance(outcome, Verdict):
        return outcome
    if len(cases) == 1:
        detail = re.sub(r"\S+\.vmfb", "The model", outcome.detail.replace(prefix(0), ""))
        return [Verdict(outcome.kind, detail)]
    everyone = range(len(cases))
    named = [index for index in everyone if prefix(index) in outcome.detail.partition("these inputs")[0]]
    halves = everyone[: len(cases) // 2], everyone[len(cases) // 2 :]
    parts = [*([index] for index in named), [index for index in everyone if index not in named]] if named else halves
    found = {}
    for part in filter(None, parts):
        found |= zip(part, _bisect(action, [cases[index] for index in part], target), strict=True)
    # The group is a valid model too, so its failure counts.
    if all(verdict.kind == RIGHT for verdict in found.values()):
        others = " ".join(case.name for case in cases)
        found[named[0] if named else 0] = Verdict(outcome.kind, f"only in one model of {others}: {outcome.detail}")
    return [found[index] for index in everyone]


def _judge_group(action, cases, target):
    verdicts = dict(zip((case.name for case in cases), _bisect(_load_each, cases, target), strict=True))
    if loaded := [case for case in cases if verdicts[case.name].kind == RIGHT]:
        verdicts |= zip((case.name for case in loaded), _bisect(action, loaded, target), strict=True)
    return verdicts


def judge(cases, target="cpu", *, jobs=1, size=24, action=run_and_check, verbose=False):
    """Each case's verdict by its name. Up to `size` cases share a compile."""
    alike = defaultdict(list)
    for case in cases:
        opsets = tuple(sorted((each.domain, each.version) for each in case.model.opset_import))
        alike[opsets, case.recipe, len(case.feeds), case.check is None and case.name].append(case)
    groups = [each[start : start + size] for each in alike.values() for start in range(0, len(each), size)]
    verdicts = {}
    pool = ThreadPoolExecutor(jobs)
    try:
        for found in pool.map(lambda group: _judge_group(action, group, target), groups):
            verdicts |= found
            if verbose:
                for name, verdict in found.items():
                    if verdict.kind != RIGHT:
                        print(f"{name}  {str(verdict)[:400]}", flush=True)
                print(f"[{len(verdicts)} of {len(cases)}]", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    return {case.name: verdicts[case.name] for case in cases}


def tally(kinds):
    counts = Counter(kinds)
    share = counts[RIGHT] / max(counts.total(), 1)
    return ", ".join(f"{counts[kind]} {kind}" for kind in KINDS) + f" ({share:.1%} right)"


def add_options(parser):
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--jobs", type=int, default=2, help="processes at a time")
    parser.add_argument("--group", type=int, default=24, help="cases that share a compile")
