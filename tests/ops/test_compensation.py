import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from tests.oracle import decode, weighted_error

# One for each encoder and each way of rounding. Each compiles a kernel.
OTHERS = "q4_1", "q3_k", "iq4_nl", "nvfp4", "tq1_0", "iq1_s", "iq3_xxs", "hqq", "fp8"
FORMATS = ["q4_0", "q4_k", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]


def covariance(rng, columns, rows=2000):
    """Of inputs that share a few directions and differ in size, as a model's do."""
    x = rng.standard_normal((rows, 24)) @ rng.standard_normal((24, columns))
    x = (x + rng.standard_normal((rows, columns))) * rng.lognormal(0, 0.5, columns)
    return x.T @ x / rows


def loss(decoded, w, h):
    error = np.asarray(decoded, np.float64) - w
    return (error @ h * error).sum()


def textbook_gptq(w, h):
    """The paper's algorithm, in float64, onto q4_0's grid with scales from the largest weights."""
    w = w.copy()
    factor = np.linalg.cholesky(np.linalg.inv(h + 0.01 * h.diagonal().mean() * np.eye(len(h)))).T
    for column in range(w.shape[1]):
        if column % 32 == 0:
            block = w[:, column : column + 32]
            step = block[np.arange(len(w)), abs(block).argmax(axis=1)] / -8
        rounded = np.clip(np.rint(w[:, column] / step), -8, 7) * step
        error = (w[:, column] - rounded) / factor[column, column]
        w[:, column:] -= np.outer(error, factor[column, column:])
    return w


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_outputs_have_far_less_error_than_with_importance(name, rng):
    w, h = rng.standard_normal((21, 600)), covariance(rng, 600)
    q = nmm.quantize(w, name, covariance=h)
    decoded = decode(q.to_blocks(), name)[:, :600] if nmm.FORMATS[name].in_gguf else q
    assert loss(decoded, w, h) < 0.35 * loss(nmm.quantize(w, name, importance=h.diagonal()), w, h)


def test_it_beats_the_papers_algorithm(rng):
    w, h = rng.standard_normal((32, 256)), covariance(rng, 256)
    assert loss(nmm.quantize(w, "q4_0", covariance=h), w, h) < 0.9 * loss(textbook_gptq(w, h), w, h)


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 300), st.integers(1, 30), st.floats(-200, 200))
def test_singular_statistics_of_any_size_help_and_keep_the_weights_near(n, k, rank, decades):
    rng = np.random.default_rng(k)
    w, x = rng.standard_normal((n, k)), rng.standard_normal((rank, k))
    x *= rng.lognormal(0, 1, k) * (rng.random(k) < 0.8)
    for name in "q4_0", "q4_k":
        q = nmm.quantize(w, name, covariance=x.T @ x * 10**decades)
        assert weighted_error(np.asarray(q), w, 1) < 0.25
        if n * rank >= 20 and k >= 32:
            assert loss(q, w, x.T @ x) < loss(nmm.quantize(w, name), w, x.T @ x)


@pytest.mark.parametrize(
    "h",
    [np.zeros((64, 64)), np.eye(64, dtype=int), np.diag([1e300, 1e-300] * 32)],
    ids=["zeros", "identity", "uneven"],
)
def test_uncorrelated_inputs_leave_the_plain_error(h, rng):
    w = rng.standard_normal((40, 64)) * (np.arange(40) > 0)[:, None]
    decoded, weights = np.asarray(nmm.quantize(w, "q4_0", covariance=h)), h.diagonal() >= h.max()
    assert not decoded[0].any()
    plain = np.asarray(nmm.quantize(w, "q4_0"))
    assert weighted_error(decoded, w, weights) <= weighted_error(plain, w, weights)


def test_a_row_depends_only_on_itself_and_its_experts_covariance(rng, set_threads):
    w, h = rng.standard_normal((3, 23, 300)), np.stack([covariance(rng, 300) for _ in range(3)])
    each, shared = (nmm.quantize(w, "q4_k", covariance=given) for given in (h, h[2]))
    set_threads(1)
    for e in range(3):
        alone = nmm.quantize(w[e, 5:], "q4_k", covariance=h[e])
        assert_array_equal(each[e, 5:].to_blocks(), alone.to_blocks())
    assert_array_equal(shared[2].to_blocks(), each[2].to_blocks())


@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 4, 32)])
def test_empty_weights(shape):
    h = np.zeros((*shape[:-2], shape[-1], shape[-1]))
    assert nmm.quantize(np.zeros(shape), "q4_0", covariance=h).shape == shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"covariance": np.ones(32)}, ValueError, r"shape \(32, 32\), got \(32,\)"),
        ({"covariance": np.ones((2, 32, 32))}, ValueError, "shape"),
        ({"covariance": np.full((32, 32), np.nan)}, ValueError, "finite"),
        ({"covariance": np.diag([np.inf] * 32)}, ValueError, "finite"),
        ({"covariance": -np.eye(32)}, ValueError, "positive semi-definite"),
        ({"covariance": 2 - np.eye(32)}, ValueError, "positive semi-definite"),
        ({"covariance": 1e300 * (1 - np.eye(32))}, ValueError, "positive semi-definite"),
        ({"covariance": np.eye(32, dtype=complex)}, TypeError, "covariance"),
        ({"importance": np.ones(32)}, ValueError, "not both"),
        ({"w": np.full((2, 32), np.nan)}, ValueError, r"w\[0, 0\] is nan"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"quantize.*{message}"):
        nmm.quantize(
            **{"w": np.ones((2, 32)), "format": "q4_0", "covariance": np.eye(32), **change}
        )


def test_a_layer_collects_the_covariance_that_it_is_quantized_with(rng):
    w, x = rng.standard_normal((8, 64), np.float32), rng.standard_normal((1500, 64), np.float32)
    layer = nmm.Linear(w)
    layer.begin_track_stats(covariance=True)
    layer(x[:1100].reshape(2, -1, 64))
    layer(x[1100:])
    h = layer.end_track_stats()
    assert_allclose(h, x.T.astype(np.float64) @ x / len(x), atol=1e-12)
    layer.quantize_in_place("q4_0", covariance=h)
    assert_array_equal(layer.weight.to_blocks(), nmm.quantize(w, "q4_0", covariance=h).to_blocks())


def test_each_expert_collects_its_own_covariance(rng):
    x = rng.standard_normal((3, 32), np.float32)
    layer = nmm.Linear(rng.standard_normal((3, 4, 32), np.float32))
    layer.begin_track_stats(covariance=True)
    layer.gather_forward(x, [[0], [2], [0]])
    wanted = [x[::2].T @ x[::2] / 2, np.zeros((32, 32)), np.outer(x[1], x[1])]
    assert_allclose(layer.end_track_stats(), wanted, atol=1e-6)
