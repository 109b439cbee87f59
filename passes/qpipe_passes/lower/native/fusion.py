"""Turns the linalg ops and slices that are left into kernels, each with as many of its producers as are worth it.

A producer is computed inside its reader if that computes each element once, or if it is trivial. Either way is right,
so a wrong guess costs only time.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import tensor

from qpipe_passes.base import Pass
from qpipe_passes.graph import before
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cpu.isa import ISAS
from qpipe_passes.lower.cpu.kernel import light_workgroups
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.expr import INDEX, Expr, Index, dtype_in, index, product
from qpipe_passes.lower.native.bodies import Body
from qpipe_passes.lower.native.formulas import Computed, Formula, Length, Load, Moved, Number, Scalar, Term
from qpipe_passes.lower.native.loops import Loops, to_bits
from qpipe_passes.lower.native.products import Products, operands_of
from qpipe_passes.lower.native.values import Size, box, made_by, memory_of, plain, size_of
from qpipe_passes.lower.state import Lowering
from qpipe_passes.program import Program, is_used

_DEEPEST = 24  # ops in a row that one kernel takes in
_MOST_INPUTS, _MOST_WORDS = 24, 64  # the runtime's limit of words; each input may take one, and each number two
_TRIVIAL, _TRIVIAL_SOURCE = 2, 8  # ops in a body, with an input and without
_VIEWS = ("tensor.cast", "flow.tensor.reshape")
_GENERIC, _EXTRACT, _INSERT = "linalg.generic", "tensor.extract_slice", "tensor.insert_slice"
_STORED, _IRREGULAR = "stored", "irregular"  # readers that need memory, and those that read an element often or never

Axes = tuple[int | None, ...]


def _shape(value: ir.Value) -> list[Size]:
    """It may add ops that ask for a size."""
    sizes = (size_of(value, axis) for axis in range(value.type.rank))
    return [
        tensor.dim(size, index(axis).value) if isinstance(getattr(size, "type", None), ir.ShapedType) else size
        for axis, size in enumerate(sizes)
    ]


def _index(size: Size) -> Index:
    return size if isinstance(size, int) else Expr(size, INDEX)


@dataclass(frozen=True)
class _Step:
    """An op as loops over its result and then over what it reduces, and the loop along each axis of its operands."""

    op: ir.Operation
    inputs: list[tuple[ir.Value, Axes]]
    loops: int
    body: Body | None = None
    captured: Sequence[ir.Value] = ()
    starts: Sequence[Size] = ()  # in its one input

    @property
    def reduces(self) -> bool:
        return bool(self.loops > self.op.result.type.rank)

    @property
    def is_trivial(self) -> bool:
        if self.body is None:
            return True
        orders = [[axis for axis in axes if axis is not None] for _, axes in self.inputs]
        if len(orders) > 1 or any(order != sorted(order) for order in orders):
            return False
        is_slow = {"tensor.extract", "arith.divf", "math.sqrt"} & set(self.body.work)
        return not is_slow and len(self.body.work) <= (_TRIVIAL if orders else _TRIVIAL_SOURCE)


def _generic(op: ir.Operation) -> _Step | None:
    maps = [each.value for each in op.attributes["indexing_maps"]]
    axes = [tuple(at.position if isinstance(at, ir.AffineDimExpr) else None for at in each.results) for each in maps]
    inputs, (body, captured) = list(zip(op.operands, axes, strict=True)), Body.of(op)
    step = _Step(op, inputs[:-1], maps[0].n_dims, body, captured)
    is_usual = axes[-1] == tuple(range(len(axes[-1]))) and (step.reduces or not body.reads(len(inputs) - 1))
    return step if is_usual else None


def _unit_axes(source: ir.Value, result: ir.Value) -> Axes | None:
    """If the two differ only by axes of size 1."""
    old, new = ([size_of(each, axis) for axis in range(each.type.rank)] for each in (source, result))
    others = [axis for axis, size in enumerate(new) if not isinstance(size, int) or size != 1]
    kept = [axis for axis, size in enumerate(old) if not isinstance(size, int) or size != 1]
    named = all(isinstance(size, int) or not isinstance(size.type, ir.ShapedType) for size in old)
    if not named or [(type(old[a]) is int, old[a]) for a in kept] != [(type(new[a]) is int, new[a]) for a in others]:
        return None
    return tuple(dict(zip(kept, others, strict=True)).get(axis) for axis in range(len(old)))


def _step(op: ir.Operation) -> _Step | None:
    if op.name == _GENERIC:
        return _generic(op)
    if op.name not in ("linalg.fill", _EXTRACT, _INSERT, *_VIEWS):
        return None
    source, rank = op.operands[0], op.result.type.rank
    axes: Axes | None = tuple(range(rank))
    if op.name == "linalg.fill":
        return _Step(op, [], rank)
    if op.name == "flow.tensor.reshape":
        axes = _unit_axes(source, op.result)
    elif op.name != "tensor.cast":
        found = box(op)
        return found and _Step(op, [(source, tuple(range(rank)))], rank, starts=found[0] if op.name == _EXTRACT else ())
    return None if axes is None else _Step(op, [(source, axes)], rank)


def _ops(block: ir.Block) -> list[ir.Operation]:
    """With those in branches and loops after their owner."""
    found = []
    for op in (each.operation for each in block):
        found.append(op)
        if not op.name.startswith("linalg."):
            found += [each for region in op.regions for inner in region for each in _ops(inner)]
    return found


def _taken_in(ops: Sequence[ir.Operation], steps: dict[ir.Value, _Step]) -> set[ir.Value]:
    """The results that kernels compute for themselves. A reader is a kernel, with the way in which it gets there."""
    readers: dict[ir.Value, set[Hashable]] = defaultdict(set)
    depths: dict[ir.Value, int] = defaultdict(int)
    taken = set()
    for op in reversed(ops):
        if (step := steps.get(op.results[0]) if len(op.results) == 1 else None) is None:
            for value in () if op.name == "tensor.dim" else op.operands:
                readers[value].add(_STORED)
            continue
        own, depth, is_trivial = readers[op.result], depths[op.result], step.is_trivial
        is_local = all(reader[0].owner.operation.block == op.block for reader in own if isinstance(reader, tuple))
        is_read_once = len(own) == 1 and not own & {_STORED, _IRREGULAR} and is_local
        if not step.reduces and op.name != _INSERT and depth < _DEEPEST and (is_trivial or is_read_once):
            taken.add(op.result)
        else:
            own, depth = {_STORED}, 0
        if _STORED in own and op.name not in _VIEWS:
            own = own - {_STORED} | {(op.result, tuple(range(step.loops)))}
        for value, axes in step.inputs:
            needed = {at for at in range(step.loops) if at >= op.result.type.rank or op.result.type.shape[at] != 1}
            for reader in own:
                if isinstance(reader, tuple) and needed <= set(axes):
                    way = tuple(None if axis is None else reader[1][axis] for axis in axes)
                    readers[value].add((reader[0], tuple((op.result, at) for at in way) if step.starts else way))
                else:
                    readers[value].add(_STORED if reader == _STORED else _IRREGULAR)
            depths[value] = max(depths[value], depth + 1)
        for value in step.captured:
            readers[value].add(_IRREGULAR)
            depths[value] = max(depths[value], depth + 1)
        if op.name == _INSERT:
            readers[op.operands[1]].add(_STORED)
    return taken


class _Writer:
    """Writes one kernel's formula, and gathers what its launch passes."""

    def __init__(self, steps: dict[ir.Value, _Step], taken: set[ir.Value]) -> None:
        self.steps, self.taken = steps, taken
        self.terms: dict[Term, int] = {}
        self.inputs: dict[ir.Value, int] = {}
        self.numbers: dict[Hashable, tuple[Number, Index]] = {}
        self._known: dict[ir.Value, int] = {}

    @property
    def fits(self) -> bool:
        return len(self.inputs) <= _MOST_INPUTS and len(self.inputs) + 2 * len(self.numbers) < _MOST_WORDS

    def _add(self, term: Term) -> int:
        return self.terms.setdefault(term, len(self.terms))

    def _number(self, key: Hashable, number: Index) -> Number:
        return self.numbers.setdefault(key, (Number(len(self.numbers)), number))[0]

    def _lengths(self, sizes: Sequence[Size]) -> tuple[Length, ...]:
        return tuple(size if isinstance(size, int) else self._number(size, _index(size)) for size in map(plain, sizes))

    def _starts(self, starts: Sequence[Size], part: ir.Value, whole: ir.Value) -> tuple[Length, ...]:
        """Fixed ones are passed too, so that the parts of one tensor share a kernel."""
        sizes = zip(starts, part.type.shape, whole.type.shape, strict=True)
        is_whole = [isinstance(start, int) and not start and length == size for start, length, size in sizes]
        return tuple(0 if no else self._number(object(), _index(at)) for at, no in zip(starts, is_whole, strict=True))

    def _scalar(self, value: ir.Value) -> int:
        dtype = dtype_in(value.type)
        if made_by(value, "arith.constant") and dtype != INDEX:
            number = np.array(value.owner.value.value).astype(dtype)
            return self._add(Scalar(int(number.view(f"i{dtype.itemsize}")), dtype))
        return self._add(Scalar(self._number(value, to_bits(Expr(value, dtype))), dtype))

    def term(self, value: ir.Value) -> int:
        if value not in self._known:
            if not isinstance(value.type, ir.RankedTensorType):
                self._known[value] = self._scalar(value)
            elif value in self.taken:
                self._known[value] = self._own(self.steps[value])
            else:
                number = self.inputs.setdefault(memory_of(value), len(self.inputs))
                load = Load(number, self._lengths(_shape(value)[1:]), dtype_in(value.type.element_type))
                self._known[value] = self._add(load)
        return self._known[value]

    def _own(self, step: _Step) -> int:
        op = step.op
        if op.name == "linalg.fill":
            return self._add(Moved(self.term(op.operands[0]), (), ()))
        starts = self._starts(step.starts, op.result, op.operands[0]) if step.starts else ()
        moved = [self._add(Moved(self.term(value), axes, starts or (0,) * len(axes))) for value, axes in step.inputs]
        if step.body is None:
            return moved[0]
        return self._add(Computed(step.body, (*moved, None), tuple(map(self.term, step.captured))))

    def formula(self, step: _Step) -> tuple[Formula, list[Size]]:
        """Also the extents of its loops."""
        op, shape = step.op, _shape(step.op.result)
        extents, starts = list(shape), tuple[Length, ...]((0,) * len(shape))
        if op.name == _INSERT and (found := box(op)):
            extents, starts = found[1], self._starts(found[0], op.operands[0], op.result)
        for loop in range(len(shape), step.loops):
            extents.append(next(_shape(value)[axes.index(loop)] for value, axes in step.inputs if loop in axes))
        initial = self.term(op.operands[len(op.operands) - 1]) if step.reduces else None
        last, dtype = self._own(step), dtype_in(op.result.type.element_type)
        parts = self._lengths(extents), len(shape), initial, dtype, self._lengths(shape[1:]), starts
        return Formula(tuple(self.terms), last, *parts), extents


def _dynamic(value: ir.Value) -> list[Expr]:
    return [index(_index(size)) for size, fixed in zip(_shape(value), value.type.shape, strict=True) if fixed < 0]


@dataclass(frozen=True)
class FuseLoops(Pass):
    name = "fuse-loops"

    isa: str = "avx2"

    def _launch(self, lowering: Lowering, writer: _Writer, step: _Step) -> ir.Value | None:
        formula, extents = writer.formula(step)
        if not writer.fits and writer.taken:
            return None
        op, numbers = step.op, [index(number).value for _, number in writer.numbers.values()]
        updated = [op.operands[1]] if op.name == _INSERT and not made_by(op.operands[1], "tensor.empty") else []

        def body(bindings: list[ir.Value], given: list[Expr]) -> None:
            *inputs, result = (Buffer.of(iree_ops.bytes_of(each, index(0)), np.int8) for each in bindings)
            (Products if operands_of(formula) else Loops)(formula, ISAS[self.isa].lanes, inputs, result, given).emit()

        if (key := (formula, bool(updated))) not in lowering.kernels:
            lowering.kernels[key] = f"loops_{len(lowering.kernels)}"
            with lowering.at_top():
                iree_ops.define_executable(lowering.kernels[key], len(writer.inputs) + 1, len(numbers), body)
        steps, read = product(list(map(_index, extents))), [*writer.inputs, *updated]
        return iree_ops.dispatch(
            lowering.kernels[key],
            index(light_workgroups(lowering, steps, 1 if operands_of(formula) else 4 + formula.work)),
            [*numbers, *read],
            [size for each in read for size in _dynamic(each)],
            [op.result.type],
            _dynamic(op.result),
            in_place=len(updated),
        )[0]

    def __call__(self, program: Program) -> None:
        lowering = Lowering(program)
        for function in program.functions:
            ops = _ops(function.regions[0].blocks[0])
            steps = {op.result: step for op in ops if (step := _step(op))}
            taken = _taken_in(ops, steps)
            for op in reversed(ops):
                if len(op.results) != 1 or (op.result not in steps and op.name != "flow.tensor.reshape"):
                    continue
                result = op.result
                if is_used(result) and op.name not in _VIEWS:
                    with before(op):  # One that would take too much in takes nothing.
                        launches = (
                            self._launch(lowering, _Writer(steps, each), steps[result]) for each in (taken, set())
                        )
                        result.replace_all_uses_with(next(each for each in launches if each is not None))
                if not is_used(result):
                    steps.pop(result, None)  # A new value may get its address.
                    taken.discard(result)
                    op.erase()
