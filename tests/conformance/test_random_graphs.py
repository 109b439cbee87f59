"""A sample of random graphs. `make test-random` runs thousands."""

from conformance.judging import RIGHT, judge
from conformance.random_graphs.generate import generate


def test_a_sample_is_right():
    verdicts = judge([generate(seed).case() for seed in range(48, 56)])
    assert {name: each for name, each in verdicts.items() if each.kind != RIGHT} == {}
