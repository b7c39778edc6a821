"""Small random models, step by step beside what Kyutai's code gave for them."""

import itertools
import shutil
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import numbamm as nmm
from numbamm.moshi import GenerateConfig, MoshiGenState, MoshiLm
from tests.moshi.cases import CASES, FIXTURES, Scripted, check_against_kyutai, expected


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_model_type_and_layout_past_the_wrap(name):
    check_against_kyutai(name)


def test_hibikis_fixture_ends_its_text_early():
    """So that it shows whether that token is heard as padding."""
    assert 2 in expected("hibiki")["text"][:-1].argmax(-1)


@pytest.mark.parametrize(("cache_dtype", "atol"), [(None, 5e-3), ("int8", 0.1)])
def test_a_narrow_cache_stays_close(cache_dtype, atol):
    state = check_against_kyutai("moshi", cache_dtype=cache_dtype, atol=atol)
    assert abs(state.last_text_logits() - expected("moshi")["text"][-1]).max() > atol / 100


def test_rounded_activations_stay_close():
    check_against_kyutai("candle-q8", exact=False, atol=0.3)


def test_float32_weights_get_a_float32_cache(tmp_path):
    """They are saved in the third spelling that Kyutai's loader takes."""
    tensors = nmm.load(FIXTURES / "moshi")
    wide = {n.replace("_weight", ".weight"): w.astype(np.float32) for n, w in tensors.items()}
    nmm.save(tmp_path / "model.safetensors", wide)
    shutil.copy(FIXTURES / "moshi/config.json", tmp_path)
    check_against_kyutai("moshi", MoshiLm.load(tmp_path), cache_dtype=None)


def test_voice_activity_heads():
    state = check_against_kyutai("stt")
    assert_allclose(state.last_extra_heads(), expected("stt")["extra"][-1], atol=1e-5)
    assert check_against_kyutai("moshi", steps=2).last_extra_heads().size == 0


def test_5000_steps_take_flat_memory_and_equal_a_sliding_window():
    """Two layers that each see 8 positions, and a delay, forget all but the last 17 steps.

    So when Kyutai's 40 steps are played in a loop, each lap ends with the same logits.
    """
    lm, want = MoshiLm.load(FIXTURES / "moshi"), expected("moshi")
    text, audio = (Scripted(itertools.cycle(want[kind].argmax(-1))) for kind in ("text", "audio"))
    state = MoshiGenState(None, text, audio, GenerateConfig.for_model(lm, cache_dtype="float32"))
    token = state.config().text_start_token
    try:
        for lap in range(125):
            if lap == 100:
                tracemalloc.start()
            for codes in want["heard"]:
                token = state.step(lm, token, codes)
            assert_allclose(text.seen[17:], want["text"][17:], rtol=0, atol=1e-4)
            assert_allclose(audio.seen[34:], want["audio"][34:], rtol=0, atol=1e-4)
            text.seen.clear()
            audio.seen.clear()
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert state.step_idx() == 5000
    assert grown < 80_000  # the text history has two arrays of 4 bytes a step
