import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm

mm = nmm.MatMul()
ABILITIES = [getattr(nmm.nn, name) for name in nmm.nn.__all__ if name.startswith("Supports")]


class Negating:
    def forward(self, x):
        return -x


def test_dense_products_broadcast_and_keep_float32(rng):
    a, b = (
        rng.standard_normal((2, 1, 5, 30), np.float32),
        rng.standard_normal((3, 30, 7), np.float32),
    )
    exact = a.astype(np.float64) @ b
    for result, expected in [
        (mm.matmul(a, b), exact),
        (mm.matmul_affine_div(a, b, -3), exact / -3),
        (mm.matmul_affine_mul(a, b, 0.3), exact * 0.3),
    ]:
        assert_allclose(result, expected.astype(np.float32), atol=1e-5, strict=True)


def test_scale_comes_before_rounding():
    x = np.full(4096, 8, np.float16)
    assert mm.matmul_affine_div(x, x, 4096) == mm.matmul_affine_mul(x, x, 1 / 4096) == 64


def test_divisors_whose_reciprocal_exceeds_float32():
    x = np.array([1e-15], np.float32)
    assert_allclose(mm.matmul_affine_div(x, x, 1e-45), 1e15, 1e-6)


def test_integers_take_a_dtype():
    x = np.full(4, 100, np.int8)
    assert mm.matmul(x, x, dtype=np.int32) == 40000
    assert mm.matmul_affine_div(x, x, 8, dtype=np.float32) == 5000
    assert mm.matmul_affine_mul(x, x, 2, dtype=np.float32) == 80000


@pytest.mark.parametrize("scale", [0, 0.0, -0.0, np.float16(0), 1e-320])
def test_refuses_to_divide_by_zero(scale):
    with pytest.raises(ValueError, match="matmul_affine_div: scale must not be zero"):
        mm.matmul_affine_div([1.0], [1.0], scale)


@pytest.mark.parametrize("method", [mm.matmul_affine_div, mm.matmul_affine_mul])
@pytest.mark.parametrize("scale", [None, "2", np.ones(2)])
def test_scale_must_be_a_number(method, scale):
    with pytest.raises(TypeError, match=f"{method.__name__}: scale must be a real number"):
        method([1.0], [1.0], scale)


def test_layers(rng):
    q, bias = nmm.quantize(rng.normal(size=(5, 64)), "q8_0"), rng.normal(size=5)
    x = rng.standard_normal((2, 64), np.float32)
    assert_array_equal(mm.qmatmul(x, nmm.QMatMul(q)), nmm.qmatmul(x, q))
    assert_array_equal(mm.qmethod_matmul(x, nmm.Linear(q, bias)), nmm.qmatmul(x, q, bias=bias))
    assert_array_equal(mm.qmethod_matmul([1.0], Negating()), [-1])


@pytest.mark.parametrize("layer", [np.ones((1, 1)), None, Negating])
def test_refuses_what_is_not_a_layer(layer):
    with pytest.raises(TypeError, match="must be a QMatMul"):
        mm.qmatmul([1.0], layer)
    with pytest.raises(TypeError, match="must be a QuantMethod"):
        mm.qmethod_matmul([1.0], layer)


def test_only_forward_is_required():
    assert isinstance(Negating(), nmm.QuantMethod)
    assert not isinstance(np.ones(1), nmm.QuantMethod)
    assert [isinstance(Negating(), ability) for ability in ABILITIES] == [False] * 6
    assert [isinstance(nmm.Linear([[1.0]]), ability) for ability in ABILITIES] == [True] * 6
