import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbamm as nmm
from numbamm.nn import LoraLinear


class Identity:
    def forward(self, x):
        return x


@pytest.fixture
def parts(rng):
    shapes = (20, 64), (20,), (4, 64), (20, 4), (2, 3, 64)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("quantized", [False, True])
def test_unmerged_matches_numpy(parts, quantized):
    weight, bias, a, b, x = parts
    base = nmm.Linear(nmm.quantize(weight, "q4_0") if quantized else weight, bias, exact=True)
    expected = x @ (base.dequantize(np.float64) + 0.25 * b.astype(np.float64) @ a).T + bias
    result = LoraLinear(base, a, b, scale=0.25)(x)
    assert_allclose(result, expected.astype(np.float32), atol=3e-5, strict=True)


def test_merged_agrees_and_leaves_the_base(parts):
    weight, bias, a, b, x = parts
    lora = LoraLinear(nmm.Linear(weight.copy(), bias), a, b, scale=0.25)
    assert_allclose(lora.merge()(x), lora(x), atol=3e-5, strict=True)
    assert_array_equal(lora.base.weight, weight)


@pytest.mark.parametrize("options", [{}, {"format": "q8_0"}])
def test_a_stack_is_merged_with_one_rounding(parts, options):
    weight, _, a, b, _ = parts
    base = nmm.Linear(nmm.quantize(weight, "q4_0"))
    inner = LoraLinear(base, a, b)
    outer = LoraLinear(inner, a[:1], b[:, :1], scale=-3)
    total = base.dequantize() + (outer.delta() + inner.delta())
    expected = nmm.quantize(total, options.get("format", "q4_0"))
    assert_array_equal(outer.merge(**options).weight.to_blocks(), expected.to_blocks())


@pytest.mark.parametrize(("kind", "scale"), [("q4_0", 3e-3), ("q8_0", 1e-4), ("bfloat16", 1e-5)])
def test_a_small_adapter_is_never_rounded_away(rng, kind, scale):
    weight, a, b = rng.normal(size=(16, 64)), rng.normal(size=(4, 64)), rng.normal(size=(16, 4))
    base = nmm.Linear(weight.astype(kind) if kind == "bfloat16" else nmm.quantize(weight, kind))
    lora = LoraLinear(base, a, b, scale=scale)
    for merge in lora.merge, lambda: base.with_delta(lora.delta()):
        with pytest.raises(ValueError, match=f"{kind} is too coarse.*unmerged.*format='float32'"):
            merge()
    change = lora.merge(format="float32").weight - base.dequantize()
    assert_allclose(change, scale * b @ a, atol=3e-7)


@pytest.mark.parametrize("kind", ["q4_0", "float16", "bfloat16"])
@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8"])
def test_a_refusal_measures_every_weight(rng, kind, dtype):
    """The weights are ragged experts, and more than are decoded at once."""
    weight = rng.normal(size=(3, 700, 301))
    base = nmm.Linear(nmm.quantize(weight, kind) if kind == "q4_0" else weight.astype(kind))
    step = {"q4_0": 0.3, "float16": 5e-4, "bfloat16": 4e-3}[kind]
    sizes = np.linspace(0, step, 2100).reshape(3, 700, 1)
    delta = np.asfortranarray(rng.normal(size=weight.shape) * sizes * 0.4, dtype)
    old, wanted = base.dequantize(np.float64), delta.astype(np.float64)
    new = nmm.quantize(old + wanted, kind) if kind == "q4_0" else (old + wanted).astype(kind)
    moved = np.asarray(new, np.float64) - old
    kept = (moved * wanted).sum() / (wanted * wanted).sum()
    error = np.linalg.norm(moved - wanted) / np.linalg.norm(wanted)
    with pytest.raises(ValueError, match=f"{kept:.0%} of it .* error {error:.1f} times"):
        base.with_delta(delta)


def test_an_untrained_adapter_changes_nothing(rng):
    base = nmm.Linear(nmm.quantize(rng.normal(size=(16, 64)), "q4_0"))
    assert LoraLinear(base, np.ones((4, 64)), np.zeros((16, 4))).merge().weight is base.weight


def test_the_inner_product_may_exceed_float16():
    x, a = np.full(2, 300, np.float16), np.full((1, 2), 300, np.float16)
    result = LoraLinear(Identity(), a, np.ones((2, 1), np.float16), scale=0.001)(x)
    assert_array_equal(result, np.full(2, 480, np.float16), strict=True)
    assert_array_equal(x, 300)


def test_merges_into_a_users_layer():
    class Mergeable(Identity):
        def with_delta(self, delta):
            return nmm.QMatMul(np.eye(2) + delta)

    merged = LoraLinear(Mergeable(), [[1.0, 2.0]], [[1.0], [0.0]]).merge()
    assert_array_equal(merged.weight, [[2, 2], [0, 1]])


A, B = np.ones((2, 3)), np.ones((1, 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: LoraLinear(A, A, B), TypeError, "base must be a QuantMethod"),
        (lambda: LoraLinear(Identity(), A.T, B), ValueError, r"\(R, K\) and \(N, R\)"),
        (lambda: LoraLinear(Identity(), A, B[0]), ValueError, r"\(R, K\) and \(N, R\)"),
        (lambda: LoraLinear(nmm.Linear(A), A, B), ValueError, r"base's has shape \(2, 3\)"),
        (lambda: LoraLinear(LoraLinear(Identity(), A, B), A, A.T), ValueError, "base's has"),
        (lambda: LoraLinear(Identity(), A, B, scale=None), TypeError, "scale"),
        (lambda: LoraLinear(Identity(), A, B)(B), ValueError, "x must have shape"),
        (lambda: LoraLinear(Identity(), A, B)(A), ValueError, "base's result must have shape"),
        (lambda: LoraLinear(Identity(), A, B).merge(), TypeError, "with_delta"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
