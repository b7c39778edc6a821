import copy

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from numbamm.nn import KVCache, attention, kv_cache, rms_norm, rope, swiglu
from tests.nn import reference

from .conftest import on_cpu


@pytest.fixture(autouse=True)
def _small_chunks(gpu, monkeypatch):
    """So that a few tokens wrap a ring, and are stored in several launches."""
    monkeypatch.setattr(kv_cache, "_CHUNK", 8)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", [(1,), (2, 5, 48), (7, 1001), (2, 4099), (0, 4)])
def test_rms_norm_and_swiglu_follow_their_definitions(shape, gpu):
    x, weight = normal(0, *shape), normal(1, shape[-1])
    result = rms_norm(gpu.asarray(x), gpu.asarray(weight), 0.1).get()
    assert_allclose(result, reference.rms_norm(x, weight, 0.1), rtol=2e-6)
    both = np.concatenate([9 * x, x[..., ::-1]], -1)
    assert_allclose(swiglu(gpu.asarray(both)).get(), reference.swiglu(both), rtol=5e-6)


def test_extreme_values_neither_overflow_nor_vanish():
    x = np.float32([[1e30] * 20, [1e-30] * 20, [0] * 20])
    assert_allclose(rms_norm(x[:2], np.ones(20), 0), 1, 1e-6)
    assert_allclose(rms_norm(x, np.ones(20), 1e-4), reference.rms_norm(x, 1, 1e-4), 1e-6)
    gates = np.float32([-3e38, -200, -88, 88, 200, 3e38, np.inf, np.nan, 0])
    expected = [0, 0, 0, 88, 200, 3e38, np.inf, np.nan, 0]
    assert_allclose(swiglu(np.append(gates, np.ones(9, np.float32))), expected, 1e-6, 1e-30)
    big = 1e4 * normal(0, 5, 1, 8)
    assert_allclose(attention(big, big, big), reference.attention(big, big, big), rtol=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "offset"), [(2, 0), (22, 5), (128, 10**9)])
def test_rope_is_a_complex_rotation_at_any_position(size, offset, interleaved, gpu):
    x = normal(0, 2, 9, 5, size)
    got = rope(gpu.asarray(x), offset, base=5e4, interleaved=interleaved).get()
    assert_allclose(got, reference.rope(x, offset, 5e4, interleaved), atol=3e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_other_dtypes_and_strides_are_rounded_once(dtype, gpu):
    whole, part = normal(0, 4, 6, 16).astype(dtype), np.s_[::-1, ::2, ::2]
    for call in swiglu, rope, lambda a: rms_norm(a, np.ones(8)), lambda a: attention(a, a, a):
        expected = call(whole[part].astype(np.float32)).astype(dtype)
        assert_array_equal(call(gpu.asarray(whole)[part]).get(), expected, strict=True)
        assert call(gpu.asarray(whole)[part][:0]).shape[0] == 0


@pytest.mark.parametrize(
    ("shape", "group", "length", "step"),
    [((2, 13, 1, 5), 2, 4, 3), ((1, 7, 2, 16), 3, 30, 1), ((1, 20, 1, 23), 1, 1, 11)],
)
def test_a_ring_is_a_sliding_window_however_tokens_are_cut(shape, group, length, step):
    batch, tokens, heads, size = shape
    q = normal(0, batch, tokens, heads * group, size)
    k, v = normal(1, *shape), normal(2, *shape)
    cache = KVCache(heads, size, length, np.float32, batch=batch)
    whole = attention(q, k, v, cache)
    assert_allclose(whole, reference.attention(q, k, v, length), atol=1e-5)
    assert cache.position == tokens
    cache.reset()
    cuts = [np.s_[:, first : first + step] for first in range(0, tokens, step)]
    assert_array_equal(np.hstack([attention(q[c], k[c], v[c], cache) for c in cuts]), whole)


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-5), (ml_dtypes.bfloat16, 3e-2)])
def test_a_long_window_is_split_among_blocks(dtype, error, launched, monkeypatch, context):
    """The first tokens leave most splits empty, and the last see a ring that has wrapped."""
    monkeypatch.setattr("numbamm.gpu.transformer.attention._LEAST_SPLIT", 8)
    monkeypatch.setattr(context.cuda, "multiprocessors", 12)
    q, k, v = (normal(seed, 36, 1, 256) for seed in range(3))
    result = attention(q, k, v, KVCache(1, 256, 26, dtype))
    assert "merge_splits" in launched[-1]
    assert_allclose(result, reference.attention(q, k, v, 26), atol=error)


def stored(x, dtype):
    if dtype != np.int8:
        return x.astype(dtype)
    peak = abs(x).max(-1, keepdims=True)
    return np.rint(x * (127 / peak)) * (peak / 127)


@pytest.mark.parametrize(
    ("dtype", "size", "error"),
    [(np.float16, 128, 1e-3), (ml_dtypes.bfloat16, 256, 1e-2), (np.int8, 52, 2e-2)],
)
def test_a_narrow_cache(dtype, size, error, launched):
    """Single tokens lose only its rounding. A prompt goes to the tensor cores."""
    q, k, v = (normal(seed, 22, 1, size) for seed in range(3))
    cache = KVCache(1, size, 19, dtype)
    expected = reference.attention(q, stored(k, dtype), stored(v, dtype), 19, 0.1)
    assert_allclose(attention(q[:21], k[:21], v[:21], cache, scale=0.1), expected[:21], atol=error)
    assert "attend_tile" in launched[-1]
    assert_allclose(attention(q[21:], k[21:], v[21:], cache, scale=0.1), expected[21:], atol=1e-5)


def test_queries_of_any_size_reach_the_tensor_cores():
    q, k, v = (normal(seed, 8, 1, 8).astype(np.float16) for seed in range(3))
    q = q * np.logspace(-30, 30, 8, dtype=np.float32)[:, None, None]
    assert_allclose(attention(q, k, v, KVCache(1, 8, 8)), reference.attention(q, k, v), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.int8])
@pytest.mark.parametrize("spoiled", ["k", "v"])
def test_a_nan_reaches_only_the_tokens_that_see_it(dtype, spoiled):
    arrays = {name: normal(0, 24, 1, 8) for name in "qkv"}
    arrays[spoiled][2, 0, 3] = np.nan
    out = attention(**arrays, cache=KVCache(1, 8, 5, dtype))
    assert np.flatnonzero(np.isnan(out).any((1, 2))).tolist() == [2, 3, 4, 5, 6]


def test_float16_gives_nan_for_what_it_cannot_hold_and_int8_keeps_zeros():
    x = np.float32([[[1e6, -1e6]]])
    assert np.isnan(attention(0 * x, 0 * x, x, KVCache(1, 2, 4))).all()
    assert not attention(x, 0 * x, 0 * x, KVCache(1, 2, 4, np.int8)).any()


@pytest.mark.parametrize("position", [2**31 - 3, 2**32 - 3, 2**50 + 2**32 - 3])
def test_positions_past_32_bits(position):
    x, cache = normal(0, 12, 1, 8), KVCache(1, 8, 4, np.float32)
    attention(x, x, x, cache)
    cache._position = position - 4
    assert_allclose(attention(x, x, x, cache)[3:], reference.attention(x, x, x, 4)[3:], atol=1e-5)


def test_a_cache_stays_on_its_device_and_forks_there(launched):
    x, cache = normal(0, 9, 2, 8), KVCache(2, 8, 6)
    attention(x, x, x, cache)
    with on_cpu():
        fork = copy.deepcopy(cache)
        assert_array_equal(attention(-x, x, -x, fork), attention(-x, x, -x, cache))
    assert sum("attend_" in name for name in launched) == 6


def test_a_cache_that_the_cpu_filled_is_refused():
    x, cache = normal(0, 3, 2, 8), KVCache(2, 8, 6)
    with on_cpu():
        expected = attention(x, x, x, cache)
    with pytest.raises(ValueError, match="holds 3 positions on the host"):
        attention(x, x, x, cache)
    cache.reset()
    assert_allclose(attention(x, x, x, cache), expected, atol=1e-5)


def test_a_head_too_long_is_refused():
    with pytest.raises(ValueError, match="at most 256 elements, got 264"):
        attention(*[normal(0, 1, 1, 264)] * 3)
