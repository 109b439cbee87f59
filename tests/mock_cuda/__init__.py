"""A stand-in for NVIDIA's driver, which enforces its rules and runs PTX on this processor. docs/cuda.md describes it.

python -m mock_cuda FOLDER COMMAND...     builds it in the folder, and runs the command with it
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def environment(folder):
    """Of a process that finds the mock in place of the driver. The folder keeps the kernels that it has translated."""
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["gcc", *flags, HERE / "driver.c", HERE / "threads.c", "-ldl", "-lm", "-lpthread"], check=True)
    if not (link := folder / "libcuda.so").exists():
        link.symlink_to("libcuda.so.1")
    own = {"MOCK_CUDA_FOLDER": folder, "MOCK_CUDA_PYTHON": sys.executable, "MOCK_CUDA_TRANSLATOR": HERE / "ptx.py"}
    return os.environ | {name: str(value) for name, value in own.items()} | {"LD_LIBRARY_PATH": str(folder)}


def driver():
    return ctypes.CDLL("libcuda.so.1")


def count(name):
    """One of the counters in driver.c."""
    return ctypes.c_long.in_dll(driver(), f"mock_{name}").value
