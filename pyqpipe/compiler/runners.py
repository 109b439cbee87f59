"""Where a target's files can run on this machine, and starting them there."""

from dataclasses import dataclass

from pyqpipe.compiler import emulator
from pyqpipe.compiler.targets import Target, find_target, missing_features
from pyqpipe.session import Session, hardware
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.drivers import DRIVERS, GpuDriver

Runner = Session | emulator.Emulator


@dataclass(frozen=True)
class Place:
    """The `device` that runs a target here, or else the `obstacle`, with its remedy."""

    device: str | None = None
    obstacle: str | None = None


def _is_emulated(target: Target) -> bool:
    return target.machine == "aarch64" != hardware.machine()


def _gpu_place(target: Target) -> Place:
    driver = DRIVERS[target.api]
    assert isinstance(driver, GpuDriver)
    if obstacle := driver.obstacle(target.name):
        return Place(obstacle=obstacle)
    name, at_hand = driver.name, find_target(target.api)
    if target.subgroup not in (0, at_hand.subgroup):
        return Place(obstacle=f"it is for other devices than {name}")
    if target.api == "cuda" and int(target.architecture[3:]) > int(at_hand.architecture[3:]):
        return Place(obstacle=f"it is for a later GPU than {name}")
    return Place(f"{name}, in software" if driver.is_software else name)


def place_of(target: Target) -> Place:
    if target.api != "cpu":
        return _gpu_place(target)
    if _is_emulated(target):
        missing = emulator.what_to_install()
        return Place(obstacle=f"to emulate Arm: {missing}") if missing else Place(f"{emulator.QEMU}, an emulator")
    if target.machine != hardware.machine():
        return Place(obstacle=f"this processor is {hardware.machine()}")
    lacks = missing_features(target)
    return Place(obstacle=f"this processor lacks {', '.join(lacks)}") if lacks else Place("this processor")


def start(compiled: Compiled) -> Runner:
    """A `Session`, or an emulator for another architecture's file."""
    is_arm = compiled.target.startswith("cpu:arm64")
    return emulator.Emulator(compiled) if is_arm and _is_emulated(find_target(compiled.target)) else Session(compiled)
