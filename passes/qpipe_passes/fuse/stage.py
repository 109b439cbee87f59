"""The passes that fuse, in their order."""

from qpipe_passes.base import Pass
from qpipe_passes.fuse.attention import FuseAttention
from qpipe_passes.fuse.averages import AveragesToConvs
from qpipe_passes.fuse.contractions import FuseContractions
from qpipe_passes.fuse.elementwise import FuseElementwise
from qpipe_passes.fuse.gather import FuseGather
from qpipe_passes.fuse.layer_norm import FuseLayerNorm
from qpipe_passes.fuse.move_codes import MoveCodes
from qpipe_passes.fuse.pools import FusePools
from qpipe_passes.fuse.products import FuseProducts
from qpipe_passes.fuse.sink_dequantize import SinkDequantize
from qpipe_passes.rewrite.remove_redundant_pairs import RemoveRedundantPairs

STAGE: tuple[Pass, ...] = (
    SinkDequantize(),
    MoveCodes(),
    RemoveRedundantPairs(),
    FuseGather(),
    FuseProducts(),
    FuseAttention(),
    AveragesToConvs(),
    FuseContractions(),
    FuseElementwise(),
    FusePools(),
    FuseLayerNorm(),
)
