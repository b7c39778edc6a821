import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numbamm as nmm

ONE = nmm.CompressedGradient([0], [1.0], (2,))


@pytest.mark.parametrize("weights", [None, [3, 0, 0.7, 11, 2]])
@pytest.mark.parametrize("last", [np.float32, np.float64])
def test_equals_numpy_in_float64(weights, last, rng):
    shape, packets = (7, 14_001), []
    for count, dtype in zip([0, 5, 98_007, 40_000, 900], [np.float32] * 4 + [last], strict=True):
        indices = np.sort(rng.choice(98_007, count, replace=False))
        packets.append(nmm.CompressedGradient(indices, rng.standard_normal(count, dtype), shape))
    dense = np.array([packet.to_dense() for packet in packets], np.float64)
    expected = np.average(dense, axis=0, weights=weights).astype(last)
    assert_array_equal(nmm.average_gradients(iter(packets), weights), expected, strict=True)


@pytest.mark.parametrize("value", [np.float16(60000), np.float32(3e38), np.float64(2.0**1023)])
@pytest.mark.parametrize("weight", [1, 2.0**1023, 2.0**-1074])
def test_sums_do_not_overflow(value, weight):
    compressor = nmm.GradientCompressor(nmm.GradientCompressionConfig(True), error_feedback=False)
    packets = [compressor.compress(np.array([0, value], value.dtype))] * 8
    assert nmm.average_gradients(packets, [weight] * 8).tolist() == [0, float(value)]


def test_dicts_are_averaged_by_name():
    other = nmm.CompressedGradient([1], [3.0], (2,))
    means = nmm.average_gradients([{"a": ONE, "b": other}, {"b": other, "a": other}])
    assert {name: mean.tolist() for name, mean in means.items()} == {"a": [0.5, 1.5], "b": [0, 3]}


@pytest.mark.parametrize(
    ("packets", "weights", "error"),
    [
        ([], None, ValueError),
        (ONE, None, TypeError),
        ({"a": ONE}, None, TypeError),
        ([np.ones(2)], None, TypeError),
        ([ONE, {"a": ONE}], None, TypeError),
        ([{"a": ONE}, {"b": ONE}], None, ValueError),
        ([ONE, nmm.CompressedGradient([0], [1.0], (1, 2))], None, ValueError),
        ([ONE], [1, 2], ValueError),
        ([ONE], [0], ValueError),
        ([ONE], [np.nan], ValueError),
        ([ONE, ONE], [2, -1], ValueError),
        ([ONE], ["1"], TypeError),
    ],
)
def test_bad_arguments(packets, weights, error):
    with pytest.raises(error, match="average_gradients"):
        nmm.average_gradients(packets, weights)
