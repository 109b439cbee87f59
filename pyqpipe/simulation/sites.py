"""Finds each layer in a compressed model and in its float original."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch_mlir import ir

from pyqpipe.model.summary import multiplies
from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import Quantization
from qpipe_dialect.tensors import is_float32, is_tensor
from qpipe_passes import onnx_ops
from qpipe_passes.graph import defining_op, is_constant, name_of, only_user, producer
from qpipe_passes.op_table import weight_axes
from qpipe_passes.plan.nodes import node_of
from qpipe_passes.plan.options import Node
from qpipe_passes.program import Program
from qpipe_passes.weights.describe import encoding_of
from qpipe_passes.weights.encoding import NOISE
from qpipe_passes.weights.uses import stored_parts

_TIME = {"static": 1.0, "dynamic": 1.3, "none": 4.0}  # of a multiply, roughly, by how the layer's input is quantized
_TIME_OF_WORDS = 2.2


@dataclass(frozen=True)
class Site:
    """A node that multiplies or looks up a weight, with the quantization in front of it. Tensors go by their names."""

    node: Node
    result: str
    sources: tuple[str, ...]  # the float model's tensors that it is computed from, its input first
    quantized: str | None  # the tensor that is quantized, which may be an equalized copy of the input
    weight: str | None  # as the compressed model stores it, so that layers that share one have the same
    scales: str  # of its input: static, dynamic or none
    quantization: Quantization | None
    encoding: str
    bytes_before: int
    bytes: int
    multiplies: int
    weight_noise: float  # as a share of the weight's power

    @property
    def is_equalized(self) -> bool:
        return self.quantized is not None and self.quantized.rstrip("'").endswith(".equalized")

    @property
    def time(self) -> float:
        return self.multiplies * _TIME[self.scales] * (_TIME_OF_WORDS if self._is_wide else 1)

    @property
    def _is_wide(self) -> bool:
        return self.quantization is not None and self.quantization.dtype.endswith("16")

    @property
    def precision(self) -> str:
        coding = {"static": "8-bit input", "dynamic": "8-bit input, run-time scales", "none": ""}[self.scales]
        coding = "16-bit input" if self._is_wide else coding
        return "; ".join(filter(None, (self.encoding, coding))) or "float32"


def _upstream(op: ir.OpView, borders: Collection[str]) -> Iterator[ir.Value]:
    """The operands of `op`, and theirs, as far as constants and the tensors in `borders`."""
    for value in filter(is_tensor, op.operands):
        yield value
        if not is_constant(value) and name_of(value) not in borders and producer(value) is not None:
            yield from _upstream(defining_op(value), borders)


def _with_bias(op: ir.OpView) -> ir.OpView:
    """A MatMul's bias is an op of its own, and bias correction changes it."""
    user = only_user(op.result) if isinstance(op, onnx_ops.MatMul) else None
    return user if user and isinstance(user, onnx_ops.Add) and any(map(is_constant, user.operands)) else op


def _quantized(values: list[ir.Value]) -> str | None:
    found = (op for op in map(producer, values) if isinstance(op, ops.Quantize | ops.DynamicQuantize | ops.RoundBlocks))
    return next((name_of(op.input) for op in found), None)


def _stored_bytes(program: Program, op: ir.OpView | None) -> int:
    return sum(program.store[part.key].nbytes for part in stored_parts(op))


def _is_multiplied(value: ir.Value) -> bool:
    return any(weight_axes(use.owner, use.operand_number) for use in value.uses)


def _weight(program: Program, values: list[ir.Value]) -> ir.OpView | None:
    """The op that gives the weight among these values, if there is one."""
    found = [defining_op(value) for value in values if is_constant(value) and _is_multiplied(value)]
    for position, op in enumerate(found):
        while isinstance(op, onnx_ops.Transpose):
            found[position] = op = defining_op(op.input)
    return max(found, key=lambda op: _stored_bytes(program, op), default=None)


@ir_context()
def find_sites(exact: Program, compressed: Program) -> list[Site]:
    """In the order of the graph. Nodes inside an If or a Loop have no tensors that can be read, and are left out."""
    borders = {name for name, value in exact.values_by_name().items() if not is_constant(value)}
    known, sites = compressed.values_by_name(), []
    for op in exact.ops():
        if not (isinstance(op, onnx_ops.Contraction) or (isinstance(op, onnx_ops.Gather) and node_of(op).weight)):
            continue
        if not is_float32(op.result) or (name := name_of(_with_bias(op).result)) not in known:
            continue
        values = list(_upstream(defining_op(known[name]), borders - {name_of(op.result)}))
        makers = [producer(value) for value in values]
        static = next((each.quantization for each in makers if isinstance(each, ops.Dequantize)), None)
        dynamic = any(isinstance(each, ops.DynamicDequantize | ops.RoundBlocks) for each in makers)
        scales = "dynamic" if dynamic else "static" if static else "none"
        before, weight = _weight(exact, list(filter(is_tensor, op.operands))), _weight(compressed, values)
        if weight is None and scales == "none":
            continue
        sources = (name_of(value) for value in values if not is_constant(value))
        sites.append(
            Site(
                node_of(op),
                name,
                tuple(dict.fromkeys(source for source in sources if source in borders - {name_of(op.result)})),
                _quantized(values),
                None if weight is None else name_of(weight.result),
                scales,
                None if dynamic else static,
                "" if weight is None else encoding_of(weight.result),
                _stored_bytes(exact, before),
                _stored_bytes(compressed, weight),
                multiplies(op),
                0.0 if weight is None else read(weight, NOISE, 0.0),
            )
        )
    return sites
