"""Where a target's files can run on this machine, and starting them there."""

from pyqpipe.compiler.backend import Place, Runner, Target
from pyqpipe.compiler.targets import backend_of
from pyqpipe.session.compiled import Compiled

__all__ = ["Place", "Runner", "place_of", "start"]


def place_of(target: Target) -> Place:
    return backend_of(target).place(target)


def start(compiled: Compiled) -> Runner:
    """A `Session`, or an emulator for another architecture's file."""
    return backend_of(Target.of(compiled)).start(compiled)
