"""The scale that a matrix has on top of its blocks', and weights too small for a format."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import numbamm as nmm
from numbamm.formats.scaled import scaled
from numbamm.formats.table import LAYOUTS
from tests.oracle import decode, nmse, random_array

from_blocks = nmm.QuantizedArray.from_blocks


@pytest.fixture
def experts(rng):
    """Three experts of unlike size, and their weights by `gguf`'s decoder."""
    w = rng.standard_normal((3, 20, 128)) * np.array([1e-4, 1, 1e5])[:, None, None]
    q = nmm.quantize(w, "nvfp4")
    blocks, scale = q.to_blocks(return_scale=True)
    assert scale.shape == (3, 1, 1)
    weights = decode(blocks.reshape(60, -1), "nvfp4").reshape(w.shape) * scale
    assert max(map(nmse, weights, w)) < 0.09**2
    return q, weights


@pytest.mark.parametrize("deviation", [1e-25, 1e-4, 1e-3, 0.017, 0.02, 1, 1e4, 1e14])
def test_nvfp4_has_its_usual_error_at_any_size(deviation, rng):
    w = deviation * rng.standard_normal((32, 512))
    q = nmm.quantize(w.astype(np.float32), "nvfp4")
    assert (q.format, q.nbytes) == ("nvfp4", w.size * 9 // 16)
    assert nmse(nmm.dequantize(q, np.float64) / deviation, w / deviation) < 0.092**2


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 2e15])
def test_nvfp4_names_the_weight_that_it_refuses(bad):
    w = np.full((2, 64), 1e5)
    w[1, 7] = bad
    with pytest.raises(ValueError, match=r"w\[1, 7\]"):
        nmm.quantize(w, "nvfp4")


@pytest.mark.parametrize(
    "key", [..., 0, (2, 5), slice(None, None, -1), (slice(None), 3), slice(0)], ids=str
)
def test_any_rows_keep_their_scale(experts, key, tmp_path):
    q, weights = experts[0][key], experts[1][key]
    nmm.save(tmp_path / "m.safetensors", {"w": q})
    blocks, scale = q.to_blocks(return_scale=True)
    copies = pickle.loads(pickle.dumps(q)), from_blocks(blocks, "nvfp4", scale=scale)
    for copy in q, nmm.load(tmp_path)["w"], *copies:
        np.testing.assert_array_equal(nmm.dequantize(copy), weights)


def test_blocks_never_come_without_a_scale_that_they_need(experts):
    q, weights = experts
    with pytest.raises(ValueError, match="return_scale=True"):
        q[0].to_blocks()
    np.testing.assert_array_equal(decode(q[1].to_blocks(), "nvfp4"), weights[1])


@pytest.mark.parametrize("scale", [np.ones(64), np.ones((3, 1)), "x", 1j])
def test_a_scale_that_does_not_fit(scale):
    with pytest.raises((TypeError, ValueError), match="from_blocks: scale"):
        from_blocks(np.zeros((2, 36), np.uint8), "nvfp4", scale=scale)


def test_products_apply_it(experts, rng):
    (q, weights), x = experts, rng.standard_normal((5, 128), np.float32)
    routed = nmm.gather_qmatmul(x, q, np.tile([0, 1, 2], (5, 1)))
    for e, right in enumerate(x.astype(np.float64) @ weights.swapaxes(1, 2)):
        assert nmse(routed[:, e], right) < 1e-4
        assert nmse(x[:1] @ q[e].T, right[:1]) < 1e-4
    np.testing.assert_array_equal(nmm.Linear(q[0]).embedding([3, 19]), weights[0, [3, 19]])


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_gguf_format_can_have_one(name, rng):
    plain, weights = random_array(name, 18, 512, rng)
    scale = rng.lognormal(0, 3, (18, 1)).astype(np.float32)
    q = from_blocks(plain.to_blocks(), name, scale=scale)
    decoded = scaled(LAYOUTS[name]).decode(q._blocks())
    assert nmse(decoded / scale, weights) < 1e-12
    np.testing.assert_equal(q.to_blocks(return_scale=True), (plain.to_blocks(), scale))


def test_the_committed_sample():
    q = nmm.load(Path(__file__).parents[1] / "io/samples/scaled-v1.safetensors")["w"]
    np.testing.assert_array_equal(nmm.dequantize(q), np.tile([[[6 / 4096]], [[-3 / 512]]], 64))


@pytest.mark.parametrize(
    ("format", "deviation"),
    [("q4_0", 1e-8), ("q8_0", 1e-8), ("affine", 1e-9), ("nvfp4", 1e-60)],
)
def test_weights_that_would_be_erased(format, deviation, rng):
    w = rng.standard_normal((2, 8, 256))
    sparse = w * (rng.random(w.shape) < 0.01)
    for small in w, sparse:
        with pytest.raises(ValueError, match=f"too small for the scales of {format}"):
            nmm.quantize(deviation * small, format)


@pytest.mark.parametrize(("format", "bits"), [("q4_0", None), ("hqq", 1)])
def test_small_weights_that_only_lose_what_the_format_always_does(format, bits, rng):
    w = rng.standard_normal((8, 256))
    errors = [nmse(np.asarray(nmm.quantize(s * w, format, bits=bits)) / s, w) for s in (1, 1e-4)]
    assert errors[1] < 1.1 * errors[0]
    assert not np.asarray(nmm.quantize(0 * w, format, bits=bits)).any()
