"""Fake-quantized regions: float ops that lie wholly between dequantizes and a quantize, and so could run on codes.

A region is what a walk back from a quantize meets before it comes to dequantizes and constants. A walk that comes to an
input of the model, or to an If or a Loop, finds no region.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch_mlir import ir

from pyqpipe.loading import Source, load
from qpipe_dialect.base import Op
from qpipe_dialect.context import ir_context
from qpipe_dialect.ops import Dequantize, DynamicDequantize, DynamicQuantize, Quantize
from qpipe_dialect.tensors import dtype_of, is_tensor
from qpipe_passes import onnx_ops, pipeline
from qpipe_passes.graph import is_constant, kind, name_of, node_name
from qpipe_passes.op_table import moved_operands
from qpipe_passes.program import Program

_Quantize = Quantize | DynamicQuantize | onnx_ops.QuantizeLinear
_Dequantize = Dequantize | DynamicDequantize | onnx_ops.DequantizeLinear


@dataclass(frozen=True)
class FloatRegion:
    tensor: str  # the input of its quantize
    node: str  # the first op that keeps it in float
    op_type: str


@dataclass(frozen=True)
class RegionReport:
    op_counts: dict[str, int]
    regions: int
    in_float: tuple[FloatRegion, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        if not self.regions:
            return "Fake-quantized regions: none"
        return "\n".join(
            [
                f"Fake-quantized regions: {self.regions}, of which {self.regions - len(self.in_float)} run on codes",
                "  Their ops: " + ", ".join(f"{op_type} {count}" for op_type, count in self.op_counts.items()),
                *(
                    f"  {each.node} ({each.op_type}) keeps the region of {each.tensor} in float"
                    for each in self.in_float
                ),
            ]
        )


def _regions(ops: list[ir.OpView]) -> Iterator[tuple[ir.OpView, int]]:
    """Each quantize that has a region, and the members as a set of bits, by their position in `ops`."""
    members: dict[ir.Value, int] = {}  # only of the values that owe nothing to an input but through a dequantize
    for position, op in enumerate(ops):
        if isinstance(op, _Quantize):
            if members.get(op.operands[0]):
                yield op, members[op.operands[0]]
            continue
        operands = [value for value in op.operands if is_tensor(value)]
        if isinstance(op, _Dequantize) or (len(op.results) and is_constant(op.results[0])):
            members.update(dict.fromkeys(op.results, 0))
        elif not len(op.regions) and all(value in members for value in operands):
            region = 1 << position
            for value in operands:
                region |= members[value]
            members.update(dict.fromkeys(op.results, region))


def _op_counts(ops: list[ir.OpView], regions: list[tuple[ir.OpView, int]]) -> dict[str, int]:
    of_type: defaultdict[str, int] = defaultdict(int)
    for position, op in enumerate(ops):
        of_type[kind(op)] |= 1 << position
    counts = Counter(
        {name: sum((bits & region).bit_count() for _, region in regions) for name, bits in of_type.items()}
    )
    return dict((+counts).most_common())


def fake_quantized_op_counts(model: Source) -> dict[str, int]:
    """How many ops of each ONNX type lie in fake-quantized regions. An op counts once for each region that holds it."""
    program = load(model).program
    with ir_context():
        ops = program.ops()
        return _op_counts(ops, list(_regions(ops)))


def _float_nodes(fused: Program) -> set[str]:
    """The nodes that still compute on floats."""
    names = set()
    for op in fused.ops():
        if isinstance(op, _Quantize | _Dequantize | onnx_ops.Transpose):  # fusion adds transposes under others' names
            continue
        read = list(op.operands)[: 1 if isinstance(op, Op) else None]
        if any(is_tensor(value) and not is_constant(value) and dtype_of(value).kind == "f" for value in read):
            names.add(node_name(op))
    return names


def region_report(model: Source) -> RegionReport:
    """The op counts, and for each region that fusion does not bring wholly onto codes, the op that is to blame."""
    program = load(model).program
    with ir_context():
        ops = program.ops()
        regions = list(_regions(ops))
        names = _float_nodes(pipeline.run(program, "fuse")) if regions else set()
        floats = sum(1 << position for position, op in enumerate(ops) if node_name(op) in names)
        computing = sum(1 << position for position, op in enumerate(ops) if not moved_operands(op))
        in_float = []
        for quantize, region in regions:
            if blamed := region & floats & computing or region & floats:
                first = ops[(blamed & -blamed).bit_length() - 1]
                in_float.append(FloatRegion(name_of(quantize.operands[0]) or "?", node_name(first), kind(first)))
        return RegionReport(_op_counts(ops, regions), len(regions), tuple(in_float))
