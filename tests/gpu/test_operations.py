"""The plans that only models use, against their definitions in float64."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from numbamm.device.protocol import Step
from numbamm.nn.rotation import Rope
from tests.nn import reference

from .weights import Q4_0, Q4_K, nmse, random_array

FLOAT32 = np.dtype(np.float32)


@pytest.fixture
def device(gpu):
    return gpu._device


@pytest.fixture
def run(device):
    """Run a plan on copies of host arrays, and give back all of them."""

    def on_copies(plan, *arrays):
        buffers = [None if a is None else device.put(a, a.dtype) for a in arrays]
        plan(*buffers)
        return [None if buffer is None else device.read(buffer) for buffer in buffers]

    return on_copies


def softmax(x):
    odds = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


ACTIVATIONS = {
    "none": lambda x: x,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_gates(name, device, run):
    x = np.linspace(-12, 12, 900, dtype=np.float32).reshape(3, 300)
    expected = ACTIVATIONS[name](x.astype(np.float64))
    plan = device.activate(x.size, name)
    assert_allclose(run(lambda x: plan(x, x), x)[0], expected, 2e-6, 1e-6)
    plan, out = device.gate(3, 140, 300, name), np.empty((3, 140), np.float32)
    _, gated = run(lambda x, out: plan(x[:, :140], x[:, 150:], out), x, out)
    assert_allclose(gated, expected[:, :140] * x[:, 150:290], 2e-6, 1e-5)


def test_layer_norm_adds_in_place(device, run, rng):
    x, (weight, bias) = rng.standard_normal((2, 2, 70), np.float32)
    plan, centred = device.norm(2, 70, 0.1, add=True), x - x.mean(-1, keepdims=True, dtype=float)
    result = run(lambda x, *rest: plan(x, *rest, x), x, weight, bias)[0]
    assert_allclose(result, x + reference.rms_norm(centred, weight, 0.1) + bias, atol=2e-6)


def test_rows_are_taken_scaled_and_added(device, run, rng):
    q, weights = random_array(Q4_K, 40, 300, rng, order=rng.permutation(300))
    indices, out = rng.integers(35, size=34), rng.standard_normal((34, 300), np.float32)
    halves = weights.astype(np.float16)
    tables = device.matrix(q[5:]._matrix), device.put(halves[5:], np.float16)
    for table, values in zip(tables, (weights, halves), strict=True):
        result = run(device.take(table, 34, scale=0.5, add=True), indices, out)[1]
        assert_allclose(result, out + 0.5 * values[5 + indices].astype(float), atol=1e-6)


@pytest.mark.parametrize("normalise", [False, True])
def test_routing_and_mixing(normalise, device, run, rng):
    logits, k = rng.integers(-4, 4, (3, 70)).astype(np.float32), 35
    logits[2, ::3] = np.nan
    room = np.empty((3, k), np.int64), np.empty((3, k), np.float32)
    _, indices, weights = run(device.route(3, 70, k, normalise), logits, *room)
    assert_array_equal(indices, np.argsort(-logits, kind="stable")[:, :k])
    expected = np.take_along_axis(softmax(logits), indices, -1)
    assert_allclose(weights, expected / expected.sum(-1, keepdims=True) ** normalise, 1e-5)
    x, out = rng.standard_normal((2, k, 9), np.float32), np.ones((2, 9), np.float32)
    mixed = run(device.mix(2, k, 9), x, weights[:2], out)[2]
    assert_allclose(mixed, 1 + np.einsum("rk,rkw->rw", weights[:2], x), atol=1e-6)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("rows", [4, 14, 300])
def test_a_replay_follows_indices_that_only_the_device_has(rows, is_dense, device, rng):
    q, weights = random_array(Q4_0, 5 * 20, 64, rng)
    weights = weights.astype(np.float32).reshape(5, 20, 64)
    parts = [*weights] if is_dense else [q[at : at + 20]._matrix for at in range(0, 100, 20)]
    x, bias = rng.standard_normal((rows // 2, 64), np.float32), rng.standard_normal((5, 20))
    plan = device.experts(device.stack(parts, 5), 5, rows, 2, has_bias=True)
    indices, out = device.zeros((rows,), np.int64), device.zeros((rows, 20))
    replay = device.program([Step(plan, (device.put(x, FLOAT32), indices, device.bias(bias), out))])
    for chosen in rng.choice([0, 1, 3, 4], rows), np.full(rows, 2):
        device.write(indices, chosen)
        replay()
        expected = np.einsum("rk,rnk->rn", x.repeat(2, 0), weights[chosen]) + bias[chosen]
        assert nmse(device.read(out), expected) < (1e-12 if is_dense else 1e-4)


def test_a_programs_steps_share_their_temporaries(gpu, device, rng):
    q, weights = random_array(Q4_0, 64, 64, rng)
    x = rng.standard_normal((9, 64), np.float32)
    plan, given, out = (
        device.linear(device.matrix(q._matrix), 9, add=True),
        *map(device.put, (x, 0 * x), [FLOAT32] * 2),
    )
    used = [gpu.memory_stats().used]
    programs = []
    for count in 1, 3:
        programs.append(device.program([Step(plan, (given, None, out))] * count))
        used.append(gpu.memory_stats().used)
    assert used[2] - used[1] == used[1] - used[0] > 0
    programs[1]()
    assert nmse(device.read(out), 3 * x @ weights.T) < 1e-5


def test_overlapping_rows_make_a_convolution(device, run, rng):
    x, weight = rng.standard_normal(36, np.float32), rng.standard_normal((5, 12), np.float32)
    plan = device.linear(device.matrix(weight), 7, hop=4)
    windows = np.lib.stride_tricks.sliding_window_view(x, 12)[::4]
    result = run(plan, x, None, np.empty((7, 5), np.float32))[2]
    assert_allclose(result, windows @ weight.T, atol=1e-5)


def kept_odds(logits, temperature, k, top_p):
    order = np.argsort(-logits, kind="stable")[: int(k)]
    odds, kept = softmax(logits[order] / temperature), np.zeros(len(logits))
    kept[order] = odds * (np.cumsum(odds) - odds < max(top_p, 1e-30))
    return kept / kept.sum()


def test_a_draw_inverts_the_distribution_that_is_kept(device, run, rng):
    length = 8300  # more than a block takes at once
    smooth, tied = 3 * rng.standard_normal(length), rng.integers(-40, 3, length)
    cases = [(smooth, 0.8, length, 1), (smooth, 2, 50, 0.7), (tied, 1, 300, 1), (tied, 1, 900, 0.6)]
    logits = np.float32([case[0] for case in cases])
    logits[:, ::7] = -np.inf
    settings = np.array([(*case[1:], 0.0) for case in cases])
    odds = [kept_odds(row, *own[:3]) for row, own in zip(logits, settings, strict=True)]
    expected = [
        np.flatnonzero(row > 1e-3)[place] for row, place in zip(odds, (9, 0, -1, 77), strict=True)
    ]
    for own, row, token in zip(settings, odds, expected, strict=True):
        own[3] = row[:token].sum() + row[token] / 2
    tokens = run(device.sample(4, length), logits, settings, np.empty(4, np.int64))[2]
    assert_array_equal(tokens, expected)


def test_greedy_extreme_and_spoiled_draws(device, run):
    logits = np.float32([[1, 5, 5, 2]] * 4 + [[1, np.nan, 9, 2], [1, np.inf, 9, 2], [-np.inf] * 4])
    almost = np.nextafter(1, 0)
    settings = np.array(
        [(0, 4, 1, 0.9), (1e-300, 4, 1, almost), (1, 4, 0, almost), (1e300, 4, 1, almost)]
        + [(1, 4, 1, 0.5)] * 3
    )
    _, after, tokens = run(device.sample(7, 4), logits, settings, np.empty(7, np.int64))
    assert tokens.tolist() == [1, 2, 1, 3, 0, 0, 0]
    assert np.isnan(after[:, 3]).tolist() == [False] * 4 + [True] * 3


@pytest.mark.parametrize(
    ("dtype", "size", "group", "tokens", "error"),
    [
        (np.float32, 22, 2, 3, 1e-5),
        (np.float16, 22, 3, 25, 4e-3),
        (np.float16, 22, 4, 1, 4e-3),
        (ml_dtypes.bfloat16, 256, 1, 9, 4e-2),
        (np.int8, 64, 2, 20, 6e-2),
    ],
)
def test_each_sequence_has_its_own_ring_and_position(
    dtype, size, group, tokens, error, device, rng
):
    """With norms and RoPE. One sequence is ahead, and its short ring wraps."""
    dtype, heads, lengths, interleaved = np.dtype(dtype), 2 * group, (200, 5), bool(tokens % 2)
    rope, gains = Rope.of_base(size, 100.0, interleaved), rng.uniform(0.5, 1.5, (2, size))
    rings = [device.rings(1, 2, size, length, dtype, tokens) for length in lengths]
    qkv = rng.standard_normal((2, 4 * tokens, heads + 4, size), np.float32)
    results, done = [[], []], [0, 0]
    for active in [1], [0, 1], [1, 0], [0, 1]:
        rows = np.concatenate([qkv[n, done[n] : done[n] + tokens] for n in active])
        positions = np.concatenate([done[n] + np.arange(tokens) for n in active])
        table = np.array([(*rings[n].table[0], done[n]) for n in active])
        given, out = device.put(rows, FLOAT32), device.empty((len(rows), heads, size), FLOAT32)
        device.attention(
            *(len(active), tokens, heads, 2, size, dtype),
            pitches=(rows[0].size,) * 3,
            scale=size**-0.5,
            longest=200,
            eps=0.1,
            interleaved=interleaved,
        )(
            *(given, given[:, heads:], given[:, heads + 2 :]),
            *(device.put(a, FLOAT32) for a in (*gains, rope.rotation(positions))),
            *(device.put(table, np.int64), out),
        )
        for n, result in zip(active, np.split(device.read(out), len(active)), strict=True):
            results[n].append(result)
            done[n] += tokens
    for n, length in enumerate(lengths):
        *normed, v = np.split(qkv[n, : done[n]], [heads, heads + 2], 1)
        q, k = (
            reference.rope(reference.rms_norm(x, gain, 0.1), 0, 100.0, interleaved)
            for x, gain in zip(normed, gains, strict=True)
        )
        assert_allclose(
            np.concatenate(results[n]), reference.attention(q, k, v, length), atol=error
        )
