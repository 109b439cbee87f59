"""The kernel that decodes chosen rows of an embedding table with 8-bit codes."""

import math
from dataclasses import dataclass

import numpy as np

from qpipe_dialect import ops
from qpipe_dialect.tensors import dtype_of
from qpipe_passes.graph import producer
from qpipe_passes.lower.control import for_, in_chunks
from qpipe_passes.lower.cpu.isa import Isa
from qpipe_passes.lower.cpu.kernel import Kernel, share
from qpipe_passes.lower.cpu.memory import CACHE_LINE, Buffer
from qpipe_passes.lower.expr import INDEX, Expr, Index, maximum, minimum, product, select
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor

_AHEAD = 4  # rows


@dataclass(frozen=True)
class GatherKernel(Kernel):
    name = "gather"

    block: tuple[int, ...]

    def emit(self, inputs: list[Buffer], outputs: list[Buffer], scratch: None) -> None:
        (indices, codes, scales, *zero_points), [result] = inputs, outputs
        count, rows, width = product(indices.shape), product(codes.shape[:1]), product(codes.shape[1:])

        def row_of(number: Expr) -> Expr:
            row = indices[minimum(number, count - 1)].astype(INDEX)
            return minimum(maximum(select(row < 0, row + rows, row), 0), rows - 1)  # a bad index reads no other memory

        with for_(*share(count)) as number:
            row, later = row_of(number), codes + row_of(number + _AHEAD) * width
            with for_(0, width, CACHE_LINE) as at:
                later.prefetch(at, level=1)

            def decode(at: Index, lanes: int) -> None:
                outer, inner = (place // size if size else 0 for place, size in zip((row, at), self.block, strict=True))
                values = codes.load(row * width + at, lanes).astype(np.float32)
                for each in zero_points:
                    values = values - each[outer * scales.shape[1] + inner].astype(np.float32)
                result[number * width + at] = values * scales[outer * scales.shape[1] + inner].astype(np.float32)

            in_chunks(width, math.gcd(self.block[1], 4 * self.isa.lanes), decode)


def lower_gather(lowering: Lowering, isa: Isa, op: ops.Gather) -> list[Tensor]:
    """Empty for other encodings, whose rows the portable lowering decodes."""
    table = producer(op.table)
    if not isinstance(table, ops.AffineDequantize) or dtype_of(table.codes).itemsize > 1:
        return []
    if not all(isinstance(part := producer(each), ops.Weight) and not part.bits for each in table.operands):
        return []
    indices, parts = (
        Tensor.of(op.indices),
        [lowering.parameter(lowering.program.array(each)) for each in table.operands],
    )
    shape, kernel = (*indices.shape, parts[0].shape[1]), GatherKernel(isa, table.block)
    return kernel.launch(lowering, [indices, *parts], [(shape, np.float32)], work=product(shape))
