"""What the backends for GPUs share."""

from abc import abstractmethod

from pyqpipe.compiler.backend import Backend, Place, Target
from pyqpipe.session.drivers import GpuDriver


class Gpu(Backend):
    driver: GpuDriver

    @abstractmethod
    def misfit(self, target: Target, device: str) -> str | None:
        """Why the GPU at hand, whose name is `device`, cannot run the target."""

    def place(self, target: Target) -> Place:
        name = self.driver.name or ""
        if obstacle := self.driver.obstacle(target.name) or self.misfit(target, name):
            return Place(obstacle=obstacle)
        return Place(f"{name}, in software" if self.driver.is_software else name)
