"""Writes a formula as scalar loops, and tells LLVM which of them to vectorize.

for each unit of work: a position on the outer axes, a run along the middle axis, and a run along the inner one
    for each position of the middle run:
        for each position of the inner run, in vectors: compute and store, or add to the run's totals
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import llvm

from qpipe_passes.lower.control import fold, for_
from qpipe_passes.lower.cpu.kernel import share
from qpipe_passes.lower.cpu.memory import Buffer, on_stack
from qpipe_passes.lower.expr import INDEX, Expr, Index, ceil_div, constant, index, minimum, product, ravel, unravel
from qpipe_passes.lower.native.formulas import Computed, Formula, Length, Load, Moved, Number, Scalar

_RUN, _TOTALS, _TURNED = 4096, 256, 64  # the longest inner run: plain, with a total each, and against the grain
_UNIT = 2048  # steps that make finding a unit's position cheap
_ASSUMED = 128  # for a free size
_SHORT = 4  # an inner axis of at most this length is unrolled, and vectors run along the next
_BLOCK = 2048  # terms that are summed apart. In one chain, a million equal ones would be off by 1%
_RESULT = '[#llvm.alias_scope<id = "result", domain = <id = "loops">>]'

Position = Sequence[Index]


def _annotate(counter: Expr, wish: str) -> None:
    counter.value.owner.owner.attributes["llvm.loop_annotation"] = ir.Attribute.parse(f"#llvm.loop_annotation<{wish}>")


def _stored(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def to_bits(scalar: Expr) -> Expr:
    return (scalar.view(f"i{scalar.dtype.itemsize}") if scalar.dtype.kind == "f" else scalar).astype(INDEX)


def _from_bits(bits: Index, dtype: np.dtype) -> Expr:
    if dtype.kind == "b":
        return ~index(bits).equals(0)
    return index(bits).astype(f"i{dtype.itemsize}").view(dtype) if dtype.kind == "f" else index(bits).astype(dtype)


@dataclass(frozen=True)
class _Plan:
    """The loops' roles, by their numbers."""

    outer: list[int]
    middle: int | None
    inner: int | None  # none if vectors run along the last reduced loop
    short: int | None
    reduced: list[int]
    middle_run: int
    inner_run: int
    is_turned: bool  # whether some tensor is read with a stride along the inner loop

    @staticmethod
    def of(formula: Formula) -> "_Plan":
        sizes, reads = [each if isinstance(each, int) else None for each in formula.extents], formula.reads()
        kept = [loop for loop in range(formula.kept) if sizes[loop] != 1]
        reduced, grain = list(range(formula.kept, len(sizes))), [loops[-1] for loops in reads]
        short = kept.pop() if not reduced and len(kept) > 1 and (sizes[kept[-1]] or _RUN) <= _SHORT else None
        along = not kept or (bool(reduced) and grain.count(reduced[-1]) > grain.count(kept[-1]))
        inner = None if along else kept.pop()
        against = [loops[-1] for loops in reads if inner in loops[:-1] and loops[-1] != short]
        middle = next((loop for loop in (*against, *kept[::-1]) if loop in kept), None)
        run = _TURNED if against else _TOTALS if reduced else _RUN
        steps = product([sizes[loop] or _ASSUMED for loop in reduced])
        steps *= 1 if inner is None else min(sizes[inner] or _ASSUMED, run)
        outer = [loop for loop in kept if loop != middle]
        return _Plan(outer, middle, inner, short, reduced, ceil_div(_UNIT, steps), run, bool(against))


class Loops:
    def __init__(self, formula: Formula, lanes: int, inputs: Sequence[Buffer], result: Buffer, numbers: Sequence[Expr]):
        self.formula, self.lanes, self.inputs, self.numbers = formula, lanes, inputs, numbers
        self.result, self.plan = result.view(_stored(formula.dtype)), _Plan.of(formula)
        self.extents, self.scope = self._all(formula.extents), ir.Attribute.parse(_RESULT)

    def _all(self, lengths: Sequence[Length]) -> list[Index]:
        return [self.numbers[each.place] if isinstance(each, Number) else each for each in lengths]

    def _offset(self, at: Position, shape: Sequence[Length]) -> Index:
        return ravel(at, [1, *self._all(shape)]) if at else 0

    def _moved(self, term: Moved, at: Position) -> list[Index]:
        pairs = zip(term.axes, self._all(term.starts), strict=True)
        return [start if axis is None else at[axis] + start for axis, start in pairs]

    def _element(self, number: int, at: Position, known: dict[object, ir.Value], total: Expr | None = None) -> ir.Value:
        """`known` has those that the same block has computed."""
        if (key := (number, *(each.value if isinstance(each, Expr) else each for each in at))) in known:
            return known[key]
        match term := self.formula.terms[number]:
            case Scalar():
                value = _from_bits(self._all([term.bits])[0], term.dtype).value
            case Load():
                loaded = self.inputs[term.input].view(_stored(term.dtype))[self._offset(at, term.shape)]
                loaded.value.owner.attributes["noalias_scopes"] = self.scope
                value = (~loaded.equals(0) if term.dtype.kind == "b" else loaded).value
            case Moved():
                value = self._element(term.source, self._moved(term, at), known)
            case Computed():
                arguments = [None if each is None else self._element(each, at, known) for each in term.operands]
                if total is not None:
                    arguments[-1] = total.value
                scalars = [
                    self._element(each, (), known) if isinstance(self.formula.terms[each], Scalar) else None
                    for each in term.captured
                ]

                def read(which: int, there: list[ir.Value]) -> ir.Value:
                    return self._element(term.captured[which], [Expr(each, INDEX) for each in there], {})

                position = [index(each).value for each in at] if "linalg.index" in term.body.work else []
                value = term.body.emit(arguments, position, scalars, read)
        known[key] = value
        return value

    def _value(self, at: dict[int, Expr], total: Expr | None = None) -> Expr:
        position: list[Index] = [at.get(loop, 0) for loop in range(len(self.extents))]
        return Expr(self._element(self.formula.last, position, {}, total), self.formula.dtype)

    def _kept(self, at: dict[int, Expr]) -> list[Index]:
        return [at.get(loop, 0) for loop in range(self.formula.kept)]

    def _initial(self, at: dict[int, Expr]) -> Expr:
        assert self.formula.initial is not None
        return Expr(self._element(self.formula.initial, self._kept(at), {}), self.formula.dtype)

    def _store(self, at: dict[int, Expr], value: Expr) -> None:
        there = [each + start for each, start in zip(self._kept(at), self._all(self.formula.starts), strict=True)]
        target = self.result + self._offset(there, self.formula.shape)
        llvm.store(value.astype(target.dtype).value, target.pointer, alias_scopes=self.scope)

    def _in_vectors(self, counter: Expr, loop: int) -> None:
        """A mere transpose is fastest in scalars. Only AVX-512 is fast at masking a last, partial vector."""
        moves, extent = not self.formula.work, self.extents[loop]
        if moves and self.plan.is_turned:
            return _annotate(counter, "unroll = <count = 4 : i32>")
        width = self.lanes * (4 // min(self.result.dtype.itemsize, 4) if moves and self.plan.short is None else 1)
        if isinstance(extent, int):
            width = min(width, 1 << extent.bit_length() - 1)
        masks = str(self.lanes == 16 and self.plan.short is None).lower()
        return _annotate(counter, f"vectorize = <disable = false, predicateEnable = {masks}, width = {width} : i32>")

    @property
    def _is_sum(self) -> bool:
        last = self.formula.terms[self.formula.last]
        return isinstance(last, Computed) and last.body.is_float_sum

    @property
    def _sums_in_blocks(self) -> bool:
        extent = self.extents[-1]
        return self._is_sum and (isinstance(extent, Expr) or extent > 4 * _BLOCK)

    def _fold(self, at: dict[int, Expr], loops: Sequence[int], total: Expr) -> Expr:
        """Reduces in a register, with vectors along the last loop."""
        loop, *rest = loops
        extent = self.extents[loop]
        if rest:
            return fold(0, extent, 1, [total], lambda step, sums: [self._fold(at | {loop: step}, rest, *sums)])[0]

        def add(step: Expr, totals: list[Expr]) -> list[Expr]:
            self._in_vectors(step, loop)
            added = self._value(at | {loop: step}, totals[0])
            if self._is_sum:  # The lanes may then be added by halves.
                added.value.owner.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<reassoc>")
            return [added]

        def add_block(start: Expr, totals: list[Expr]) -> list[Expr]:
            return [totals[0] + fold(start, minimum(start + _BLOCK, extent), 1, [constant(0, total.dtype)], add)[0]]

        return (
            fold(0, extent, _BLOCK, [total], add_block)[0]
            if self._sums_in_blocks
            else fold(0, extent, 1, [total], add)[0]
        )

    def _along(self, at: dict[int, Expr], run: tuple[Index, Index], step: Callable[..., None]) -> None:
        """Calls `step(position, place in the run)` along the inner loop."""
        inner = self.plan.inner
        assert inner is not None
        with for_(0, run[1] - run[0]) as place:
            self._in_vectors(place, inner)
            step(at | {inner: place + run[0]}, place)

    def _accumulate(self, at: dict[int, Expr], run: tuple[Index, Index], stack: Buffer) -> None:
        """Reduces in memory, with vectors across the totals."""
        totals, parts = stack, stack + _TOTALS
        *outer, last = self.plan.reduced

        def add(at: dict[int, Expr], sums: Buffer, start: Index, stop: Index) -> None:
            with for_(start, stop) as step:
                self._along(at | {last: step}, run, lambda at, n: sums.__setitem__(n, self._value(at, sums[n])))

        def walk(at: dict[int, Expr], loops: Sequence[int]) -> None:
            if loops:
                with for_(0, self.extents[loops[0]]) as step:
                    walk(at | {loops[0]: step}, loops[1:])
            elif self._sums_in_blocks:
                with for_(0, self.extents[last], _BLOCK) as start:
                    self._along(at, run, lambda _, n: parts.__setitem__(n, constant(0, parts.dtype)))
                    add(at, parts, start, minimum(start + _BLOCK, self.extents[last]))
                    self._along(at, run, lambda _, n: totals.__setitem__(n, totals[n] + parts[n]))
            else:
                add(at, totals, 0, self.extents[last])

        self._along(at, run, lambda at, n: totals.__setitem__(n, self._initial(at)))
        walk(at, outer)
        self._along(at, run, lambda at, n: self._store(at, totals[n]))

    def _compute(self, at: dict[int, Expr], _: object = None) -> None:
        if (short := self.plan.short) is None:
            return self._store(at, self._value(at))
        with for_(0, self.extents[short]) as step:
            _annotate(step, "unroll = <full = true>")
            return self._store(at | {short: step}, self._value(at | {short: step}))

    def _runs(self, loop: int | None, longest: int) -> tuple[Index, Callable[[Expr], tuple[Index, Index]]]:
        """How many runs a loop has, and the ends of one."""
        extent = 1 if loop is None else self.extents[loop]
        if isinstance(extent, int) and extent <= longest:
            return 1, lambda _: (0, extent)
        return ceil_div(extent, longest), lambda at: (at * longest, minimum(at * longest + longest, extent))

    def emit(self) -> None:
        plan = self.plan
        rows, middle_run = self._runs(plan.middle, plan.middle_run)
        columns, inner_run = self._runs(plan.inner, plan.inner_run)
        units = [*(self.extents[loop] for loop in plan.outer), rows, columns]
        stack = on_stack(2 * _TOTALS, self.formula.dtype) if plan.reduced and plan.inner is not None else None
        with for_(*share(product(units))) as unit:
            *corner, row, column = unravel(unit, units)
            run = inner_run(column)
            with for_(*middle_run(row)) as step:
                at = dict(zip(plan.outer, corner, strict=True)) | ({} if plan.middle is None else {plan.middle: step})
                if stack is not None:
                    self._accumulate(at, run, stack)
                elif plan.reduced:
                    self._store(at, self._fold(at, plan.reduced, self._initial(at)))
                elif plan.inner is None:
                    self._compute(at)
                else:
                    self._along(at, run, self._compute)
