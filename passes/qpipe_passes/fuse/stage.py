"""The passes that fuse, in their order."""

from qpipe_passes.base import Pass
from qpipe_passes.fuse.attention import FuseAttention
from qpipe_passes.fuse.contractions import FuseContractions
from qpipe_passes.fuse.gather import FuseGather
from qpipe_passes.fuse.layer_norm import FuseLayerNorm
from qpipe_passes.fuse.move_codes import MoveCodes
from qpipe_passes.fuse.pools import FusePools

STAGE: tuple[Pass, ...] = (
    MoveCodes(),
    FuseGather(),
    FuseAttention(),
    FuseContractions(),
    FusePools(),
    FuseLayerNorm(),
)
