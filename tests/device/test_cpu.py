"""The CPU's plans beside NumPy in float64, and programs of them."""

import copy
import gc
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from numbamm._arrays import FLOAT32
from numbamm.device.choice import CPU
from numbamm.device.protocol import Step
from numbamm.formats.storage import Storage
from numbamm.nn.loader import Loader
from numbamm.nn.rotation import Rope
from tests.nn import reference


def reordered(q, rng):
    """The same blocks with their columns shuffled, as GPTQ's act-order stores them."""
    order = rng.permutation(q.shape[-1])
    return q._over(Storage.from_blocks(q._storage.layout, q.to_blocks(), None, order), q.shape)


def chain(rng):
    """Steps that add three products to `out`, with their buffers and the sum of their weights."""
    x, out = rng.standard_normal((2, 512), np.float32), CPU.zeros((2, 1024))
    dense = rng.standard_normal((1024, 512), np.float32)
    weights = [dense, q := nmm.quantize(dense, "q8_0"), reordered(q, rng)]
    steps = [Loader(CPU).projection(weight).step(CPU, x, out, add=True) for weight in weights]
    return steps, x, out, sum(map(np.asarray, weights))


def test_a_program_reads_new_values_and_gives_the_bits_of_its_steps(rng, set_threads):
    steps, x, out, weights = chain(rng)
    program = CPU.program(steps)
    assert not out.any()
    for threads in 2, 1, 3:
        set_threads(threads)
        x[:], out[:] = rng.standard_normal(x.shape), 0
        for plan, buffers in steps:
            plan(*buffers)
        expected, out[:] = out.copy(), 0
        program()
        assert_array_equal(out, expected)
        assert_allclose(out, x @ weights.T, atol=1.5)
    del steps, plan, buffers
    gc.collect()
    out[:] = 0
    program()
    assert_array_equal(out, expected)
    with pytest.raises(TypeError, match="can't be copied"):
        copy.deepcopy(program)


def test_threads_run_programs_side_by_side():
    def total(_):
        steps, _, out, _ = chain(np.random.default_rng(0))
        program = CPU.program(steps)
        for _ in range(50):
            program()
        return out

    with ThreadPoolExecutor(4) as threads:
        for result in threads.map(total, range(4)):
            assert_array_equal(result, total(0))


def test_a_step_cannot_be_python():
    with pytest.raises(AttributeError):
        CPU.program([Step(np.negative, (np.ones(1), np.ones(1)))])


def test_layer_norm_added_to_a_residual(rng):
    x, weight, bias = rng.standard_normal((3, 5, 37), np.float32)
    x, out = x + 100, np.ones((5, 37), np.float32)
    CPU.norm(5, 37, 1e-5, add=True)(x, weight[0], bias[0], out)
    centred = x - x.mean(-1, keepdims=True, dtype=float)
    assert_allclose(out - 1, reference.rms_norm(centred, weight[0], 1e-5) + bias[0], atol=2e-5)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("elu", lambda v: v if v > 0 else math.expm1(v)),
        ("gelu", lambda v: v * math.erfc(-v / 2**0.5) / 2),
        (
            "gelu_tanh",
            lambda v: v * (1 + math.tanh((2 / math.pi) ** 0.5 * (v + 0.044715 * v**3))) / 2,
        ),
    ],
)
def test_activations(name, function):
    x = np.concatenate([np.linspace(-12, 12, 20001), [-1e30, -200, 200, 1e30]]).astype(np.float32)
    CPU.activate(x.size, name)(x, out := np.empty_like(x))
    assert_allclose(out, [*map(function, x.tolist())], 3e-7, 3e-7)


@pytest.mark.parametrize("width", [32, 96, 1120])
def test_take_gives_the_rows_of_a_table(rng, width):
    dense = rng.standard_normal((37, width)).astype(np.float16)
    q, indices = nmm.quantize(dense, "q8_0"), rng.integers(0, 34, 50)
    for weight in dense, q[3:], reordered(q, rng):
        table, out = Loader(CPU).table(weight), np.full((50, width), np.nan, np.float32)
        CPU.take(table, 50)(indices, out)
        assert_array_equal(out, np.asarray(weight)[indices])
        CPU.take(table, 50, scale=-3.0, add=True)(indices, out)
        assert_array_equal(out, -2 * np.asarray(weight)[indices])


def test_sampling_takes_each_row_by_its_own_settings():
    logits = np.float32([[1, 5, 5, 0], [0, 9, 9, 0], [0, 9, 9, 0], [0, np.nan, 1, 2]])
    rules = np.array([[0, 4, 1, 0.9], [1, 2, 1, 0.1], [1, 2, 1, 0.9], [0, 4, 1, 0.5]])
    CPU.sample(4, 4)(logits, rules, tokens := np.empty(4, np.int64))
    assert tokens.tolist() == [1, 1, 2, 0]
    assert np.isnan(rules[:, 3]).tolist() == [False, False, False, True]


@pytest.mark.parametrize("place", [0, 4999, 10_006])
@pytest.mark.parametrize("temperature", [0, 1])
def test_sampling_sees_every_logit_of_a_long_row(rng, place, temperature):
    logits = np.tile(rng.standard_normal(10_007, np.float32), (5, 1))
    logits[3:] = -np.inf
    logits[:4, place] = 99, np.nan, np.inf, -99
    rules = np.tile([temperature, 40, 1, 0.5], (5, 1))
    CPU.sample(5, 10_007)(logits, rules, tokens := np.empty(5, np.int64))
    assert tokens.tolist() == [place, 0, 0, place, 0]
    assert np.isnan(rules[:, 3]).tolist() == [False, True, True, False, True]


def test_float16_is_cast_as_numpy_casts_it(rng):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_array_equal(CPU.put(halves, FLOAT32), halves.astype(FLOAT32), strict=True)
    bits = rng.integers(1 << 32, size=50_001, dtype=np.uint32)
    for floats in bits.view(FLOAT32), (bits & ~np.uint32(0xFFF)).view(FLOAT32):  # and with ties
        with np.errstate(all="ignore"):
            assert_array_equal(CPU.put(floats, np.float16), floats.astype(np.float16), strict=True)


@pytest.mark.parametrize("normalise", [False, True])
def test_routing(rng, normalise):
    logits = rng.integers(-9, 9, (40, 13)).astype(np.float32)
    indices, weights = np.empty((40, 4), np.int64), np.empty((40, 4), np.float32)
    CPU.route(40, 13, 4, normalise)(logits, indices, weights)
    assert_array_equal(indices, np.argsort(-logits, kind="stable")[:, :4])
    shares = np.exp(np.take_along_axis(logits, indices, 1))
    assert_allclose(
        weights, shares / (shares if normalise else np.exp(logits)).sum(1)[:, None], 1e-5
    )


def attend(qkv, sizes, length, cuts, gains=(None, None), rope=None):
    """Two sequences through rings, cut into calls at these tokens."""
    (heads, kv_heads, size), width = sizes, qkv[0, 0].size
    rings, results = CPU.rings(2, kv_heads, size, length, FLOAT32, qkv.shape[1]), []
    for first, stop in zip([0, *cuts], [*cuts, qkv.shape[1]], strict=True):
        rows, out = (
            qkv[:, first:stop].reshape(-1, width).copy(),
            CPU.zeros((2, stop - first, heads, size)),
        )
        plan = CPU.attention(
            *(2, stop - first, *sizes, FLOAT32),
            pitches=(width,) * 3,
            scale=size**-0.5,
            longest=length,
            eps=1e-5,
            interleaved=bool(rope and rope.interleaved),
        )
        parts = np.split(rows, [heads * size, (heads + kv_heads) * size], axis=1)
        rotation = rope and rope.rotation(np.tile(np.arange(first, stop), 2))
        plan(*parts, *gains, rotation, np.c_[rings.table, [first, first]], out)
        results.append(out)
    return np.hstack(results)


@pytest.mark.parametrize("interleaved", [False, True])
def test_attention_normalises_and_rotates_fused_rows(rng, interleaved):
    qkv, gains = rng.standard_normal((2, 60, 8, 16), np.float32), rng.random((2, 16), np.float32)
    rope = Rope.of_base(16, 1e4, interleaved)
    result = attend(qkv, (4, 2, 16), 14, range(3, 60, 3), gains=gains, rope=rope)
    q, k, v = np.split(qkv, [4, 6], axis=2)
    q, k = (
        reference.rope(reference.rms_norm(x, gain, 1e-5), 0, 1e4, interleaved)
        for x, gain in zip((q, k), gains, strict=True)
    )
    assert_allclose(result, reference.attention(q, k, v, 14), atol=1e-5)


@settings(max_examples=25)
@given(
    st.tuples(st.integers(1, 7), st.integers(1, 3), st.sampled_from([1, 20, 64, 72])),
    st.integers(1, 700),
    st.sampled_from([1, 3, 64, 255, 300, 1000]),
    st.integers(1, 5),
    st.integers(0, 2**32),
)
def test_attention_has_the_same_bits_however_it_is_cut(sizes, tokens, length, threads, seed):
    rng, (group, kv_heads, size) = np.random.default_rng(seed), sizes
    heads = group * kv_heads
    qkv = rng.standard_normal((2, tokens, heads + 2 * kv_heads, size), np.float32)
    whole = attend(qkv, (heads, kv_heads, size), length, [])
    q, k, v = np.split(qkv[:1], [heads, heads + kv_heads], axis=2)
    assert_allclose(whole[:1], reference.attention(q, k, v, length), atol=2e-5)
    cuts = sorted({*rng.integers(0, tokens, 3).tolist(), *range(max(tokens - 4, 0), tokens)} - {0})
    before = nmm.get_num_threads()
    nmm.set_num_threads(threads)
    try:
        assert_array_equal(attend(qkv, (heads, kv_heads, size), length, cuts), whole)
    finally:
        nmm.set_num_threads(before)
