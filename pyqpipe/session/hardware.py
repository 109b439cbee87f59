"""What this machine has: its processor's features, and its GPUs."""

import ctypes
import functools
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import iree._runtime_libs
import iree.runtime as rt

GPU_REMEDIES = {
    "vulkan": "install the GPU's Vulkan driver, or the software one (on Debian: mesa-vulkan-drivers and libvulkan1)",
    "cuda": "it takes an NVIDIA GPU and its driver",
}


def runtime_tool(name: str) -> Path:
    return Path(iree._runtime_libs.__path__[0]) / name


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def host_features() -> frozenset[str]:
    listing = subprocess.run([runtime_tool("iree-cpuinfo")], capture_output=True, text=True, check=True).stdout
    features = {row[0] for row in map(str.split, listing.splitlines()) if row[1:] == ["1"]}
    linux = Path("/proc/cpuinfo")  # IREE's runtime does not know AVX-VNNI
    if "avx2" in features and linux.exists() and "avx_vnni" in linux.read_text().split():
        features.add("avxvnni")
    return frozenset(features)


@functools.cache
def gpu(api: str) -> dict[str, Any] | None:
    """IREE's record of the first device of "vulkan" or "cuda". A software device comes last."""
    try:
        devices = rt.get_driver(api).query_available_devices()
    except (RuntimeError, ValueError, IndexError):  # no driver
        return None
    return min(devices, key=lambda device: is_software(device["name"]), default=None)


def gpu_name(api: str) -> str | None:
    device = gpu(api)
    return device["name"].partition(" (llvmpipe")[0] if device else None


def is_software(name: str) -> bool:
    return name.lower().startswith(("llvmpipe", "swiftshader"))


def cuda_architecture() -> int | None:
    """The first GPU's compute capability, such as 86. IREE does not tell it, so this asks the driver."""
    if not gpu("cuda"):
        return None
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
    )
    return None if failed else 10 * major.value + minor.value
