"""`inspect`: what each weight of a model is, and how it is stored."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pyqpipe.analysis.regions import RegionReport, region_report
from pyqpipe.loading import Source, load
from pyqpipe.support.tables import aligned
from qpipe_dialect.attributes import read
from qpipe_dialect.context import ir_context
from qpipe_passes.graph import SKIP, kind, node_name
from qpipe_passes.program import Program
from qpipe_passes.weights.describe import encoding_of
from qpipe_passes.weights.encoding import NOISE
from qpipe_passes.weights.uses import FloatWeight, float_weights, readers, stored_parts

_ZERO = 1e-12


@dataclass(frozen=True)
class WeightInfo:
    name: str
    shape: tuple[int, ...]
    consumers: tuple[tuple[str, str], ...]  # the op type and the name of each
    encoding: str
    bytes: int
    sparsity: float
    distinct_values: int
    error: float  # the norm of the difference from the float weight, as a share of that weight's norm
    skip: str | None  # why it is not compressed

    def cells(self) -> tuple[str, ...]:
        return (
            self.name,
            "x".join(map(str, self.shape)),
            self.encoding,
            f"{self.bytes:,}",
            f"{self.sparsity:.1%}",
            f"{self.distinct_values:,}",
            f"{self.error:.2%} ({-20 * math.log10(self.error):.1f} dB)" if self.error else "0",
            ", ".join(f"{name} ({op_type})" for op_type, name in self.consumers),
        )


@dataclass(frozen=True)
class Inspection:
    weights: tuple[WeightInfo, ...]
    regions: RegionReport

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        heads = ("Weight", "Shape", "Encoding", "Bytes", "Zeros", "Distinct", "Error", "Read by")
        rows = [heads, *(weight.cells() for weight in self.weights)]
        lines = aligned(rows, right=(3, 4, 5))
        lines.append(f"{len(self.weights)} weights in {sum(weight.bytes for weight in self.weights):,} bytes")
        lines += [f"Not compressed: {weight.name}, because {weight.skip}" for weight in self.weights if weight.skip]
        return "\n".join([*lines, str(self.regions)] if self.regions.regions else lines)


def _describe(program: Program, op: FloatWeight) -> WeightInfo:
    values = program.array(op.output)
    return WeightInfo(
        node_name(op),
        values.shape,
        tuple(sorted({(kind(user), node_name(user)) for user in readers(op.output)})),
        encoding_of(op.output),
        sum(program.store[part.key].nbytes for part in stored_parts(op)),
        int(np.count_nonzero(np.abs(values) <= _ZERO)) / values.size,
        len(np.unique(values)),
        math.sqrt(read(op, NOISE, 0.0)),
        read(op, SKIP),
    )


def inspect(model: Source) -> Inspection:
    """Describes each stored float tensor. Its error is the one that was measured when it was compressed."""
    model = load(model)
    with ir_context():
        weights = tuple(_describe(model.program, op) for op in float_weights(model.program))
    return Inspection(weights, region_report(model))
