import pytest

from conformance.hard_cases import CASES
from conformance.judging import RIGHT, judge


@pytest.fixture(scope="module")
def verdicts():
    return judge(list(CASES.values()), size=len(CASES))


@pytest.mark.parametrize("name", CASES)
def test_right(verdicts, name):
    assert verdicts[name].kind == RIGHT, verdicts[name]
