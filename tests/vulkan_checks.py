"""Khronos's checks of Vulkan: its validation layer, which conftest.py turns on, and `spirv-val`."""

import glob
import re
import shutil
import struct
import subprocess
import zipfile

from devices import missing

LAYER = "VK_LAYER_KHRONOS_validation"
_MAGIC = struct.pack("<I", 0x07230203)


def has_layer():
    return bool(glob.glob("/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json"))


def shaders(compiled):
    """Each is a vector in a FlatBuffer, so its length in words comes just before it."""
    with zipfile.ZipFile(compiled.path) as archive:
        for data in (archive.read(name) for name in archive.namelist() if not name.endswith(".bin")):
            for start in (found.start() for found in re.finditer(re.escape(_MAGIC), data)):
                yield data[start : start + 4 * struct.unpack_from("<I", data, start - 4)[0]]


def assert_valid_spirv(compiled):
    if not shutil.which("spirv-val") or not has_layer():
        missing("Khronos's tools are not installed (on Debian: spirv-tools and vulkan-validationlayers)")
    found = list(shaders(compiled))
    assert found
    for code in found:
        done = subprocess.run(["spirv-val", "--target-env", "vulkan1.3", "-"], input=code, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[:2000]
