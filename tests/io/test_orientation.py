import pytest

from numbamm.io.orientation import transposed_weights


@pytest.mark.parametrize(
    ("transposed", "ordinary"),
    [
        ({"h.0.c_fc.weight": (8, 32), "h.0.c_proj.weight": (8, 8)}, {"wte.weight": (5, 8)}),
        ({}, {"h.0.c_fc.weight": (32, 8), "h.0.c_proj.weight": (8, 32)}),
        ({"e.gate_up_proj": (4, 8, 16), "e.down_proj": (4, 8, 8)}, {}),
        ({}, {"e.gate_up_proj": (4, 16, 8), "e.down_proj": (4, 8, 8)}),
        ({"a.weight": (8, 3)}, {"a.bias": (3,), "b.weight": (3, 3), "b.bias": (3,)}),
        ({"dense.kernel": (8, 8)}, {"embed.embedding": (8, 8)}),
    ],
)
def test_weights_stored_as_k_by_n_are_found(transposed, ordinary):
    assert transposed_weights(transposed | ordinary) == set(transposed)
