import copy
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import numbamm as nmm
from tests.oracle import FIXTURES, FLOAT_DTYPES, GGUF_FORMATS, decode, random_array, random_blocks

from_blocks = nmm.QuantizedArray.from_blocks


@pytest.fixture(scope="module")
def experts():
    q, weights = random_array("q4_0", 3 * 21, 40, np.random.default_rng(0))
    return from_blocks(
        q.to_blocks().reshape(3, 21, -1), "Q4_0", shape=(3, 21, 40)
    ), weights.reshape(3, 21, 40)


@pytest.mark.slow
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_dequantize_equals_gguf_on_any_bytes(name, rng):
    blocks = random_blocks(name, 150, 768, rng)
    result, expected = nmm.dequantize(from_blocks(blocks, name)), decode(blocks, name)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dequantize_rounds_as_numpy_does(dtype, rng):
    blocks = random_blocks("q8_0", 300, 96, rng)
    result = nmm.dequantize(from_blocks(blocks, "q8_0", shape=(300, 93)), dtype)
    with np.errstate(all="ignore"):
        expected = decode(blocks, "q8_0")[:, :93].astype(dtype)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.astype(np.float64), expected.astype(np.float64))


def test_attributes(experts):
    q, weights = experts
    assert (q.shape, q.ndim, q.size, len(q)) == ((3, 21, 40), 3, 2520, 3)
    assert (q.format, q.nbytes, q.to_blocks().shape) == ("q4_0", 3 * 21 * 36, (3, 21, 36))
    np.testing.assert_array_equal(np.asarray(q), weights.astype(np.float32), strict=True)
    assert np.asarray(q, np.float64).dtype == np.float64
    assert [part.shape for part in q] == [(21, 40)] * 3
    for name in "shape", "format", "anything":
        with pytest.raises(AttributeError):
            setattr(q, name, 1)


@given(
    st.one_of(
        arrays.basic_indices((3, 21), allow_ellipsis=False, allow_newaxis=True),
        arrays.integer_array_indices((3, 21)),
    )
)
def test_indexing_follows_numpy(experts, key):
    q, weights = experts
    np.testing.assert_array_equal(nmm.dequantize(q[key]), weights[key])
    assert q[key].shape == weights[key].shape


@pytest.mark.parametrize(
    "key",
    [
        ...,
        (..., 3, slice(None)),
        (1, ...),
        (0, 2, slice(None)),
        [],
        [2, 2],
        np.array([True, False, True]),
        (slice(None), [[1], [5]]),
    ],
    ids=str,
)
def test_other_keys(experts, key):
    q, weights = experts
    np.testing.assert_array_equal(
        nmm.dequantize(q[key]), weights[key].astype(np.float32), strict=True
    )


@pytest.mark.parametrize(
    "key",
    [
        3,
        -4,
        [0, 3],
        (0, 21),
        (0, 0, 0),
        (..., 1),
        (..., slice(32)),
        (..., None),
        0.5,
        "a",
        np.ones((3, 21, 40), bool),
    ],
    ids=lambda key: str(key)[:20],
)
def test_bad_keys(experts, key):
    with pytest.raises(IndexError):
        experts[0][key]


def test_pickles_hold_only_their_own_rows(experts):
    q, weights = experts
    data = pickle.dumps(q[1, 2:4])
    assert len(data) < q.nbytes / 2
    np.testing.assert_array_equal(np.asarray(pickle.loads(data)), weights[1, 2:4])
    assert copy.deepcopy(q) is q


def test_a_released_pickle_still_opens():
    q = pickle.loads((FIXTURES / "q4_0.pickle").read_bytes())
    assert q.format == "q4_0"
    np.testing.assert_array_equal(np.asarray(q), [[-8, 0, 3], [-16, 2, 14]])


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 0), (2, 0, 5)])
def test_empty_arrays(shape):
    q = nmm.quantize(np.empty(shape), "q4_0")
    assert nmm.dequantize(q).shape == pickle.loads(pickle.dumps(q)).shape == shape
    assert q.nbytes == q.to_blocks().size == q[:0].nbytes == 0


@pytest.mark.parametrize(
    ("blocks", "name", "shape", "error"),
    [
        (np.zeros((2, 18), np.int8), "q4_0", None, TypeError),
        (np.zeros((2, 19), np.uint8), "q4_0", None, ValueError),
        (np.uint8(0), "q4_0", None, ValueError),
        (np.zeros((2, 18), np.uint8), "q4_9", None, ValueError),
        (np.zeros((2, 18), np.uint8), 2, None, TypeError),
        (np.zeros((2, 18), np.uint8), "q4_0", 32, TypeError),
        (np.zeros((2, 18), np.uint8), "q4_0", (2, 32.0), TypeError),
        (np.zeros((2, 0), np.uint8), "q4_0", (2, -1), ValueError),
        *(
            (np.zeros((2, 36), np.uint8), "q4_0", shape, ValueError)
            for shape in [(2, 65), (2, 32), (3, 64), (64,), ()]
        ),
    ],
)
def test_from_blocks_refuses(blocks, name, shape, error):
    with pytest.raises(error, match="from_blocks"):
        from_blocks(blocks, name, shape=shape)


def test_nothing_dequantizes_by_accident(experts):
    q, x = experts[0][0], np.ones((2, 21))
    for misuse in (
        lambda: q + 1,
        lambda: np.exp(q),
        lambda: np.dot(x, q.T),
        nmm.QuantizedArray,
    ):
        with pytest.raises(TypeError):
            misuse()


@pytest.mark.parametrize("dtype", [np.int32, None, "nonsense", ">f4"])
def test_dequantize_refuses(experts, dtype):
    with pytest.raises(TypeError, match="dequantize"):
        nmm.dequantize(experts[0], dtype)
    with pytest.raises(TypeError, match="dequantize"):
        nmm.dequantize(experts[1])


def test_comparing_is_refused_like_the_other_operators():
    q = nmm.quantize(np.ones((2, 32)), "q4_0")
    for left, right in (q, pickle.loads(pickle.dumps(q))), (q, 1), (np.ones(32), q), (q.T, q.T):
        for compare in operator.eq, operator.ne:
            with pytest.raises(TypeError):
                compare(left, right)
    assert {q: 1}[q] == 1
