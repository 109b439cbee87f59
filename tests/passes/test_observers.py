"""Streaming statistics, and the ranges that observers choose from them."""

import numpy as np
import pytest

from qpipe_dialect import reference
from qpipe_passes.numerics import observers
from qpipe_passes.numerics.affine import Codes, activation_parameters
from qpipe_passes.numerics.channels import Channels
from qpipe_passes.numerics.statistics import Statistics

ALL_CODES = [Codes(8, signed, symmetric) for signed in (True, False) for symmetric in (True, False)]


def statistics(*batches):
    result = Statistics()
    for batch in batches:
        result.add(np.asarray(batch, np.float32))
    return result


def squared_error(values, bounds, codes):
    quantization = activation_parameters(*bounds, codes)
    return np.mean((reference.dequantize(reference.quantize(values, quantization), quantization) - values) ** 2)


@pytest.mark.parametrize(
    ("codes", "scale", "zero_point", "expected"),
    [
        (Codes(8, True, True), 2 / 127, 0, [-64, 0, 32, 127]),
        (Codes(8, False, True), 2 / 127, 127, [63, 127, 159, 254]),
        (Codes(8, True, False), 3 / 255, -43, [-128, -43, -1, 127]),
        (Codes(8, False, False), 3 / 255, 85, [0, 85, 127, 255]),
    ],
)
def test_known_parameters_and_codes(codes, scale, zero_point, expected):
    values = np.array([-1, 0, 0.5, 2], np.float32)
    quantization = activation_parameters(*observers.minmax(statistics(values)), codes)
    assert (quantization.scale, quantization.zero_point) == (np.float32(scale), zero_point)
    assert reference.quantize(values, quantization).tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_order_and_size_of_batches_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    values = (rng.standard_t(3, (300, 7)) * 10.0 ** rng.integers(-6, 6)).astype(np.float32)
    parts = np.split(rng.permutation(values), np.sort(rng.choice(np.arange(1, 300), 4, replace=False)))
    whole, pieces, merged = statistics(values), statistics(*parts), Statistics()
    for part in parts:
        merged.merge(Statistics(**vars(statistics(part)) | {"channels": Channels.of(part, 1)}))
    for other in pieces, merged:
        assert (other.low, other.high) == (values.min(), values.max())
        np.testing.assert_array_equal(other.counts, whole.counts)
    np.testing.assert_array_equal(merged.channels.high, values.max(0))
    np.testing.assert_array_equal(merged.channels.mean, values.mean(0, np.float64).astype(np.float32))
    np.testing.assert_allclose(merged.channels.variance, values.var(0, np.float64))


def test_channels_of_images_and_the_ranges_of_their_samples():
    values = np.random.default_rng(0).standard_normal((3, 4, 5, 2)).astype(np.float32)
    channels = Channels.of(values, 1)
    np.testing.assert_array_equal(channels.low, values.min((0, 2, 3)))
    np.testing.assert_allclose(channels.mean, values.mean((0, 2, 3)), atol=1e-6)
    assert channels.row_ranges == pytest.approx(np.square(np.ptp(values, (1, 2, 3))).sum())


@pytest.mark.parametrize("percent", [90, 99, 99.9])
def test_percentile_is_within_a_bin_of_numpys(percent):
    values = np.random.default_rng(0).standard_normal(100_000)
    expected = np.percentile(values, [100 - percent, percent])
    np.testing.assert_allclose(observers.percentile(statistics(values), percent), expected, rtol=2**-7)


@pytest.mark.parametrize("codes", ALL_CODES)
def test_mse_is_as_good_as_a_search_on_the_values(codes):
    values = np.random.default_rng(0).laplace(0.5, 1, 200_000).astype(np.float32)
    tried = [(values.min() * share, values.max() * share) for share in np.linspace(0.4, 1, 13)]
    errors = [squared_error(values, bounds, codes) for bounds in tried]
    assert squared_error(values, observers.mse(statistics(values), codes), codes) <= 1.02 * min(errors) < errors[-1]


@pytest.mark.parametrize("codes", ALL_CODES)
def test_entropy_drops_an_outlier_and_keeps_the_bulk(codes):
    rng = np.random.default_rng(0)
    low, high = observers.entropy(statistics(rng.standard_normal(200_000), [60]), codes)
    assert -6 < low < -3 and 3 < high < 15
    assert observers.entropy(statistics(rng.uniform(-1, 1, 200_000)), codes) == pytest.approx((-1, 1), abs=0.01)


@pytest.mark.parametrize("values", [[0, 0], [3, 3], [-2], [1e-40, 0], [-1e29, 1e29]])
def test_degenerate_tensors_get_usable_parameters(values):
    seen, codes = statistics(values), Codes(8, False, False)
    for bounds in observers.percentile(seen, 99), observers.entropy(seen, codes), observers.mse(seen, codes):
        quantization = activation_parameters(*bounds, codes)
        decoded = reference.dequantize(reference.quantize(np.float32(values), quantization), quantization)
        np.testing.assert_allclose(decoded, values, rtol=0.01, atol=1e-30)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_is_remembered(bad):
    assert statistics([1, 2]).finite
    assert not statistics([1, bad], [2]).finite and not statistics([2], [bad]).finite
