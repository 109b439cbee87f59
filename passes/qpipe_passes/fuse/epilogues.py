"""Turns the links of a chain into the epilogue of a fused op."""

from collections.abc import Sequence

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops, reference
from qpipe_dialect.records import RESIDUAL_STEPS, Step
from qpipe_passes.graph import codes_of, node_name, only_user, transpose
from qpipe_passes.patterns import Chain, Link
from qpipe_passes.program import Program

Epilogue = tuple[list[Step], list[ir.Value], ir.Value | None]  # the steps, their vectors and their residual


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def quantize_link(op: ops.Quantize) -> Link:
    return Link(op, Step("quantize", quantization=op.quantization))


def closed(chain: Chain) -> list[Link]:
    """The chain's links, and the quantize that alone reads its result, if there is one."""
    closer = only_user(chain.last.result)
    return [*chain.links, quantize_link(closer)] if isinstance(closer, ops.Quantize) else list(chain.links)


def _implies(saturating: Step, clamp: Step) -> bool:
    """Whether saturating to the range of the codes already does what the clamp does."""
    if clamp.kind not in ("relu", "clip") or saturating.quantization is None:
        return False
    bounds = np.array(clamp.numbers or (0, np.inf), np.float32)
    return tuple(reference.quantize(bounds, saturating.quantization)) == saturating.quantization.limits


def epilogue_of(program: Program, links: Sequence[Link], order: Sequence[int]) -> Epilogue:
    """For an op whose axes are transposed by `order`."""
    steps: list[Step] = []
    vectors, residual = [], None
    for link in links:
        step = link.step
        if isinstance(link.extra, np.ndarray):
            vectors.append(program.weight(f"{node_name(link.op)}.{step.kind}", link.extra))
        elif link.extra is not None and step.kind in RESIDUAL_STEPS:
            extra, coding = codes_of(link.extra)
            residual, step = transpose(extra, order), Step(step.kind, quantization=coding)
        elif link.extra is not None:
            vectors.append(link.extra)
        elif steps and _implies(step, steps[-1]):
            steps.pop()
        steps.append(step)
    return steps, vectors, residual
