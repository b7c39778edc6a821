import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from numbamm.moshi import LogitsProcessor

SHARES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
LOGITS = np.log(SHARES).astype(np.float32)
LOGITS.flags.writeable = False


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5, "top_k": None}, SHARES**2),
        ({"top_k": 2}, [0, 4, 0, 2.5, 0]),
        ({"top_p": 0.7}, [0, 4, 0, 2.5, 2]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 4, 0, 2.5, 0]),
        ({"temperature": 2, "pad_bias": np.log(3)}, SHARES**0.5 * [1, 1, 3, 1, 1]),
        ({"pad_bias": np.log(10), "top_k": 2}, [0, 4, 5, 0, 0]),
        ({"repetition_penalty": 2, "repetition_context": 3}, SHARES ** [1, 2, 1, 2, 1]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_come_in_the_right_shares(options, weights):
    sampler = LogitsProcessor(**{"temperature": 1, "seed": 0} | options)
    counts = np.bincount([sampler.sample(LOGITS, [0, 1, 3, 1], 2) for _ in range(3000)], None, 5)
    assert_allclose(counts / 3000, weights / np.sum(weights), atol=0.025)
    assert (counts > 0).tolist() == (np.array(weights) > 0).tolist()


@settings(max_examples=200)
@given(
    st.integers(1, 3000) | st.integers(3000, 70_000),
    st.sampled_from([1, 2, 25, 250, 5000]),
    st.sampled_from([0, 0.3, 0.95, 1]),
    st.sampled_from([1, 4, 1 << 20]),
)
def test_a_draw_is_that_of_a_stable_sort_even_among_ties(size, k, top_p, levels):
    logits = (np.random.default_rng(size).integers(levels, size=size) * 8 / levels - 4).astype("f4")
    order = np.argsort(-logits, kind="stable")[:k]
    totals = np.exp(logits[order] / np.float64(0.7)).cumsum()
    kept = np.sort(order[: totals.searchsorted(top_p * totals[-1] * (1 - 1e-12)) + 1])
    totals = np.exp(logits[kept] / np.float64(0.7)).cumsum()
    expected = kept[totals.searchsorted(np.random.default_rng(k).random(5) * totals[-1])]
    sampler = LogitsProcessor(0.7, k, k, top_p)
    assert [sampler.sample(logits) for _ in range(5)] == expected.tolist()


def test_greedy_takes_the_first_best_and_ignores_the_pad_bias():
    assert LogitsProcessor(0, pad_bias=100).sample([1, 5, 5, 0], pad_token=3) == 1
    assert LogitsProcessor(0, repetition_penalty=1.5).sample([4.0, 3.0], [0, 0]) == 1
    assert LogitsProcessor(0, repetition_penalty=1.2).sample([4.0, 3.0], [0, 0]) == 0


def test_a_seed_repeats_and_minus_infinity_is_never_drawn(rng):
    logits = rng.standard_normal(2048, np.float32)
    logits[:2000] = logits[-1] = -np.inf
    first, again, other = (
        [sampler.sample(logits) for _ in range(200)]
        for sampler in (LogitsProcessor(seed=seed) for seed in (1, 1, 2))
    )
    assert first == again != other
    assert np.isfinite(logits[first]).all()


@pytest.mark.parametrize("logits", [[], [[1.0]], [0, np.nan], [np.inf, 0], [-np.inf]])
def test_logits_that_mean_nothing_are_refused(logits):
    with pytest.raises(ValueError, match="sample: "):
        LogitsProcessor().sample(logits)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"top_k": -1},
        {"top_k": 1.5},
        {"top_p": 2},
        {"seed": "a"},
        {"repetition_penalty": 0},
        {"pad_bias": np.nan},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        LogitsProcessor(**options)
