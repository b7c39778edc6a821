import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numbamm as nmm


@pytest.fixture
def q(rng):
    return nmm.quantize(rng.normal(size=(4, 40, 40)), "q4_0")


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("shape", "tokens", "slots", "middle", "resident"),
    [
        ((5, 40, 100), (), 3, "shared", False),
        ((3, 17, 32), (3,), 2, "each", True),
        ((2, 32, 1), (2, 3), 1, "one", True),
        ((3, 7, 100), (20,), 2, "shared", True),
        ((4, 33, 40), (2, 5), 3, "each", False),
        ((2, 3, 0), (2,), 2, "shared", True),
        ((2, 0, 8), (2,), 2, "each", False),
        ((2, 3, 8), (0,), 2, "shared", False),
        ((2, 3, 8), (2,), 0, "one", True),
    ],
)
def test_matches_numpy(shape, tokens, slots, middle, resident, exact, gpu, rng):
    experts, width, columns = shape
    q = nmm.quantize(rng.normal(size=(experts + 1, width, columns)), "q4_0")[1:]
    axes = {"shared": (), "one": (1,), "each": (slots,)}[middle]
    x = rng.standard_normal((*tokens, *axes, columns), np.float32)
    indices, bias = rng.integers(experts, size=(*tokens, slots)), rng.normal(size=shape[:2])
    held = gpu.asarray(q) if resident else q
    result = nmm.gather_qmatmul(x, held, indices, bias=bias, scale=0.3, exact=exact)
    weights = np.asarray(q, np.float64)[indices]
    rows = x if axes else x[..., None, :]
    expected = 0.3 * (weights @ rows[..., None])[..., 0] + bias[indices]
    assert (result.shape, result.dtype) == (expected.shape, np.float32)
    spread = 0.3 * abs(x).max(initial=0) * np.linalg.norm(weights, axis=-1)
    allowed = spread * (1e-5 if exact else 6 / 127 / 12**0.5) + 1e-6
    assert (abs(result - expected) <= allowed).all()


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "few"), (40, "many")])
def test_all_experts_share_one_launch_and_no_weights_are_copied(tokens, kernel, gpu, rng, launched):
    host = nmm.quantize(rng.normal(size=(4, 1001, 128)), "q4_0")
    x, indices = rng.standard_normal((tokens, 128), np.float32), rng.integers(4, size=(tokens, 2))
    q = gpu.asarray(host)
    launched.clear()
    result = nmm.gather_qmatmul(gpu.asarray(x), q, gpu.asarray(indices)).get()
    assert [name for name in launched if "multiply" in name or "take" in name] == launched[-1:]
    assert kernel in launched[-1]
    expected = np.einsum("tk,tsnk->tsn", x, np.asarray(q)[indices])
    assert np.linalg.norm(result - expected) < 0.01 * np.linalg.norm(expected)


def test_a_nan_stays_with_its_token(gpu, rng, q):
    x = rng.standard_normal((3, 40), np.float32)
    x[1, 5] = np.nan
    is_nan = np.isnan(nmm.gather_qmatmul(x, q, [[0, 1]] * 3))
    assert is_nan[1].all()
    assert not is_nan[::2].any()


def test_out_may_overlap_the_inputs(gpu, rng, q):
    x, bias = rng.standard_normal((2, 2, 2, 40), np.float32)
    indices = [[3, 2], [1, 0]]
    expected = nmm.gather_qmatmul(x, q, indices, bias=bias.reshape(4, 40))
    for which in 0, 1:
        inputs = gpu.asarray(x), gpu.asarray(bias)
        out = inputs[which]
        assert nmm.gather_qmatmul(inputs[0], q, indices, out, bias=inputs[1].reshape(4, 40)) is out
        assert_array_equal(out.get(), expected)


@pytest.mark.parametrize("index", [4, -1])
def test_an_index_on_the_device_is_checked(index, gpu, q, launched):
    with pytest.raises(ValueError, match=rf"gather_qmatmul: indices\[0, 1\] is {index}"):
        nmm.gather_qmatmul(np.ones((1, 40), np.float32), q, gpu.asarray([[0, index]]))
    assert not launched
