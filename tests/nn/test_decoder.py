import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from numbamm.nn import KVCache, attention, rms_norm, rope, swiglu
from tests.nn import reference
from tests.processes import run_python
from tests.selection.fences import fenced, needs_mprotect


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", [(1,), (3, 7), (2, 5, 48), (70, 1001), (0, 4)])
def test_rms_norm_and_swiglu_follow_their_definitions(shape):
    x, weight = normal(0, *shape), normal(1, shape[-1])
    assert_allclose(rms_norm(x, weight, 0.1), reference.rms_norm(x, weight, 0.1), rtol=1e-6)
    both = np.concatenate([9 * x, x[..., ::-1]], -1)
    assert_allclose(swiglu(both), reference.swiglu(both), rtol=1e-6)


def test_extreme_values_neither_overflow_nor_vanish():
    assert_allclose(rms_norm(np.float32([[1e30] * 20, [1e-30] * 20]), np.ones(20), 0), 1, 1e-6)
    gates = np.float32([-3e38, -200, -88, 88, 200, 3e38, np.inf, np.nan, 0])
    expected = [0, 0, 0, 88, 200, 3e38, np.inf, np.nan, 0]
    assert_allclose(swiglu(np.append(gates, np.ones(9, np.float32))), expected, 1e-6, 1e-30)
    big = 1e4 * normal(0, 5, 1, 8)
    assert_allclose(attention(big, big, big), reference.attention(big, big, big), rtol=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "offset"), [(2, 0), (22, 5), (64, 4097), (128, 10**9), (8, -3)])
def test_rope_is_a_complex_rotation_at_any_position(size, offset, interleaved):
    x = normal(0, 2, 50, 3, size)
    got = rope(x, offset, base=5e4, interleaved=interleaved)
    assert_allclose(got, reference.rope(x, offset, 5e4, interleaved), atol=3e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ">f4"])
def test_other_dtypes_and_strides_are_rounded_once(dtype):
    x = normal(0, 4, 6, 20).astype(dtype)[::-1, ::2, ::2]
    for call in swiglu, rope, lambda a: rms_norm(a, np.ones(10)), lambda a: attention(a, a, a):
        expected = call(np.ascontiguousarray(x, np.float32)).astype(x.dtype.newbyteorder("="))
        assert_array_equal(call(x), expected, strict=True)


@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 150), st.integers(1, 3), st.integers(1, 40)),
    st.sampled_from([1, 2, 3, 4, 5]),
    st.integers(1, 90),
    st.integers(1, 100),
)
def test_a_ring_is_a_sliding_window_however_tokens_are_cut(shape, group, length, step):
    batch, tokens, heads, size = shape
    q, k, v = normal(0, batch, tokens, heads * group, size), normal(1, *shape), normal(2, *shape)
    cache = KVCache(heads, size, length, np.float32, batch=batch)
    whole = attention(q, k, v, cache)
    assert_allclose(whole, reference.attention(q, k, v, length), atol=1e-5)
    assert cache.position == tokens
    cache.reset()
    cuts = [np.s_[:, first : first + step] for first in range(0, tokens, step)]
    assert_array_equal(np.hstack([attention(q[c], k[c], v[c], cache) for c in cuts]), whole)
    if length >= tokens:
        assert_array_equal(attention(q, k, v), whole)


def stored(x, dtype):
    if dtype != np.int8:
        return x.astype(dtype)
    peak = abs(x).max(-1, keepdims=True)
    return np.rint(x * (127 / peak)) * (peak / 127)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8])
def test_a_narrow_cache_loses_only_its_rounding(dtype, set_threads):
    q, k, v = (normal(seed, 300, 4, 68) for seed in range(3))
    results = []
    for threads in 1, 3:
        set_threads(threads)
        results.append(attention(q, k, v, KVCache(4, 68, 100, dtype), scale=0.2))
    assert_array_equal(*results)
    expected = reference.attention(q, stored(k, dtype), stored(v, dtype), 100, 0.2)
    assert_allclose(results[0], expected, atol=1e-5)
    bytes_each = KVCache(4, 128, 8000, dtype).nbytes / (2 * 4 * 128 * 8000)
    assert 1 <= bytes_each / np.dtype(dtype).itemsize < 1.05


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.float32])
@pytest.mark.parametrize("spoiled", ["k", "v"])
def test_a_nan_reaches_only_the_tokens_that_see_it(dtype, spoiled):
    arrays = {name: normal(0, 120, 1, 8) for name in "qkv"}
    arrays[spoiled][21, 0, 3] = np.nan
    out = attention(**arrays, cache=KVCache(1, 8, 5, dtype))
    assert np.flatnonzero(np.isnan(out).any((1, 2))).tolist() == [21, 22, 23, 24, 25]


def test_float16_refuses_what_it_cannot_hold_and_int8_keeps_zeros():
    x, cache = np.float32([[[1e6, -1e6]]]), KVCache(1, 2, 4)
    for k, v in (x, 0 * x), (0 * x, 1e30 * x):
        with pytest.raises(ValueError, match="holds 65504 at most"):
            attention(x, k, v, cache)
    assert attention(0 * x, x / 16, x / 16, cache).tolist() == [[[62496, -62496]]]
    assert attention(x, 0 * x, 0 * x, KVCache(1, 2, 4, np.int8)).tolist() == [[[0, 0]]]


def test_a_deep_copy_forks_a_cache():
    x, cache = normal(0, 9, 2, 8), KVCache(2, 8, 6)
    attention(x, x, x, cache)
    fork = copy.deepcopy(cache)
    assert_array_equal(attention(-x, x, -x, fork), attention(-x, x, -x, cache))
    with pytest.raises(TypeError, match="can't be pickled"):
        pickle.dumps(cache)


def test_the_longest_window_fits_the_scratch():
    cache, x = KVCache(1, 1, 1 << 18, np.float32), np.ones((1, 3, 1), np.float32)
    cache._position = 1 << 40
    assert_allclose(attention(0 * x, x[:, :1], x[:, :1], cache), x / (1 << 18))


@needs_mprotect
def test_nothing_is_read_outside_the_arguments():
    memory = fenced(np.float32)
    memory[:] = 1
    for x in memory[:42].reshape(7, 1, 6), memory[-42:].reshape(7, 1, 6):
        for result in rms_norm(x, x[-1, 0], 0), attention(x, x, x), rope(x[-1:]):
            assert_allclose(result, 1, rtol=1e-6)
        assert_allclose(swiglu(x), 0.7310586)


X = np.ones((2, 4, 6), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rms_norm(X, np.ones(5)), ValueError, r"weight must have shape \(6,\)"),
        (lambda: rms_norm(X, np.ones(6), -1), ValueError, "eps"),
        (lambda: rms_norm(np.ones(6), np.ones(6)), TypeError, "got float64"),
        (lambda: swiglu(X[..., :5]), ValueError, "must be even"),
        (lambda: rope(X[0]), ValueError, r"\(\.\.\., tokens, heads, D\)"),
        (lambda: rope(X[..., :5]), ValueError, "must be even"),
        (lambda: rope(X, 1.5), TypeError, "offset"),
        (lambda: rope(X, base=0), ValueError, "base"),
        (lambda: attention(X, X[:, :3], X[:, :3]), ValueError, "divisor"),
        (lambda: attention(X, X, X[:1]), ValueError, "divisor"),
        (lambda: attention(X, X[:, :0], X[:, :0]), ValueError, "divisor"),
        (lambda: attention(X, X, X, scale=np.nan), ValueError, "scale"),
        (lambda: attention(X, X, X, KVCache(4, 8, 3)), ValueError, "4 heads of 8"),
        (lambda: attention(X, X, X, KVCache(4, 6, 3, batch=2)), ValueError, "batch of 2"),
        (lambda: attention(X, X, X, []), TypeError, "KVCache or None"),
        (lambda: KVCache(1, 8, 0), ValueError, "length must be from 1 to 262144"),
        (lambda: KVCache(1, 8, 4, np.int16), TypeError, "float16, bfloat16, int8 or float32"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize(("isa", "width"), [("portable", 16), ("avx512-emulated", 64)])
def test_other_vector_widths_get_the_same_answers(isa, width):
    code = """
        from numbamm.cpu.simd import isa
        from tests.moshi.test_sampling import test_a_seed_repeats_and_minus_infinity_is_never_drawn
        from tests.nn.test_decoder import *

        test_rms_norm_and_swiglu_follow_their_definitions((70, 1001))
        test_rope_is_a_complex_rotation_at_any_position(22, 5, True)
        test_a_narrow_cache_loses_only_its_rounding(np.float16, lambda threads: None)
        test_a_seed_repeats_and_minus_infinity_is_never_drawn(np.random.default_rng(0))
        print(isa.vector_bytes)
    """
    assert run_python(code, NUMBAMM_ISA=isa) == f"{width}\n"
