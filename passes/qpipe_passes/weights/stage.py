"""The passes on weights, in their order, and those that run only when asked for."""

from qpipe_passes.base import Pass
from qpipe_passes.weights.compress import CompressWeights
from qpipe_passes.weights.decompress import DecompressWeights
from qpipe_passes.weights.float16 import ComputeFloat16
from qpipe_passes.weights.plan_float16 import PlanFloat16
from qpipe_passes.weights.tie import TieWeights
from qpipe_passes.weights.widen import WidenFloat16

STAGE: tuple[Pass, ...] = (CompressWeights(),)
ON_REQUEST: tuple[Pass, ...] = (WidenFloat16(), TieWeights(), PlanFloat16(), ComputeFloat16(), DecompressWeights())
