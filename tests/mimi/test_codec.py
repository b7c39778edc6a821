"""Small random models beside their makers' results, and the promises that streams make."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numbamm.moshi import Mimi
from tests.processes import run_python

from .cases import FIXTURES, SMALL, check_small, small


@pytest.mark.parametrize("name", SMALL)
def test_each_layout_equals_its_maker(name):
    """Kyutai's runs past position 4096, with a window of 7."""
    check_small(name)


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["portable", "avx512-emulated"])
def test_other_vector_widths(isa):
    code = "from tests.mimi.cases import check_small; check_small('transformers'); print('right')"
    assert run_python(code, NUMBAMM_ISA=isa) == "right\n"


@pytest.mark.parametrize(("name", "count"), [("kyutai", 1), ("kyutai", 3), ("transformers", 1)])
def test_fewer_codebooks_give_the_first_codes(name, count):
    mimi, pcm, _, _ = small(name)
    fewer = Mimi.load(FIXTURES / name, count)
    codes = fewer.encode(pcm[:1000])
    assert fewer.codebooks == count
    assert np.array_equal(codes, mimi.encode(pcm[:1000])[:count])
    assert np.array_equal(fewer.decode(codes), mimi.stream(count).decode_step(codes))


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 1, 11, 12, 12, 12, 13, 24, 191, 192, 400]), min_size=1))
def test_bits_do_not_depend_on_the_cuts(lengths):
    mimi, pcm, _, _ = small()
    stream, pcm = mimi.stream(), pcm[: sum(lengths)]
    pieces = [stream.encode_step(piece) for piece in np.split(pcm, np.cumsum(lengths))]
    assert np.hstack(pieces).shape == (5, len(pcm) // 12)
    pieces.append(stream.flush())
    codes = mimi.encode(pcm)
    assert np.array_equal(np.hstack(pieces), codes)
    assert np.array_equal(np.hstack([*map(stream.decode_step, pieces)]), mimi.decode(codes))


def test_the_last_frame_is_filled_with_zeros():
    mimi, pcm, _, _ = small()
    assert np.array_equal(mimi.encode(pcm[:197]), mimi.encode(np.pad(pcm[:197], (0, 7))))
    assert mimi.encode(pcm[:0]).shape == mimi.stream().flush().shape == (5, 0)
    assert mimi.decode(np.zeros((5, 0), int)).shape == (0,)


def test_streams_share_a_model_and_nothing_else():
    mimi, pcm, _, _ = small()

    def converse(clip):
        stream = mimi.stream()
        return [stream.decode_step(stream.encode_step(frame)) for frame in clip.reshape(-1, 12)]

    clips = pcm[:4800].reshape(4, -1)
    with ThreadPoolExecutor(4) as threads:
        for clip, frames in zip(clips, threads.map(converse, clips), strict=True):
            assert np.array_equal(np.hstack(frames), mimi.decode(mimi.encode(clip)))


def test_reset_forgets_everything():
    mimi, pcm, codes, _ = small()
    stream = mimi.stream()
    stream.decode_step(stream.encode_step(pcm[500:999]))
    stream.reset()
    assert np.array_equal(stream.encode_step(pcm[:240]), mimi.encode(pcm[:240]))
    assert np.array_equal(stream.decode_step(codes[:, 0]), mimi.decode(codes[:, :1]))


def test_any_float_dtype_strides_or_list():
    mimi, pcm, codes, _ = small()
    values = pcm[:240].astype(ml_dtypes.bfloat16)
    plain = values.astype(np.float32)
    expected = mimi.encode(plain)
    for form in values, plain.astype(">f8"), plain.tolist(), np.repeat(plain, 2)[::2]:
        assert np.array_equal(mimi.encode(form), expected)
    codes = codes[:, :20]
    for form in codes.astype(">u8"), codes.tolist(), np.asfortranarray(codes.astype(np.int8)):
        assert np.array_equal(mimi.decode(form), mimi.decode(codes))


def test_a_model_pickles():
    mimi, pcm, _, _ = small()
    twin = pickle.loads(pickle.dumps(mimi))
    assert np.array_equal(twin.decode(twin.encode(pcm[:99])), mimi.decode(mimi.encode(pcm[:99])))


def test_memory_is_flat():
    mimi, pcm, _, _ = small()
    stream, frames = mimi.stream(), pcm.reshape(-1, 12)
    mimi.decode(mimi.encode(pcm[:999]))
    tracemalloc.start()
    try:
        held = []
        for part in np.split(frames[:900], 3):
            for frame in part:
                stream.decode_step(stream.encode_step(frame))
            held.append(tracemalloc.get_traced_memory()[0])
        peaks = []
        for clip in pcm[:2400], pcm:
            tracemalloc.reset_peak()
            mimi.decode(mimi.encode(clip))
            peaks.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    assert held[2] - held[1] < 4000
    assert peaks[1] - peaks[0] < 3 * pcm.nbytes  # the results; one layer's signal is 6 times that


@pytest.mark.parametrize(
    ("method", "value", "error", "message"),
    [
        ("encode_step", np.zeros(30, np.int16), TypeError, "pcm must be float16.*got int16"),
        ("encode_step", np.zeros((30, 2)), ValueError, r"mono.*got \(30, 2\)"),
        ("encode_step", [0.0] * 300 + [np.nan], ValueError, "got nan at sample 300"),
        ("encode_step", [0.0, -1e300], ValueError, "at sample 1"),
        ("decode_step", np.zeros(5), TypeError, "integers, got float64"),
        (
            "decode_step",
            np.zeros((4, 5), int),
            ValueError,
            r"\(5, frames\) or \(5,\), got \(4, 5\)",
        ),
        ("decode_step", [0, 0, 45, 0, 0], ValueError, "0 to 44, got 45 in codebook 2, frame 0"),
        ("decode_step", [0, 0, 0, 0, -1], ValueError, "got -1"),
        ("decode_step", np.full(5, 1 << 63, np.uint64), ValueError, "0 to 44"),
    ],
)
def test_bad_input_changes_nothing(method, value, error, message):
    mimi, pcm, _, _ = small()
    stream = mimi.stream()
    first = stream.decode_step(stream.encode_step(pcm[:30]))
    with pytest.raises(error, match=f"MimiStream.{method}: .*{message}"):
        getattr(stream, method)(value)
    second = stream.decode_step(stream.encode_step(pcm[30:120]))
    assert np.array_equal(np.hstack([first, second]), mimi.decode(mimi.encode(pcm[:120])))


def test_other_misuse():
    mimi = small()[0]
    with pytest.raises(ValueError, match=r"Mimi.decode: .*got \(5,\)"):
        mimi.decode(np.zeros(5, int))
    with pytest.raises(ValueError, match="1 to the 5 loaded, got 6"):
        mimi.stream(6)
    with pytest.raises(TypeError, match=r"Mimi\.load"):
        Mimi("kyutai/mimi")
