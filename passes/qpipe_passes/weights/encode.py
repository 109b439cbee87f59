"""Compresses one weight, from arrays to arrays. It touches no IR, so any process can run it."""

from dataclasses import dataclass

import numpy as np

from qpipe_passes.encodings.base import WeightPlan
from qpipe_passes.encodings.parts import Encoded
from qpipe_passes.numerics.gptq import Feedback, Layout
from qpipe_passes.numerics.hessians import Hessian


@dataclass(frozen=True)
class Job:
    weight: np.ndarray
    plan: WeightPlan
    inputs: tuple[Layout, Hessian] | None = None  # for GPTQ


def encode_weight(job: Job) -> Encoded:
    weight, plan = job.weight, job.plan
    return plan.encoding.encode(
        weight, plan, plan.kept(weight), Feedback(weight.shape, *job.inputs) if job.inputs else None
    )
