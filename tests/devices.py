"""What tests of other targets need from this machine."""

import os

import pytest

from pyqpipe.compiler import ptx
from pyqpipe.compiler.runners import place_of
from pyqpipe.compiler.targets import find_target

os.environ.setdefault("GALLIVM_PERF", "nopt")  # lavapipe would take longer to optimize a shader than to run it


def missing(reason):
    """A skip on a user's machine, and a failure in .ci/run."""
    if os.environ.get("PYQPIPE_REQUIRE_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason)


def runs_here(name):
    return place_of(find_target(name)).device is not None


def need(*names):
    """Each target must run here. For CUDA, its assembler is enough."""
    for name in names:
        if runs_here(name):
            continue
        if not name.startswith("cuda"):
            missing(f"{name} does not run here: {place_of(find_target(name)).obstacle}")
        if not ptx.find_ptxas():
            missing(f"there is neither a GPU nor ptxas: {ptx.INSTALL}")
