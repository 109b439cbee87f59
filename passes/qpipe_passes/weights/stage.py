"""The passes on weights, in their order, and those that run only when asked for."""

from qpipe_passes.base import Pass
from qpipe_passes.weights.compress import CompressWeights

STAGE: tuple[Pass, ...] = (CompressWeights(),)
ON_REQUEST: tuple[Pass, ...] = ()
