"""Checks of CUDA kernels that need no GPU."""

import dataclasses
import re
import subprocess

from devices import missing
from pyqpipe.compiler import build, ptx
from pyqpipe.compiler.targets import find_target


def emulated(program, architecture="sm_80"):
    """A fused program with its CUDA kernels, compiled for this processor."""
    return build(program, dataclasses.replace(find_target("cpu"), isa=architecture), plain=True)


def spills(compiled, folder):
    """For each generated kernel, the bytes of local memory that ptxas gives it."""
    if not ptx.find_ptxas():
        missing(f"there is no ptxas: {ptx.INSTALL}")
    found = {}
    for text in ptx.modules(compiled):
        (folder / "model.ptx").write_bytes(text)
        command = [
            ptx.find_ptxas(),
            "--verbose",
            f"--gpu-name={find_target(compiled.target).architecture}",
            "model.ptx",
        ]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        pattern = r"properties for ([a-z_]+_\d+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill"
        found |= {name: sum(map(int, sizes)) for name, *sizes in re.findall(pattern, log)}
    return {name: size for name, size in found.items() if not name.startswith("own_address")}  # every file has it
