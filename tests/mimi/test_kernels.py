"""The codec's kernels beside NumPy in float64."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from numbamm.cpu.codec.activations import Activation, activate
from numbamm.cpu.codec.codebooks import add_centroids, choose, codebook
from numbamm.cpu.codec.product import Matrix, multiply


def among_nans(values):
    """A copy with NaN on either side, and the whole buffer."""
    whole = np.full(values.size + 256, np.nan, np.float32)
    whole[128:-128] = values.ravel()
    return whole[128:-128].reshape(values.shape), whole


@settings(max_examples=60)
@given(
    rows=st.sampled_from([1, 2, 3, 4, 7, 96, 97, 200]),
    outputs=st.sampled_from([1, 7, 32, 33, 64, 300]),
    depth=st.sampled_from([1, 7, 128, 129, 300]),
    hop=st.sampled_from([0, 1, 5]),
    add=st.booleans(),
)
def test_the_product(rows, outputs, depth, hop, add):
    rng, step = np.random.default_rng(0), hop or depth
    weight, bias = (
        rng.standard_normal((outputs, depth), np.float32),
        rng.random(outputs, np.float32),
    )
    x, _ = among_nans(rng.standard_normal((rows - 1) * step + depth))
    out, whole = among_nans(
        rng.random((rows, outputs)) if add else np.full((rows, outputs), np.nan)
    )
    before = out.copy() if add else 0
    multiply(x, Matrix(weight, bias), out, hop=hop, add=add)
    expected = sliding_window_view(x.astype(float), depth)[::step] @ weight.T + bias + before
    np.testing.assert_allclose(out, expected, atol=1e-4)
    assert np.isnan(whole).sum() == 256


def test_a_row_has_the_same_bits_in_any_company(rng, set_threads):
    matrix = Matrix(rng.standard_normal((200, 700), np.float32))
    x = rng.standard_normal((100, 700), np.float32)
    results = []
    for threads, rows in (1, 100), (3, 100), (2, 2), (2, 1):
        set_threads(threads)
        results.append(np.empty((rows, 200), np.float32))
        multiply(x[-rows:], matrix, results[-1])
    assert all(np.array_equal(result, results[0][-len(result) :]) for result in results)


def test_activations():
    x = np.concatenate([np.linspace(-12, 12, 20001), [-1e30, -200, 200, 1e30]]).astype(np.float32)
    wide, out = x.astype(float), np.empty_like(x)
    activate(x, Activation.ELU, out)
    np.testing.assert_allclose(out, np.where(x > 0, x, np.expm1(wide.clip(max=0))), 0, 2e-7)
    activate(x, Activation.GELU, out)
    np.testing.assert_allclose(out, [v * math.erfc(-v / 2**0.5) / 2 for v in wide], 2e-7, 3e-7)


def test_codes_are_the_nearest_and_of_equals_the_first(rng):
    centroids, x = (
        rng.standard_normal((70, 9), np.float32),
        rng.standard_normal((50, 9), np.float32),
    )
    centroids[69] = x[0] = centroids[3]
    book, codes, rest = codebook(centroids), np.empty(50, np.int64), x.copy()
    choose(x, book, np.empty((50, 70), np.float32), codes)
    assert np.array_equal(codes, np.linalg.norm(x[:, None] - centroids, axis=2).argmin(axis=1))
    add_centroids(book, codes, -1, rest)
    assert np.array_equal(rest, x - centroids[codes])
