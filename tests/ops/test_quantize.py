import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbamm as nmm
from numbamm.formats.table import LAYOUTS
from numbamm.ops.quantize import weight_limits
from tests.oracle import (
    FIXTURES,
    FLOAT_DTYPES,
    GGUF_FORMATS,
    MAIN_FORMATS,
    decode,
    sample_weights,
    weighted_error,
)

ENCODABLE = [name for name in GGUF_FORMATS if nmm.FORMATS[name].can_quantize]


def round_trip(w, name, **options):
    blocks, scale = nmm.quantize(w, name, **options).to_blocks(return_scale=True)
    return decode(blocks, name)[:, : w.shape[-1]] * scale


@pytest.mark.parametrize("name", ENCODABLE)
class TestEveryFormat:
    def test_error_is_no_higher_than_ggmls(self, name):
        weights, importance = sample_weights()
        with np.load(FIXTURES / "ggml.npz") as saved:
            plain, weighted = saved[f"{name} errors"]
        margin = {"q4_0": 0.96, "q2_k": 0.92}.get(name, 1.000001)
        assert weighted_error(round_trip(weights, name), weights, 1) <= margin * plain
        decoded = round_trip(weights, name, importance=importance)
        assert weighted_error(decoded, weights, importance) <= weighted

    @pytest.mark.parametrize(
        "importance",
        [None, np.zeros(300), np.arange(300) % 2 * 1e300],
        ids=["none", "zeros", "uneven"],
    )
    def test_constant_and_tiny_rows(self, name, importance):
        w = np.array([0, -0.0, 1e-39, 1e-20, 1, -1], np.float32)[:, None].repeat(300, axis=1)
        decoded = round_trip(w, name, importance=importance)
        assert not decoded[:2].any()
        np.testing.assert_allclose(decoded[2:4], 0, atol=2e-20)
        np.testing.assert_allclose(decoded[4:, :256], w[4:, :256], rtol=2e-3)

    def test_weights_at_the_limits_survive_and_beyond_them_are_refused(self, name):
        lowest, highest = weight_limits(LAYOUTS[name])
        w = 0.999 * np.array([[lowest] * 256, [highest] * 256, [lowest, highest] * 128])
        decoded = round_trip(w, name)
        np.testing.assert_allclose(decoded[:2], w[:2], rtol=0.2)
        assert weighted_error(decoded[2], w[2], 1) < 0.4
        for bad in 1.001 * lowest, 1.001 * highest, np.nan, np.inf, -np.inf, 1e300:
            w[2, 77] = bad
            with pytest.raises(ValueError, match=r"w\[2, 77\]"):
                nmm.quantize(w, name)

    @pytest.mark.slow
    def test_a_row_does_not_depend_on_its_neighbours_or_the_threads(self, name, rng, set_threads):
        w = rng.standard_normal((70, 1300), np.float32)
        whole = nmm.quantize(w, name).to_blocks()
        set_threads(1)
        np.testing.assert_array_equal(nmm.quantize(w[37:], name).to_blocks(), whole[37:])


@pytest.mark.parametrize(("name", "fits", "too_large"), [("q8_0", 8e6, 1e7), ("q4_0", 5e5, 6e5)])
def test_the_float16_scale_sets_the_limit(name, fits, too_large):
    w = np.zeros((2, 3, 40), np.float32)
    w[1, 2, 35] = fits
    np.testing.assert_allclose(nmm.dequantize(nmm.quantize(w, name)), w, rtol=1e-3)
    w[1, 2, 35] = too_large
    with pytest.raises(ValueError, match=rf"w\[1, 2, 35\] is {too_large}"):
        nmm.quantize(w, name)


@settings(max_examples=40)
@given(st.sampled_from(MAIN_FORMATS), st.integers(1, 40), st.integers(1, 700), st.floats(-3, 4))
def test_any_shape_and_scale(name, rows, columns, decades):
    w = np.random.default_rng(columns).standard_normal((rows, columns)) * 10**decades
    bound = {"q4_0": 0.11, "q4_k": 0.11, "q6_k": 0.03, "q8_0": 0.007}[name]
    assert weighted_error(round_trip(w, name), w, 1) < bound


@pytest.mark.parametrize("columns", [1, 255, 257, 576, 4544])
def test_rows_are_padded_inside(columns, rng):
    w = rng.standard_normal((5, columns))
    q = nmm.quantize(w, "q4_k")
    assert q.shape == nmm.dequantize(q).shape == w.shape
    assert q.nbytes == 5 * 144 * -(-columns // 256)
    assert weighted_error(nmm.dequantize(q), w, 1) < 0.08


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, ">f4"])
def test_dtypes_and_strides(dtype, rng):
    w = rng.standard_normal((70, 40)).astype(dtype)
    for view in w, w.T, w[::2, ::-1], np.broadcast_to(w[0], (3, 40)):
        expected = nmm.quantize(np.ascontiguousarray(view, np.float32), "q4_0").to_blocks()
        np.testing.assert_array_equal(nmm.quantize(view, "q4_0").to_blocks(), expected)


def test_each_expert_has_its_own_importance(rng):
    w, importance = rng.standard_normal((3, 7, 64)), rng.lognormal(0, 2, (3, 64))
    q = nmm.quantize(w, "q4_0", importance=importance)
    for e in range(3):
        alone = nmm.quantize(w[e], "q4_0", importance=importance[e])
        np.testing.assert_array_equal(q[e].to_blocks(), alone.to_blocks())
    unweighted = nmm.dequantize(nmm.quantize(w, "q4_0"))
    errors = [weighted_error(d, w, importance[:, None]) for d in (nmm.dequantize(q), unweighted)]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize("name", ["tq1_0", "tq2_0"])
def test_ternary_weights_are_kept_exactly(name, rng):
    w = rng.integers(-1, 2, (20, 512)) * 0.375
    np.testing.assert_array_equal(round_trip(w, name), w)


@pytest.mark.parametrize(("name", "span", "unit"), [("iq2_s", 16, 1 / 8), ("iq3_s", 32, 1)])
def test_no_point_of_a_grid_is_nearer_than_the_one_chosen(name, span, unit, rng):
    w, importance = rng.standard_normal((4, 256)), rng.uniform(0.1, 1, 256)
    blocks = nmm.quantize(w, name, importance=importance).to_blocks()
    nibbles = blocks[:, -128 // span :, None] >> [0, 4] & 15
    steps = blocks[:, :2].copy().view(np.float16) * (2 * nibbles.reshape(4, -1) + 1) * unit
    maker = getattr(gguf.quants, name.upper())
    maker.init_grid()
    grid = maker.grid.reshape(maker.grid_shape)
    runs = 4, -1, 1, grid.shape[1]
    misses = abs(w).reshape(runs) - steps.repeat(span, axis=1).reshape(runs) * grid
    least = (misses**2 * importance.reshape(runs[1:])).sum(axis=3).min(axis=2).sum()
    assert (importance * (decode(blocks, name) - w) ** 2).sum() == pytest.approx(least, rel=1e-4)


def test_stored_sums_are_the_blocks_sums(rng):
    w = rng.standard_normal((3, 256))
    q8_1 = nmm.quantize(w, "q8_1").to_blocks().reshape(-1, 36)
    sums = q8_1[:, 2:4].copy().view(np.float16)[:, 0]
    np.testing.assert_array_equal(sums, decode(q8_1, "q8_1").sum(axis=1).astype(np.float16))
    q8_k = nmm.quantize(w, "q8_k").to_blocks()
    codes = q8_k[:, 4:260].view(np.int8).reshape(3, 16, 16)
    np.testing.assert_array_equal(q8_k[:, 260:].copy().view(np.int16), codes.sum(axis=2))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"w": np.ones(32)}, ValueError),
        ({"w": np.ones((2, 32), int)}, TypeError),
        ({"w": np.ones((2, 32), complex)}, TypeError),
        ({"w": [[1.0], [1.0, 2.0]]}, ValueError),
        ({"w": np.ma.ones((2, 32))}, TypeError),
        ({"format": "q4"}, ValueError),
        ({"format": None}, TypeError),
        ({"importance": np.ones(31)}, ValueError),
        ({"importance": np.ones((2, 32))}, ValueError),
        ({"importance": -np.ones(32)}, ValueError),
        ({"importance": np.full(32, np.nan)}, ValueError),
        ({"importance": ["a"] * 32}, TypeError),
        ({"bits": 8}, ValueError),
        ({"bits": 4.0}, TypeError),
        ({"group_size": 64}, ValueError),
    ],
)
def test_bad_arguments(change, error):
    with pytest.raises(error, match="quantize"):
        nmm.quantize(**{"w": np.ones((2, 32)), "format": "q4_0", **change})
