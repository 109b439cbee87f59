"""The passes that plan, in their order."""

from qpipe_passes.base import Pass
from qpipe_passes.plan.activations import PlanActivations
from qpipe_passes.plan.dynamic_scales import PlanDynamicScales
from qpipe_passes.plan.record_means import RecordMeans
from qpipe_passes.plan.share_ranges import ShareRanges
from qpipe_passes.plan.smooth_quant import SmoothQuant
from qpipe_passes.weights.budget import SpendBudget
from qpipe_passes.weights.gptq import Gptq
from qpipe_passes.weights.plan import PlanWeights
from qpipe_passes.weights.repair import Repair

STAGE: tuple[Pass, ...] = (
    PlanWeights(),
    SpendBudget(),
    ShareRanges(),
    RecordMeans(),
    PlanDynamicScales(),
    SmoothQuant(),
    PlanActivations(),
    Repair(),
    Gptq(),
)
