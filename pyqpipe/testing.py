"""The cross-target check, for users' own pytest suites."""

from collections.abc import Sequence
from typing import Any

from pyqpipe.loading import Source
from pyqpipe.session.compiled import Compiled
from pyqpipe.validation.report import Report
from pyqpipe.validation.validate import validate


def assert_valid(
    model: Source | Compiled,
    reference: Source,
    data: Any,
    targets: Sequence[str] | str | None = None,
    *,
    must_run: bool = False,
    **options: Any,
) -> Report:
    """Runs `validate`, which takes the `options`, and fails the test with the report if anything is wrong.

    If a target could only be compiled, the test is skipped with the reason, or with `must_run`, failed. So give each
    target a test of its own, unless all of them run here.
    """
    import pytest

    __tracebackhide__ = True
    report = validate(model, reference, data, targets, **options)
    unchecked = "; ".join(line for each in report.targets if not each.passed for line in each.lines())
    if report.failed or (unchecked and must_run):
        raise AssertionError(str(report))
    if unchecked:
        pytest.skip(unchecked)
    return report
