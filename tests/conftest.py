"""Runs all of Vulkan under Khronos's validation layer, and fails a test during which that reports anything."""

import os
import re

import pytest

from vulkan_checks import LAYER, has_layer

if has_layer():
    os.environ.setdefault("VK_INSTANCE_LAYERS", LAYER)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    output = "".join(text for title, text in report.sections if title == f"Captured stdout {call.when}")
    if report.passed and (found := re.search(r"Validation (Error|Warning): .*", output)):
        report.outcome, report.longrepr = "failed", found[0]
    return report
