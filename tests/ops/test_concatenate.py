import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import numbamm as nmm
from tests.oracle import GGUF_FORMATS, random_blocks
from tests.processes import ROOT

DIALECTS = ROOT / "tests" / "dialects" / "fixtures"
ONES = np.ones((2, 3, 32))


def assert_joins_blocks(arrays, axis=0):
    joined = nmm.concatenate(arrays, axis)
    assert joined.shape == np.concatenate([np.empty(q.shape) for q in arrays], axis).shape
    assert (joined.format, joined.group_size) == (arrays[0].format, arrays[0].group_size)
    assert_array_equal(joined._blocks(), np.concatenate([q._blocks() for q in arrays], axis))
    return joined


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_every_gguf_format(name, rng):
    blocks = random_blocks(name, 70, 500, rng)
    q = nmm.QuantizedArray.from_blocks(blocks, name, shape=(70, 500))
    joined = nmm.concatenate([q[:37], q[3:], q[:0], q[16:17]])
    assert_array_equal(joined.to_blocks(), np.concatenate([blocks[:37], blocks[3:], blocks[16:17]]))


@pytest.mark.parametrize(
    "folder", sorted(DIALECTS.glob("*/config.json")), ids=lambda p: p.parent.name
)
def test_every_checkpoints_format(folder):
    for q in nmm.load(folder.parent).values():
        if isinstance(q, nmm.QuantizedArray):
            assert_joins_blocks([q[1:], q, q[:1]])


@settings(max_examples=50)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=4),
    st.integers(-3, 1).filter(lambda n: n != -1),
)
def test_any_lengths_along_any_leading_axis(lengths, axis):
    rng, arrays = np.random.default_rng(lengths), []
    for length in lengths:
        shape = (length, 5) if axis % 3 == 0 else (5, length)
        arrays.append(
            nmm.QuantizedArray.from_blocks(rng.integers(0, 256, (*shape, 36), "u1"), "q4_0")
        )
    assert_joins_blocks(arrays, axis)


def test_long_arrays_that_change_lanes(rng):
    q = nmm.QuantizedArray.from_blocks(random_blocks("q4_0", 9000, 256, rng), "q4_0")
    assert_joins_blocks([q[:5], q, q[7:]])


def test_each_keeps_its_own_scale(rng):
    arrays = [nmm.quantize(rng.normal(0, size, (5, 64)), "nvfp4") for size in (1e-4, 30)]
    arrays.insert(
        0, nmm.QuantizedArray.from_blocks(arrays[1].to_blocks(return_scale=True)[0], "nvfp4")
    )
    assert_array_equal(nmm.concatenate(arrays), np.concatenate([np.asarray(q) for q in arrays]))


def test_act_order_is_kept_and_must_agree():
    q = next(w for w in nmm.load(DIALECTS / "gptq-act-order").values() if hasattr(w, "format"))
    assert_array_equal(nmm.concatenate([q[2:], q[:2]]), np.roll(np.asarray(q), -2, 0))
    description, parts = nmm.ops.stored.take_apart(q)
    other = nmm.ops.stored.put_together(description, parts | {"order": parts["order"][::-1]})
    with pytest.raises(ValueError, match="act-order"):
        nmm.concatenate([q, other])


@pytest.mark.parametrize(
    ("arrays", "axis", "error", "words"),
    [
        (lambda q: [], 0, ValueError, "at least one"),
        (lambda q: q, 0, TypeError, "must be a sequence"),
        (lambda q: [q, ONES], 0, TypeError, "QuantizedArray, got ndarray"),
        (lambda q: [q, nmm.quantize(ONES, "q8_0")], 0, ValueError, "q4_0 and q8_0"),
        (lambda q: [q, nmm.quantize(ONES[..., 1:], "q4_0")], 0, ValueError, "shapes must agree"),
        (lambda q: [q, q[0]], 0, ValueError, "shapes must agree"),
        (lambda q: [q, q], -1, ValueError, "not be the last"),
        (lambda q: [q, q], 3, np.exceptions.AxisError, "out of bounds"),
    ],
)
def test_bad_arguments(arrays, axis, error, words):
    with pytest.raises(error, match=f"concatenate: .*{words}"):
        nmm.concatenate(arrays(nmm.quantize(ONES, "q4_0")), axis)
