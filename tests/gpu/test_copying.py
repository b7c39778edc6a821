import ml_dtypes
import numpy as np
import pytest

from numbamm.gpu import copying
from numbamm.gpu.copying import contiguous, copy

KEYS = [
    np.s_[1],
    np.s_[..., ::-1],
    np.s_[::2, 1:, None, ::-2, -1],
    np.s_[:, ::2, ::2, ::2],
    np.s_[1, 2, 3, 4],
    np.s_[:, 3:3],
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_views_agree_with_numpy(context, rng, key):
    a = rng.normal(size=(3, 4, 5, 67)).astype(np.float32)
    view = context.tensor(a)[key]
    assert np.array_equal(context.read(contiguous(context, view)), a[key])
    assert np.array_equal(context.read(contiguous(context, view.T)), a[key].T)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (np.float32, np.float16),
        (np.float32, ml_dtypes.bfloat16),
        (np.float16, np.float64),
        (np.int8, np.float32),
        (np.uint8, np.int64),
        (np.int32, bool),
        (bool, np.float16),
    ],
)
def test_conversions_agree_with_numpy(context, rng, old, new):
    a = (rng.normal(size=1100) * 90 * rng.integers(2, size=1100)).astype(np.int64).astype(old)
    if old is np.float32:
        a += rng.random(1100, np.float32)
    assert np.array_equal(context.read(contiguous(context, context.tensor(a), new)), a.astype(new))


def test_a_strided_out_keeps_its_surroundings(context, rng, monkeypatch):
    monkeypatch.setattr(copying, "_MOST_ELEMENTS", 20)
    a, expected = rng.random((7, 9), np.float32), np.zeros((20, 8), np.float32)
    out = context.zeros(expected.shape, np.float32)
    copy(context, context.tensor(a), out[1:19:2, :7].T)
    expected[1:19:2, :7] = a.T
    assert np.array_equal(context.read(out), expected)
