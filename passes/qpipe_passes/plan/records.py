"""The plan, as it stands in the IR."""

from qpipe_dialect.attributes import read
from qpipe_dialect.errors import Error
from qpipe_dialect.records import Quantization
from qpipe_passes.program import Program

GROUPS = "qpipe.groups"  # on the function: the parameters of each group, by its name
OPERANDS = "qpipe.operands"  # on a node: for each operand, the group that quantizes it, or unit
DYNAMIC = "qpipe.dynamic"  # on a node: its input takes a run-time scale for each position along this many first axes
BLOCKS = "qpipe.blocks"  # on a node: its input takes a run-time scale for each block of its weight
RESULT = "qpipe.result"  # on a node: the group that quantizes its result for all users
COVERED_BY = (
    "qpipe.covered_by"  # on a node: the tensor whose one fake quantization stands for that of this node's result too
)
MEANS = "qpipe.means"  # on a contraction: the means of the channels of its input, and of its result less the bias
RANGES = "qpipe.ranges"  # on a contraction: what recalibration measured
SHARED_RANGE = "qpipe.shared_range"  # on a contraction: its input has one range with all that bear this number
SMOOTHED_RANGE = "qpipe.smoothed_range"  # on SmoothQuant's Mul: the low and the high end of its result, in float64
SPARE = "qpipe.spare"  # on a node: a group for its float result, for runtimes whose convolution must write codes


class Groups(dict[str, Quantization]):
    """The parameters that operands and results point at."""

    def __init__(self, program: Program) -> None:
        super().__init__(read(program.main, GROUPS, {}))

    def __missing__(self, name: str) -> Quantization:
        raise Error(f"the plan points at the group {name!r}, which {GROUPS} does not hold.")
