"""What compression did to a model."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch_mlir import ir

from pyqpipe.model import header
from qpipe_dialect import ops
from qpipe_dialect.attributes import read
from qpipe_dialect.tensors import dtype_of, shape_of
from qpipe_passes import onnx_ops, pipeline
from qpipe_passes.fuse.planes import LOW_BYTES
from qpipe_passes.graph import SKIP, node_name
from qpipe_passes.plan.cures import Cure, Cures
from qpipe_passes.program import Program
from qpipe_passes.weights.float16 import FLOAT32
from qpipe_passes.weights.uses import FloatWeight

SKIP_HEADS = {"weight": "Not compressed", "node": "Not in integers", "float32": "Not in float16"}


@dataclass(frozen=True)
class Skip:
    kind: str  # "weight" for one that is not compressed, "node" for one not in integers, "float32" if not in float16
    name: str
    reason: str


@dataclass(frozen=True)
class Summary:
    """Multiplies are those of one call, with each dynamic dimension counted as 1."""

    bytes_before: int
    bytes_after: int
    multiplies: int
    integer_multiplies: int
    skips: tuple[Skip, ...]
    notices: tuple[str, ...]
    dynamic: bool = False  # then attention's share grows with the real length
    cures: Cures | None = None

    @property
    def integer_share(self) -> float:
        return self.integer_multiplies / self.multiplies if self.multiplies else 0.0

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "integer_share": self.integer_share}

    def __str__(self) -> str:
        share = self.bytes_after / max(self.bytes_before, 1)
        lines = [
            f"Size: {self.bytes_before:,} -> {self.bytes_after:,} bytes ({share:.1%})",
            f"Multiplies in integers: {self.integer_share:.1%}" + ", with each dynamic dimension as 1" * self.dynamic,
        ]
        lines += _cure_lines(self.cures) if self.cures else []
        names = defaultdict(list)
        for skip in self.skips:
            names[skip.kind, skip.reason].append(skip.name)
        for (what, reason), group in names.items():
            lines.append(f"{SKIP_HEADS[what]}, because {reason}:")
            wrapped = textwrap.wrap(", ".join(group), 108, break_long_words=False, break_on_hyphens=False)
            lines += [f"  {line}" for line in wrapped]
        return "\n".join([*lines, *(f"Notice: {notice}" for notice in self.notices)])


def _price(cures: Sequence[Cure]) -> str:
    shares = {"time": sum(cure.time for cure in cures), "bytes": sum(cure.size for cure in cures)}
    return " and ".join(f"{share:.2%} more {what}" for what, share in shares.items() if share > 0) or "nothing"


def _cure_lines(cures: Cures) -> list[str]:
    if cures.before is None or cures.after is None:
        return [f"Cures: {cures.remark}"] * bool(cures.remark)
    head = f"Cures, by each layer's effect on the outputs in {cures.samples} runs: "
    if cures.chosen:
        head += f"about {cures.before:.0f} -> {cures.after:.0f} dB, for about {_price(cures.chosen)}"
    else:
        head += f"about {min(cures.before, 99):.0f} dB, and none that has a price is worth it"
    lines = [head]
    for cure in cures.chosen:
        why = f"{cure.before:.0f} -> {min(cure.after, 99):.0f} dB by itself, for {_price([cure])}"
        lines.append(f"  {cure.name} for {', '.join(cure.nodes)}: {why}")
    if cures.measured is not None:
        lines.append(f"  measured: {cures.measured:.1f} dB, on a few of the samples that calibrated it")
    return lines + [f"  {cures.remark}"] * bool(cures.remark)


def _count(sizes: Iterable[int | None]) -> int:
    return math.prod(1 if size is None else size for size in sizes)


def multiplies(op: ir.OpView) -> int:
    if isinstance(op, ops.CausalAttention):
        return _count(shape_of(op.query)) * (_count(shape_of(op.key)[:2]) + 1)
    if isinstance(op, ops.Attention):
        keys = shape_of(op.key)[1 if op.tokens_first[1] else 2]
        return (_count(shape_of(op.query)) + _count(shape_of(op.output))) * _count([keys])
    if not isinstance(op, onnx_ops.Contraction | ops.MatMul | ops.BatchMatMul | ops.Conv):
        return 0
    source, weight, result = (shape_of(value) for value in (op.operands[0], op.operands[1], op.result))
    if isinstance(op, onnx_ops.Convolution | ops.Conv):
        return _count(source if isinstance(op, onnx_ops.ConvTranspose) else result) * _count(weight[1:])
    return _count(result) * _count([source[0 if isinstance(op, onnx_ops.Gemm) and op.trans_a else -1]])


def _is_integer(op: ir.OpView) -> bool:
    return dtype_of(op.operands[0]).kind != "f" or (isinstance(op, ops.MatMul) and bool(op.input_block))


def summarize(program: Program) -> Summary:
    skips = tuple(
        Skip("weight" if isinstance(op, FloatWeight) else "node", node_name(op), reason)
        for op in program.all_ops()
        if (reason := read(op, SKIP))
    )
    skips += tuple(Skip("float32", node_name(op), reason) for op in program.all_ops() if (reason := read(op, FLOAT32)))
    fused = pipeline.run(program, "fuse")  # counts what will really run
    counted = (op for op in fused.all_ops() if multiplies(op) and LOW_BYTES not in op.attributes)
    counts = [(multiplies(op), _is_integer(op)) for op in counted]
    return Summary(
        read(program.module, header.SOURCE_BYTES, 0),
        sum(array.nbytes for array in program.store.values()),
        sum(count for count, _ in counts),
        sum(count for count, integer in counts if integer),
        skips,
        tuple(fused.notices),
        any(None in shape_of(value) for value in program.body.arguments),
    )
