"""`search`: the cheapest mix of precisions that meets a target."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pyqpipe.analysis import ladder
from pyqpipe.analysis.goals import Goal, Judge, Score
from pyqpipe.analysis.ladder import Mix
from pyqpipe.analysis.parts import Parts, divide
from pyqpipe.analysis.survey import survey
from pyqpipe.analysis.trials import Builder
from pyqpipe.calibration.statistics import is_statistics
from pyqpipe.compiler import compile
from pyqpipe.compression import compress
from pyqpipe.loading import Source, load
from pyqpipe.model import Model, header
from pyqpipe.model.model import check_suffix
from pyqpipe.recipe import Recipe
from pyqpipe.samples import Batch, Samples, read_samples
from pyqpipe.session import Session
from pyqpipe.simulation.measures import Metric
from pyqpipe.simulation.opened import Simulation
from pyqpipe.simulation.sites import find_sites
from pyqpipe.support.files import StrPath
from pyqpipe.support.sizes import parse_size
from pyqpipe.support.turns import in_turns
from qpipe_dialect.attributes import read
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes.plan.cures import Cures

_GUESSES = 3  # by predicted noise, before plain bisection
_CLOSE_ENOUGH = 0.005  # of the cost
_JUDGINGS = 4
_NO_GAIN = 0.95  # of the size or of the time
_TIMING = 0.2  # seconds


class TargetNotMet(Error):
    """No mix of precisions meets the target."""


@dataclass(frozen=True)
class Choice:
    """`compress(model, choice.recipe, calibration)` gives `choice.model` again."""

    model: Model
    recipe: Recipe
    changed: Mapping[str, str]  # the precision of each layer that differs from the first recipe
    size: int  # of the saved files
    held_out: Score
    samples: int  # that were held out
    notices: tuple[str, ...]
    speed: float | None = None  # as a multiple of the compiled float model's, on one thread

    def to_dict(self) -> dict[str, Any]:
        fields = {"changed": dict(self.changed), "size": self.size, "held_out": asdict(self.held_out)}
        return {**fields, "held_out_samples": self.samples, "speed": self.speed, "notices": list(self.notices)}

    def __str__(self) -> str:
        names = defaultdict(list)
        for name, rung in self.changed.items():
            names[rung].append(name)
        lines = [f"Changed to {rung}: {', '.join(group)}" for rung, group in names.items()] or ["No layer was changed."]
        lines.append(f"On {self.samples} samples that the search did not use: {self.held_out}")
        lines += [f"It runs {self.speed:.2f} times as fast as the compiled float model"] if self.speed else []
        return "\n".join([*lines, *(f"Notice: {notice}" for notice in self.notices)])


def _saved_size(model: Model, suffix: str) -> int:
    with tempfile.TemporaryDirectory(prefix="pyqpipe-") as folder:
        model.save(Path(folder, f"model{suffix}"))
        return sum(path.stat().st_size for path in Path(folder).iterdir())


class _Search:
    def __init__(self, model: Model, recipe: Recipe, goal: Goal, parts: Parts, suffix: str) -> None:
        self.model, self.goal, self.parts, self.suffix = model, goal, parts, suffix
        self.builder, self.float_model = Builder(model, parts.calibration), Simulation(model.program)
        self.cures = self.builder.build(recipe).cures  # those that the recipe chooses are where the search starts
        self.base = recipe.with_cures(self.cures)
        self.judge = Judge(self.float_model, parts.search, goal.metric)
        self.groups: list[ladder.Group] = []
        self.scores: dict[Mix, Score] = {}
        self.shortfall = 0.0  # dB that the next mix must gain, after one has missed on the held-out samples

    def recipe(self, mix: Mix) -> Recipe:
        return ladder.with_rungs(self.base, ladder.rungs_of(self.groups, mix).items())

    def build(self, mix: Mix) -> Model:
        return self.builder.build(self.recipe(mix))

    def total(self, mix: Mix, what: str) -> float:
        return ladder.total(self.groups, mix, what)

    def passes(self, mix: Mix) -> bool:
        if mix not in self.scores:
            self.scores[mix] = self.judge.score(self.build(mix))
        return self.goal.is_met(self.scores[mix], with_margin=True)

    def rungs_below(self) -> list[str]:
        """As many as it takes to get under the size, the lowest first."""
        small, rungs = self.build(()), list[str]()
        nodes = [site.node for site in find_sites(self.model.program, small.program)]
        while self.goal.size is not None and (size := _saved_size(small, self.suffix)) > self.goal.size:
            if len(rungs) == len(ladder.BELOW):
                raise TargetNotMet(f"No mix of precisions fits in {self.goal.size:,} bytes. The smallest has {size:,}.")
            rungs.append(ladder.BELOW[len(rungs)])
            small = self.builder.build(ladder.with_rungs(self.base, ((node, rungs[-1]) for node in nodes)))
        return rungs[::-1]

    def climb(self, below: list[str], spare: int) -> list[Mix]:
        """The mixes that fit in the size with `spare` bytes left, from the cheapest to the most exact."""
        if not self.groups:
            # A size alone is no reason to leave integers.
            rungs = [*below, ladder.AS_IS, *ladder.ABOVE[: None if self.goal.is_about_quality else 1]]
            self.groups = survey(self.model, self.builder, self.base, rungs, self.parts.search)
        if self.goal.size is None:
            return ladder.climb(self.groups)
        room = float(self.goal.size)
        while True:  # the files hold more than the layers' weights
            mixes = ladder.climb(self.groups, room)
            excess = _saved_size(self.build(mixes[-1]), self.suffix) + spare - self.goal.size
            if excess <= 0 or len(mixes) == 1:
                return mixes
            room = self.total(mixes[-1], "bytes") - excess

    def allowed_noise(self, mix: Mix) -> float:
        """The predicted noise that would just meet the target, going by how far off the prediction was for `mix`."""
        score = self.scores[mix]
        return self.total(mix, "noise") * 10 ** ((score.snr - score.spread - (self.goal.snr or 0)) / 10)

    def first_to_pass(self, mixes: list[Mix]) -> int:
        """Its position, or the last one."""
        low, high, at = -1, len(mixes) - 1, 0
        for trial in range(len(mixes)):
            low, high = (low, at) if self.passes(mixes[at]) else (at, high)
            if low + 1 >= high or self.total(mixes[high], "cost") - self.total(mixes[low + 1], "cost") < _CLOSE_ENOUGH:
                break
            allowed, at = self.allowed_noise(mixes[at]), (low + high) // 2
            if trial < _GUESSES and not self.goal.metric:
                at = next(
                    (each for each in range(low + 1, high) if self.total(mixes[each], "noise") <= allowed), high - 1
                )
        return high

    def candidates(self) -> Iterator[Mix]:
        """The cheapest mix that passes on the search's samples, and then ever safer ones."""
        below = self.rungs_below()
        if not below and (not self.goal.is_about_quality or self.passes(())) and self.suffices_as_is():
            yield ()
        mixes = self.climb(below, 0)
        if not self.goal.is_about_quality:
            yield mixes[-1]
            for spare in range(1, _JUDGINGS):  # other samples can change the size a little
                yield self.climb(below, (self.goal.size or 0) * spare // 100)[-1]
            return
        self.scores |= {mixes[0]: self.scores[()]} if () in self.scores else {}
        mix = mixes[self.first_to_pass(mixes)]
        if self.passes(mix):
            noise = self.total(mix, "noise")
            leaner = ladder.trimmed(self.groups, mix, 1.1 * noise if self.goal.metric else self.allowed_noise(mix))
            mix = leaner if self.passes(leaner) else mix
        while True:
            yield mix
            if mix == mixes[-1]:
                return
            allowed = self.total(mix, "noise") * 10 ** (-self.shortfall / 10)
            mix = next((each for each in mixes if self.total(each, "noise") < allowed), mixes[-1])

    def suffices_as_is(self) -> bool:
        """With room to spare, a search for a size raises what is under 8 bits."""
        nodes = (site.node for site in find_sites(self.model.program, self.build(()).program))
        return self.goal.is_about_quality or not any(ladder.changes_at("8 bits", self.base, node) for node in nodes)

    def run(self, calibration: Samples, *, is_held_out: bool) -> Choice:
        """`is_held_out` says that the samples to judge on are no part of `calibration`."""
        judge, notices = Judge(self.float_model, self.parts.held_out, self.goal.metric), list[str]()
        count, closest = sum(batch.count for batch in self.parts.held_out), "It takes the float model"
        for looks, mix in zip(range(1, _JUDGINGS + 1), self.candidates(), strict=False):
            recipe, trial = self.recipe(mix), self.build(mix)
            sites = find_sites(self.model.program, trial.program)
            if all(site.bytes >= site.bytes_before and site.scales == "none" for site in sites):
                break
            score = None if is_held_out else judge.score(trial, looks)
            if score is None or self.goal.is_met(score):
                small = compress(self.model, recipe, calibration, check=not self.goal.is_about_quality)
                final, size = judge.score(small, looks), _saved_size(small, self.suffix)
                score = score if score and self.goal.is_met(final) else final
                if self.goal.is_met(score) and size <= (self.goal.size or math.inf):
                    rungs = ladder.rungs_of(self.groups, mix).items()
                    changed = {node: cure.name for cure in (self.cures or Cures()).chosen for node in cure.nodes}
                    changed |= {node.name: rung for node, rung in rungs if ladder.changes_at(rung, self.base, node)}
                    notices += self.goal.doubts(score, count)
                    return Choice(small, recipe, changed, size, score, count, tuple(notices))
            missing = (self.goal.snr or 0) - score.snr
            self.shortfall = missing + 1 if missing > 0 else 3
            closest = f"The closest gives {score} on {count} held-out samples"
            notices = ["a cheaper mix was judged first and missed the target, so the interval is wider"]
        raise TargetNotMet(f"No mix of precisions reaches {self.goal}. {closest}. Relax the target.")


def weighed(choice: Choice, model: Model, whole: int, batch: Batch | None) -> Choice:
    """With notices if it gains nothing on the float model, which has `whole` bytes."""
    notices, speed = list(choice.notices), None
    if whole and choice.size > _NO_GAIN * whole:
        notices.append(f"the result is no smaller than float: it has {choice.size / whole:.0%} of the size")
    try:
        if batch:
            runs = [partial(Session(compile(each), threads=1).run, batch.inputs) for each in (choice.model, model)]
            ours, theirs = map(min, in_turns(runs, _TIMING))
            speed = theirs / ours
    except Error as error:
        notices.append(f"the result was not timed: {error}")
    if speed and _NO_GAIN * speed < 1:
        notices.append(f"the result is no faster than float: it has {speed:.2f} times its speed on this CPU")
    return replace(choice, notices=tuple(notices), speed=speed)


def search(
    model: Source,
    recipe: Recipe | StrPath = "w8a8",
    calibration: object = None,
    *,
    target_snr: float | None = None,
    target_size: int | str | None = None,
    metric: Metric | None = None,
    max_loss: float | None = None,
    labels: object = None,
    data: object = None,
    suffix: str = ".mlir",
    timed: bool = True,
) -> Choice:
    """Changes as little of `recipe` as meets the targets, or raises `TargetNotMet`.

    `metric` is the name of a task's measure, or `metric(outputs, labels)` returns a number. It may be worse by
    `max_loss` than the float model's. `target_size` is that of the files when saved with `suffix`. The result is judged
    on `data`, or else on a quarter of the `calibration` samples, which is set aside. If it is `timed`, it is compiled
    for this CPU, and run in turns with the float model.
    """
    recipe, model = Recipe.of(recipe), load(model)
    with ir_context():
        whole = read(model.program.module, header.SOURCE_BYTES, 0)
    goal = Goal(target_snr, None if target_size is None else parse_size(target_size, whole), metric, max_loss)
    if calibration is None or is_statistics(calibration):
        raise Error("A search tries the model on sample inputs. Give about 100 with --calibration, and no statistics.")
    (samples := read_samples(calibration, model, labels=labels)).keep()
    parts = divide(model.signature.inputs, samples, None if data is None else read_samples(data, model))
    suffix = check_suffix(Path(f"model{suffix}"))
    choice = _Search(model, recipe, goal, parts, suffix).run(samples, is_held_out=data is not None)
    return weighed(choice, model, whole, parts.held_out[0] if timed else None)
