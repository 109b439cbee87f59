"""The kernels that pyqpipe generates for one instruction set or GPU architecture."""

from torch_mlir import ir

from qpipe_passes.base import Pass
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor


class KernelSet:
    """This one has no kernels, and so leaves every op to the portable lowering."""

    preparation: tuple[Pass, ...] = ()  # the passes that bring ops into the forms that its kernels take
    by_address = False  # whether its kernels can reach past the part of a buffer that a launch names

    def spelled_out(self) -> "KernelSet":
        """With its own instructions in plain arithmetic, so that any machine can test the kernels."""
        return self

    def keeps_whole(self, lowering: Lowering, op: ir.OpView) -> bool:
        """Whether it has a kernel for an op that is otherwise expanded into simpler ones."""
        return False

    def lower(self, lowering: Lowering, op: ir.OpView) -> list[Tensor]:
        """The op's results, or none if it is left to the portable lowering."""
        return []
