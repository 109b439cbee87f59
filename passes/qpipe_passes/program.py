"""What passes work on: a module and its weight store."""

import gzip
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func, linalg

from qpipe_dialect import ops, reference
from qpipe_dialect.attributes import read, write
from qpipe_dialect.errors import Error
from qpipe_dialect.packing import pack
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import tensor_type
from qpipe_passes import onnx_ops
from qpipe_passes.graph import defining_op, is_constant, name_of, node_name
from qpipe_passes.numerics.effects import Effects
from qpipe_passes.numerics.hessians import Hessian, Reading
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.onnx_ops import view
from qpipe_passes.plan.options import Choices

PARAMETERS = "qpipe.parameters"  # on a lowered module: the keys that IREE reads from the store
ATTACHED = "qpipe.attached"  # the store's key for each file that travels with the model, gzipped

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


def walk(block: ir.Block) -> Iterator[ir.OpView]:
    """It leaves out the arithmetic inside linalg ops."""
    for op in list(block):
        yield view(op)
        # The end of an iterator costs the bindings an exception.
        for number in range(0 if isinstance(op, linalg.GenericOp) else len(regions := op.regions)):
            for inner in regions[number]:
                yield from walk(inner)


def is_used(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is not None


def named(root: ir.Operation, *names: str) -> list[ir.Operation]:
    """The ops of these names inside `root`, at any depth. It is several times as fast as `walk`."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(visit)
    return found


class Stepper(Protocol):
    def advance(self, wanted: Sequence[ir.Value]) -> list[list[np.ndarray]]:
        """Runs the program as far as these values, and gives the arrays of each. No op runs twice."""

    def shift(self, result: ir.Value, by: np.ndarray) -> None:
        """Adds to a result that is still ahead."""


@dataclass(frozen=True)
class Trial:
    """An error that is added to an op's result, and that follows from the op's input."""

    input: ir.Value
    result: ir.Value
    error: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Backward:
    """One run of the float model, with gradients whose squares say how much each value moves the outputs."""

    arrays: Mapping[ir.Value, np.ndarray]
    gradients: Mapping[ir.Value, np.ndarray]  # a tensor that no output depends on has none
    input_gradients: Mapping[ir.OpView, np.ndarray]  # of each contraction: the part that passes through it
    shapes: Mapping[ir.Value, tuple[int, ...]]  # of all computed tensors
    power: float  # of the outputs


class Measurements(Protocol):
    """Runs a program on the samples, for what statistics do not hold."""

    def hessians(self, program: "Program", readings: Sequence[Reading], *, is_last: bool) -> Mapping[Reading, Hessian]:
        """Unless it `is_last`, the samples must be there for another call."""

    def peaks(self, program: "Program", names: Sequence[str]) -> Mapping[str, float]:
        """The largest magnitude in each tensor, or NaN if it holds one."""

    def stepper(self, program: "Program", count: int) -> Stepper:
        """On at most so many samples."""

    def divergences(self, program: "Program", trials: Sequence[Trial]) -> list[float]:
        """How far each trial by itself moves the outputs. They come in the order of the graph."""

    def track(self, tasks: Sequence[_Task], doing: str) -> Iterator[_Task]:
        """Shows the progress of a pass."""


class Mapper(Protocol):
    """`map`, or one that works in other processes."""

    def __call__(self, function: Callable[[_Task], _Result], tasks: Iterable[_Task], /) -> Iterator[_Result]: ...


@dataclass(frozen=True)
class Given:
    """What a run of passes has beside the IR. It is no part of the result."""

    choices: Choices | None = None
    statistics: Mapping[str, Statistics] | None = None
    measurements: Measurements | None = None
    mapper: Mapper = map
    effects: Effects | None = None
    corrects: bool = True  # whether the layers with effects get the corrections that the recipe allows

    def choices_for(self, name: str) -> Choices:
        if self.choices is None:
            raise Error(f"The pass {name} needs a recipe. Give one with --recipe.")
        return self.choices

    def statistics_for(self, name: str) -> Mapping[str, Statistics]:
        if self.statistics is None:
            raise Error(f"The pass {name} needs statistics for this recipe. Give them or samples with --calibration.")
        return self.statistics


@dataclass
class Program:
    """A pass never erases an op: it sends the users elsewhere, and `sweep` removes what is left unused."""

    module: ir.OpView | ir.Operation  # a builtin.module
    store: WeightStore
    notices: list[str] = field(default_factory=list)
    given: Given = field(default_factory=Given)

    @property
    def main(self) -> ir.OpView:
        for op in self.module.regions[0].blocks[0]:
            if isinstance(op, func.FuncOp) and op.name.value == "main":
                return op
        raise Error("the module has no function @main")

    @property
    def functions(self) -> list[ir.OpView]:
        """`main`, and any copies of it that generate text."""
        return [op for op in self.module.regions[0].blocks[0] if isinstance(op, func.FuncOp)]

    @property
    def body(self) -> ir.Block:
        return self.main.regions[0].blocks[0]

    @property
    def terminator(self) -> ir.OpView:
        return self.body.operations[-1]

    def ops(self) -> list[ir.OpView]:
        """The ops of the main graph, in order."""
        return [view(op) for op in self.body]

    def all_ops(self) -> list[ir.OpView]:
        """The same, with those inside If and Loop, and those of other functions."""
        return [op for function in self.functions for op in walk(function.regions[0].blocks[0])]

    def values_by_name(self) -> dict[str, ir.Value]:
        values = [*self.body.arguments, *(result for op in self.ops() for result in op.results)]
        return {name: value for value in values if (name := name_of(value))}

    def copy(self) -> "Program":
        return Program(self.module.clone(ip=False), self.store.subset(self.store), list(self.notices))

    def notice(self, op: ir.OpView, text: str) -> None:
        """Tells the user about a fallback."""
        if (line := f"{node_name(op)}: {text}") not in self.notices:
            self.notices.append(line)

    def constant(self, value: ir.Value | None) -> np.ndarray | None:
        """The array of a constant, decoded if it is compressed; None for any other value."""
        return self.array(value) if value is not None and is_constant(value) else None

    def array(self, value: ir.Value) -> np.ndarray:
        """The array of a value that is known to be constant."""
        op = defining_op(value)
        if isinstance(op, onnx_ops.Constant):
            return np.asarray(op.value)
        if isinstance(op, onnx_ops.Transpose):
            return self.array(op.input).transpose(op.order)
        return reference.evaluate(op, self.array, self.store)[0]

    def scalar(self, value: ir.Value | None) -> float | None:
        """The number in a constant of one element."""
        array = self.constant(value)
        return float(array.item()) if array is not None and array.size == 1 else None

    def weight(self, name: str, array: np.ndarray, bits: int = 8) -> ir.Value:
        """Adds an array to the store, packed if it has fewer than 8 bits, and an op that reads it."""
        key = self.store.add(name, pack(array, bits) if bits < 8 else array)
        return ops.Weight(key, tensor_type(array.shape, array.dtype), bits=bits if bits < 8 else None).output

    def attach(self, name: str, content: bytes) -> None:
        key = self.store.add(name, np.frombuffer(gzip.compress(content, 6, mtime=0), np.uint8))
        write(self.module, ATTACHED, read(self.module, ATTACHED, {}) | {name: key})

    def attached(self, name: str) -> bytes | None:
        key = read(self.module, ATTACHED, {}).get(name)
        return gzip.decompress(self.store[key].tobytes()) if key in self.store else None

    def sweep(self, keep: Iterable[str] = ()) -> None:
        """Removes the ops whose results nothing uses, and the tensors that no op reads."""
        keys = {*keep, *read(self.module, PARAMETERS, ()), *read(self.module, ATTACHED, {}).values()}
        for op in reversed(self.all_ops()):
            if (count := len(results := op.results)) and not any(is_used(results[at]) for at in range(count)):
                op.erase()
            elif isinstance(op, ops.Weight):
                keys.add(op.key)
        self.store = self.store.subset(key for key in self.store if key in keys)
