"""Makes a model compute in float16, with float32 inputs and outputs.

Contractions start float16, and the cheap ops after them follow, so a value is cast only where the type changes.
What float16 cannot hold stays in float32: masks, epsilons, squares and exponentials, and all that is computed from
them up to the next op that brings the range back.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_dialect.errors import Error, suggest
from qpipe_dialect.tensors import is_float32, shape_of, tensor_type
from qpipe_dialect.weight_ops import Cast
from qpipe_passes.base import Pass
from qpipe_passes.graph import (
    before,
    is_constant,
    kind,
    literal,
    node_name,
    onnx_op,
    order_of,
    producer,
    rebuild,
    replace,
    transpose,
)
from qpipe_passes.op_table import ACTIVATIONS, CONTRACTIONS, PASS_THROUGH
from qpipe_passes.program import Program

FLOAT32 = "qpipe.float32"  # on a node: why it does not compute in float16
OVERFLOWS = "qpipe.overflows"  # on a node: the samples took its result past the range of float16
LARGEST = float(np.finfo(np.float16).max)

_ONNX_FLOAT32, _ONNX_FLOAT16 = 1, 10
_FEW = 400  # in a constant of fewer values, a tiny one may be an epsilon
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Where", "Max", "Min", "Neg", "Abs"}
_FOLLOWERS = {*PASS_THROUGH, *ACTIVATIONS, *_ARITHMETIC, "Concat", "Split", "Gather", "PRelu"}
_WIDENING = {"Exp", "Pow", "Reciprocal", "ReduceSum", "ReduceSumSquare", "ReduceProd", "CumSum"}
_NARROWING = {*CONTRACTIONS, "Softmax", "LayerNormalization", "Sigmoid", "Tanh", "Erf"}


def _source(value: ir.Value) -> Any:
    op = producer(value)
    return _source(op.operands[0]) if kind(op) == "Transpose" else op


def _why_constant_stays(program: Program, value: ir.Value) -> str | None:
    source = _source(value)
    if isinstance(source, ops.CONSTEXPR):
        is_plain = isinstance(source, Cast) and isinstance(producer(source.input), ops.Weight)
        return None if is_plain else "its weight is decoded inside a float32 kernel"
    sizes = np.abs(program.array(value))
    largest, smallest = sizes.max(initial=0), np.finfo(np.float16).tiny
    if not largest <= LARGEST:
        return "it reads a mask or another constant that would overflow float16"
    is_small = len(sizes.shape) < 2 or sizes.size == 1
    if 0 < largest < smallest or (is_small and sizes.size < _FEW and ((sizes > 0) & (sizes < 2**-24)).any()):
        return "it reads an epsilon or another constant that would underflow float16"
    return None


def _before_softmax(program: Program) -> set[Any]:
    """The ops between scores and their Softmax. A mask joins there, and may come from outside the model."""
    found: set[Any] = set()
    for op in reversed(program.all_ops()):
        if kind(op) in ("Softmax", "LogSoftmax") or op in found:
            found.update(each for each in map(producer, op.operands) if kind(each) in _ARITHMETIC | PASS_THROUGH)
    return found


class _Narrower:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.halves: dict[ir.Value, ir.Value] = {}  # the float16 form of a float32 value
        self.computed: set[ir.Value] = set()  # those that were computed in float16
        self.wide: set[ir.Value] = set()  # values that float16 might not hold
        self.scores = _before_softmax(program)

    def half(self, value: ir.Value) -> ir.Value:
        """Made beside the value itself, so that readers in any branch share it."""
        if value in self.halves:
            return self.halves[value]
        op = producer(value)
        place = ir.InsertionPoint.at_block_begin(value.owner) if op is None else ir.InsertionPoint.after(op)
        with place, value.location:
            if not is_constant(value):
                half = onnx_op("Cast", [value], tensor_type(shape_of(value), np.float16), to=_ONNX_FLOAT16)
            elif isinstance(op, Cast):
                half = op.input
            elif kind(op) == "Transpose":
                half = transpose(self.half(op.operands[0]), order_of(op))
            else:
                array = self.program.array(value).astype(np.float16)
                is_stored = isinstance(op, ops.Weight)
                half = self.program.weight(f"{read(op, 'key')}.float16", array) if is_stored else literal(array)
        self.halves[value] = half
        return half

    def why_wide(self, op: Any, floats: list[ir.Value]) -> str | None:
        if read(op, OVERFLOWS) or any(read(each, OVERFLOWS) for each in map(producer, floats) if each is not None):
            return "its values on the samples would overflow float16"
        if kind(op) in _WIDENING or (kind(op) == "Mul" and op.operands[0] == op.operands[1]):
            return "its result could overflow float16"
        reasons = (_why_constant_stays(self.program, value) for value in floats if is_constant(value))
        if reason := next(filter(None, reasons), None):
            return reason
        if kind(op) not in CONTRACTIONS and self.wide.intersection(floats):
            return "it reads a value that float16 might not hold"
        return None

    def visit(self, op: Any, skip: set[str]) -> None:
        floats = [value for value in op.operands if is_float32(value)]
        if not (floats and len(op.results) and all(map(is_float32, op.results))) or is_constant(op.results[0]):
            return
        reason = self.why_wide(op, floats)
        is_lookup = kind(op) == "Gather" and is_constant(op.operands[0])
        if reason and kind(op) not in _NARROWING and not (is_lookup and isinstance(_source(floats[0]), ops.CONSTEXPR)):
            self.wide.update(op.results)
        if not (kind(op) in CONTRACTIONS or is_lookup or self.computed.intersection(floats)):
            return
        if kind(op) not in CONTRACTIONS | _FOLLOWERS:
            reason = "its op type needs float32"
        elif op in self.scores:
            reason = "it is on the way to a Softmax, where a mask may join"
        if reason := "it is in the list to skip" if kind(op) in skip else read(op, FLOAT32) or reason:
            write(op, FLOAT32, reason)
            return
        operands = [self.half(value) if is_float32(value) else value for value in op.operands]
        with before(op):
            narrow = rebuild(op, operands, [tensor_type(shape_of(result), np.float16) for result in op.results])
            for result, half in zip(op.results, narrow.results, strict=True):
                widened = onnx_op("Cast", [half], result.type, to=_ONNX_FLOAT32)
                replace(result, widened)
                self.halves[widened] = half
                self.computed.add(widened)


@dataclass(frozen=True)
class ComputeFloat16(Pass):
    name = "compute-float16"

    skip: str = ""  # op types that stay in float32, joined by "+"

    def __call__(self, program: Program) -> None:
        nodes = [op for op in program.all_ops() if op.operation.name == "torch.operator"]
        skip, kinds = set(filter(None, self.skip.split("+"))), sorted(set(map(kind, nodes)))
        for unknown in sorted(skip.difference(kinds)):
            raise Error(f"compute-float16 cannot skip {unknown!r}: the model has none. {suggest(unknown, kinds)}")
        narrower = _Narrower(program)
        for op in nodes:
            if any(isinstance(producer(value), ops.Dequantize | ops.DynamicDequantize) for value in op.operands):
                raise Error(f"{node_name(op)} has quantized activations, so it cannot compute in float16. Choose one.")
            narrower.visit(op, skip)
