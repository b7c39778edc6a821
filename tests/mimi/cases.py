"""The fixtures that `fixtures/make.py` made, and how we compare with them."""

import functools
from pathlib import Path

import numpy as np
import soundfile

from numbamm.moshi import Mimi

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = {"kyutai": 5, "transformers": 4}  # and their codebooks


@functools.cache
def speech():
    return soundfile.read(FIXTURES / "speech.flac", dtype="float32")[0]


@functools.cache
def small(name="kyutai"):
    """A small model, its input, and its maker's codes and audio."""
    with np.load(FIXTURES / name / "expected.npz") as expected:
        codes, audio = expected["codes"], expected["audio"]
    return (
        Mimi.load(FIXTURES / name, SMALL[name]),
        20 * speech()[24000:][: len(audio)],
        codes,
        audio,
    )


def decibels(got, expected):
    expected = np.asarray(expected, float)
    assert got.shape == expected.shape
    return 10 * np.log10(np.sum(expected**2) / (np.sum((got - expected) ** 2) + 1e-300))


def check_small(name):
    mimi, pcm, codes, audio = small(name)
    assert np.mean(mimi.encode(pcm) == codes) >= 0.995
    ours, tail = mimi.decode(codes), len(audio) // 50
    assert decibels(ours, audio) > 90
    assert decibels(ours[-tail:], audio[-tail:]) > 90
