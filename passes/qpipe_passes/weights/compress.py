"""Replaces each planned weight with its compressed tensors and the constexpr ops that decode them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qpipe_dialect.attributes import read, write
from qpipe_dialect.tensors import static_shape
from qpipe_dialect.weight_ops import Weight
from qpipe_passes.base import Pass
from qpipe_passes.encodings.base import WeightPlan
from qpipe_passes.encodings.parts import Encoded, Parts
from qpipe_passes.graph import before, node_name, replace
from qpipe_passes.numerics.gptq import Layout
from qpipe_passes.numerics.hessians import Hessian
from qpipe_passes.program import Program
from qpipe_passes.weights.decompress import decompress
from qpipe_passes.weights.encode import Job, encode_weight
from qpipe_passes.weights.encoding import NOISE, plan_of
from qpipe_passes.weights.uses import FloatWeight, float_weights

_SLAB = 1 << 20


def _noise(decoded: np.ndarray, weight: np.ndarray) -> float:
    signal = noise = 0.0
    rows = max(1, _SLAB * len(weight) // weight.size)
    for start in range(0, len(weight), rows):
        exact = weight[start : start + rows].astype(np.float64).reshape(-1)
        error = decoded[start : start + rows].reshape(-1) - exact
        signal, noise = signal + np.einsum("i,i", exact, exact), noise + np.einsum("i,i", error, error)
    return noise / signal if signal else 0.0


def substitute(program: Program, op: FloatWeight, plan: WeightPlan, encoded: Encoded) -> FloatWeight:
    """Puts the ops that decode `encoded` in a weight's place. Returns the last, which records the error."""
    parts = Parts(op.key if isinstance(op, Weight) else node_name(op), static_shape(op.output), program.weight)
    with before(op):
        decoded = plan.encoding.decoding_ops(parts, plan, encoded)
    noise = _noise(program.array(decoded), program.array(op.output))
    write(decoded.owner, NOISE, noise + read(op, NOISE, 0.0))  # the errors of two calls are about independent
    replace(op.output, decoded)
    return decoded.owner


def compress_planned(
    program: Program,
    weights: Sequence[FloatWeight],
    inputs: Mapping[FloatWeight, tuple[Layout, Hessian]] | None = None,
) -> list[FloatWeight]:
    """Compresses those that have a plan, by GPTQ where they have `inputs`. Returns the ops that take their places."""
    plans = {op: plan for op in weights if (plan := plan_of(op))}
    jobs = (Job(program.array(op.output), plan, (inputs or {}).get(op)) for op, plan in plans.items())
    results = zip(plans.items(), program.given.mapper(encode_weight, jobs), strict=True)
    return [substitute(program, op, plan, encoded) for (op, plan), encoded in results]


@dataclass(frozen=True)
class CompressWeights(Pass):
    name = "compress-weights"

    fake: bool = False  # store the decoded values as ordinary weights

    def __call__(self, program: Program) -> None:
        compressed = compress_planned(program, float_weights(program))
        for op in compressed if self.fake else ():
            decompress(program, op)
