"""Kyutai's trained codec on 15 s of real speech, beside transformers' results."""

import numpy as np
import pytest

from numbamm.moshi import Mimi

from .cases import FIXTURES, decibels, speech

PAST_THE_WINDOW = 125  # frames

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def mimi():
    try:
        return Mimi.load("kyutai/mimi", codebooks=32)
    except ConnectionError:
        pytest.skip("the model isn't cached, and there is no network")


@pytest.fixture(scope="module")
def oracle():
    with np.load(FIXTURES / "trained.npz") as arrays:
        return dict(arrays)


def check_audio(pcm, oracle, codebooks):
    kept, expected = pcm[:: oracle["every"]], oracle[f"audio{codebooks}"]
    late = PAST_THE_WINDOW * 1920 // oracle["every"]
    assert decibels(kept, expected) > 100
    assert decibels(kept[late:], expected[late:]) > 100


@pytest.mark.slow
def test_a_whole_clip_with_every_codebook(mimi, oracle):
    assert (mimi.sample_rate, mimi.frame_size, mimi.codebook_size) == (24000, 1920, 2048)
    assert np.mean(mimi.encode(speech()) == oracle["codes"]) >= 0.995
    check_audio(mimi.decode(oracle["codes"]), oracle, 32)


@pytest.mark.slow
def test_frame_by_frame_with_eight_codebooks(mimi, oracle):
    stream, expected = mimi.stream(codebooks=8), oracle["codes"][:8]
    codes = np.hstack([stream.encode_step(frame) for frame in speech().reshape(-1, 1920)])
    assert np.mean(codes == expected) >= 0.995
    assert np.mean((codes == expected)[:, PAST_THE_WINDOW:]) >= 0.995
    pcm = np.hstack([stream.decode_step(frame) for frame in expected.T])
    check_audio(pcm, oracle, 8)
    stream.reset()
    assert np.array_equal(stream.decode_step(expected[:, :20]), pcm[: 20 * 1920])
