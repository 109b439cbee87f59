"""Makes a model compute in float16, with float32 inputs and outputs.

Contractions start float16, and the cheap ops after them follow, so a value is cast only where the type changes.
What float16 cannot hold stays in float32: masks, epsilons, squares and exponentials, and all that is computed from
them up to the next op that brings the range back.
"""

from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_dialect.errors import Error, suggest
from qpipe_dialect.tensors import is_float32, shape_of, tensor_type
from qpipe_dialect.weight_ops import Cast
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import (
    before,
    is_constant,
    literal,
    node_name,
    onnx_op,
    producer,
    rebuild,
    replace,
    transpose,
)
from qpipe_passes.op_table import PassThrough
from qpipe_passes.plan.ranges import is_fake_quantized
from qpipe_passes.program import Program

FLOAT32 = "qpipe.float32"  # on a node: why it does not compute in float16
OVERFLOWS = "qpipe.overflows"  # on a node: the samples took its result past the range of float16
LARGEST = float(np.finfo(np.float16).max)

_ONNX_FLOAT32, _ONNX_FLOAT16 = 1, 10
_FEW = 400  # in a constant of fewer values, a tiny one may be an epsilon
_Arithmetic = (
    onnx_ops.Add
    | onnx_ops.Sub
    | onnx_ops.Mul
    | onnx_ops.Div
    | onnx_ops.Where
    | onnx_ops.Max
    | onnx_ops.Min
    | onnx_ops.Neg
    | onnx_ops.Abs
)
_Follower = (
    PassThrough
    | _Arithmetic
    | onnx_ops.Activation
    | onnx_ops.Concat
    | onnx_ops.Split
    | onnx_ops.Gather
    | onnx_ops.PRelu
)
_Widening = (
    onnx_ops.Exp
    | onnx_ops.Pow
    | onnx_ops.Reciprocal
    | onnx_ops.ReduceSum
    | onnx_ops.ReduceSumSquare
    | onnx_ops.ReduceProd
    | onnx_ops.CumSum
)
_Narrowing = (
    onnx_ops.Contraction
    | onnx_ops.Softmax
    | onnx_ops.LayerNormalization
    | onnx_ops.Sigmoid
    | onnx_ops.Tanh
    | onnx_ops.Erf
)


def _source(value: ir.Value) -> ir.OpView | None:
    op = producer(value)
    return _source(op.input) if isinstance(op, onnx_ops.Transpose) else op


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


def _before_softmax(program: Program) -> set[ir.OpView]:
    """The ops between scores and their Softmax. A mask joins there, and may come from outside the model."""
    found: set[ir.OpView] = set()
    for op in reversed(program.all_ops()):
        if isinstance(op, onnx_ops.Softmax | onnx_ops.LogSoftmax) or op in found:
            found.update(each for each in map(producer, op.operands) if isinstance(each, _Arithmetic | PassThrough))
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
            elif isinstance(op, onnx_ops.Transpose):
                half = transpose(self.half(op.input), op.order)
            else:
                array = self.program.array(value).astype(np.float16)
                half = self.program.weight(f"{op.key}.float16", array) if isinstance(op, ops.Weight) else literal(array)
        self.halves[value] = half
        return half

    def why_wide(self, op: onnx_ops.OnnxOp, floats: list[ir.Value]) -> str | None:
        if read(op, OVERFLOWS) or any(read(each, OVERFLOWS) for each in map(producer, floats) if each is not None):
            return "its values on the samples would overflow float16"
        if isinstance(op, _Widening) or (isinstance(op, onnx_ops.Mul) and op.left == op.right):
            return "its result could overflow float16"
        reasons = (_why_constant_stays(self.program, value) for value in floats if is_constant(value))
        if reason := next(filter(None, reasons), None):
            return reason
        if not isinstance(op, onnx_ops.Contraction) and self.wide.intersection(floats):
            return "it reads a value that float16 might not hold"
        return None

    def visit(self, op: onnx_ops.OnnxOp, skip: set[str]) -> None:
        floats = [value for value in op.operands if is_float32(value)]
        if not (floats and len(op.results) and all(map(is_float32, op.results))) or is_constant(op.results[0]):
            return
        reason = self.why_wide(op, floats)
        is_lookup = isinstance(op, onnx_ops.Gather) and is_constant(op.input)
        if (
            reason
            and not isinstance(op, _Narrowing)
            and not (is_lookup and isinstance(_source(floats[0]), ops.CONSTEXPR))
        ):
            self.wide.update(op.results)
        if not (isinstance(op, onnx_ops.Contraction) or is_lookup or self.computed.intersection(floats)):
            return
        if not isinstance(op, onnx_ops.Contraction | _Follower):
            reason = "its op type needs float32"
        elif op in self.scores:
            reason = "it is on the way to a Softmax, where a mask may join"
        if reason := "it is in the list to skip" if op.op_type in skip else read(op, FLOAT32) or reason:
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
        nodes = [op for op in program.all_ops() if isinstance(op, onnx_ops.OnnxOp)]
        skip, kinds = set(filter(None, self.skip.split("+"))), sorted({op.op_type for op in nodes})
        for unknown in sorted(skip.difference(kinds)):
            raise Error(f"compute-float16 cannot skip {unknown!r}: the model has none. {suggest(unknown, kinds)}")
        narrower = _Narrower(program)
        for op in nodes:
            if any(map(is_fake_quantized, op.operands)):
                raise Error(f"{node_name(op)} has quantized activations, so it cannot compute in float16. Choose one.")
            narrower.visit(op, skip)
