"""The makers' arrays under the operations that were written for GGUF's."""

import pickle

import numpy as np
import pytest

import numbamm as nmm

from ..oracle import nmse
from .makers import layer_of


@pytest.fixture
def act_order():
    q, weights = layer_of("gptq-act-order")
    return q, weights.astype(np.float64)


@pytest.mark.slow
@pytest.mark.parametrize("key", [slice(5, 20), slice(None, None, -2), [4, 4]], ids=str)
def test_rows_keep_their_order_of_columns(act_order, key, tmp_path, rng):
    q, weights = act_order
    x = rng.standard_normal((3, q.shape[1]), np.float32)
    nmm.save(tmp_path / "m.safetensors", {"w": q[key]})
    for rows in q[key], pickle.loads(pickle.dumps(q[key])), nmm.load(tmp_path)["w"]:
        assert nmse(nmm.dequantize(rows), weights[key]) < 1e-6
        for _ in range(2):  # a repeated call takes a shorter way
            assert nmse(x @ rows.T, x @ weights[key].T) < 2e-4


def test_experts_with_act_order(act_order, rng):
    q, weights = act_order
    x, indices = rng.standard_normal((3, q.shape[1]), np.float32), [[0, 3], [1, 1], [2, 0]]
    experts = np.arange(32).reshape(4, 8)
    reference = np.einsum("tk,tsnk->tsn", x, weights[experts][indices])
    assert nmse(nmm.gather_qmatmul(x, q[experts], indices), reference) < 2e-4


def test_a_linear_layer_with_act_order(act_order):
    q, weights = act_order
    layer, ids = nmm.Linear(q), np.array([[3, 1], [3, 31]])
    assert nmse(layer.embedding(ids), weights[ids]) < 1e-6
    with pytest.raises(ValueError, match=r"Linear.with_delta: .* gptq, .* format='q8_0'"):
        layer.with_delta(weights)
    assert nmse(layer.with_delta(weights, format="q8_0").dequantize(), 2 * weights) < 1e-4
    layer.quantize_in_place("q8_0")
    assert nmse(layer.dequantize(), weights) < 1e-4


def test_a_delta_takes_the_nearest_group_that_can_be_made():
    q, weights = layer_of("hqq/bits_2")
    changed = nmm.Linear(q).with_delta(weights).weight
    assert (q.group_size, changed.group_size, changed.bits) == (16, 32, 2)
    assert nmse(nmm.dequantize(changed), 2.0 * weights) < 0.15
