"""What the backends for GPUs share."""

from abc import abstractmethod

from pyqpipe.compiler.backend import Backend, Place, Target
from pyqpipe.session.drivers import GpuDriver
from qpipe_passes.base import Pass
from qpipe_passes.lower.portable.averages import LowerAverages
from qpipe_passes.onnx_ops import OnnxOp
from qpipe_passes.program import Program

_WRONG_ON_GPUS = {"AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"}  # where the fuse stage leaves one


class Gpu(Backend):
    driver: GpuDriver

    def passes(self, target: Target) -> list[Pass]:
        return [*super().passes(target), LowerAverages()]

    def give_notices(self, program: Program, target: Target) -> None:
        for op in program.all_ops():
            if isinstance(op, OnnxOp) and (name := op.op_type) in _WRONG_ON_GPUS:
                program.notice(op, f"IREE's own {name} is used, which has been wrong on GPUs. Validate on the device")

    @abstractmethod
    def misfit(self, target: Target, device: str) -> str | None:
        """Why the GPU at hand, whose name is `device`, cannot run the target."""

    def place(self, target: Target) -> Place:
        name = self.driver.name or ""
        if obstacle := self.driver.obstacle(target.name) or self.misfit(target, name):
            return Place(obstacle=obstacle)
        return Place(f"{name}, in software" if self.driver.is_software else name)
