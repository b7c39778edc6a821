import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from numbamm.moshi import GenerateConfig, LogitsProcessor, MoshiGenState, MoshiLm, step_many
from numbamm.moshi.batch import Batch
from tests.moshi.cases import FIXTURES, Scripted, converse, expected

GREEDY = LogitsProcessor(0)
HEARD = expected("moshi")["heard"]
load = functools.cache(lambda name: MoshiLm.load(FIXTURES / name))


@pytest.fixture
def lm():
    return load("moshi")


def seeded(seed=0):
    return LogitsProcessor(seed=seed), LogitsProcessor(seed=seed + 1)


def outcome(lm, state, heard=HEARD):
    return converse(lm, state, heard), state.text_tokens(), state.last_text_logits().tolist()


def start(lm, max_steps=None, seed=0, **changes):
    return MoshiGenState(max_steps, *seeded(seed), GenerateConfig.for_model(lm, **changes))


def test_the_presets_are_upstreams():
    presets = GenerateConfig.v0_1(), GenerateConfig.v0_1_one_way(), GenerateConfig.v0_1_two_ways()
    for preset, codebooks in zip(presets, [(8, 8), (8, 0), (16, 0)], strict=True):
        assert dataclasses.astuple(preset)[:7] == (*codebooks, 2049, 2, 3, 0, 32000)
        assert (preset.audio_pad_token(), preset.total_audio_codebooks()) == (2048, sum(codebooks))


def test_delays_come_from_the_model(lm):
    assert GenerateConfig.for_model(lm) == GenerateConfig(2, 2, 33, 1, 3, 0, 48)
    assert GenerateConfig.for_model(load("hibiki")).acoustic_delay == 2
    assert GenerateConfig.for_model(load("grouped")).delays == (0, 3, 1, 2, 0)
    assert GenerateConfig.for_model(load("grouped"), acoustic_delay=2).delays is None


@pytest.mark.parametrize("inputs", [2, 0])
def test_the_table_with_a_delay_of_two(lm, inputs, monkeypatch):
    """Step s draws the codes s and 10 + s, and is given 20 + s and 25 + s. 32 is padding."""
    fed, run = [], Batch.run
    monkeypatch.setattr(Batch, "run", lambda *a: fed.append(a[1][0].tokens[1:]) or run(*a))
    config = GenerateConfig.for_model(lm, acoustic_delay=2, input_audio_codebooks=inputs)
    codes = Scripted(code for step in range(5) for code in (step, 10 + step))
    state, frames = MoshiGenState(5, GREEDY, codes, config), []
    assert state.last_audio_frame() is state.last_text_logits() is None
    for step in range(5):
        state.step(lm, 3, [20 + step, 25 + step][:inputs])
        frames.append(state.last_audio_frame())
    table = [[32, 32, 32, 32], [0, 32, 20, 32], [1, 32, 21, 32], [2, 12, 22, 25], [3, 13, 23, 26]]
    assert fed == [row[: 2 + inputs] for row in table]
    assert frames == [None, None, [0, 12], [1, 13], [2, 14]]


def test_forced_text_is_stored_and_spoken_without_a_draw(lm):
    text, audio, other = Scripted(), Scripted(), Scripted([7])
    forced = MoshiGenState(1, text, audio, GenerateConfig.for_model(lm))
    assert forced.step(lm, 48, HEARD[0], force_text_token=np.int32(7)) == 7
    assert (forced.text_tokens(), text.seen) == ([7], [])
    MoshiGenState(1, other, drawn := Scripted(), forced.config()).step(lm, 48, HEARD[0])
    assert_array_equal(audio.seen, drawn.seen)
    assert abs(audio.seen[0] - expected("moshi")["audio"][0]).max() > 0.1


def test_the_penalty_counts_words_and_not_padding(lm):
    class Watching(LogitsProcessor):
        def sample(self, logits, history=(), pad_token=None):
            self.given = list(history), pad_token
            return 1

    state = MoshiGenState(
        None, text := Watching(), audio := Watching(), GenerateConfig.for_model(lm)
    )
    for token in 5, 3, 0, 5, 9, None:
        state.step(lm, 3, [0, 0], token)
    assert (text.given, audio.given) == (([5, 5, 9], 3), ([], None))


def test_reset_honours_the_limit_the_samplers_and_the_model(lm):
    state = start(lm, 13, seed=5)
    converse(lm, state, HEARD[:13])
    for model in lm, MoshiLm.load(FIXTURES / "moshi/mlx.q8.safetensors", exact=True):
        state.reset(model, 40, *seeded())
        assert (state.step_idx(), state.text_tokens(), state.last_audio_frame()) == (0, [], None)
        assert outcome(model, state) == outcome(model, start(model))
        with pytest.raises(ValueError, match="all 40 of max_steps"):
            state.step(model, 3, [0, 0])
        assert state.step_idx() == 40
    assert outcome(lm, start(lm, seed=5)) != outcome(lm, start(lm))


def test_a_refused_or_interrupted_step_changes_nothing(lm, monkeypatch):
    state = start(lm)
    converse(lm, state, HEARD[:11])
    for error, message, *arguments in [
        (ValueError, r"2 codes, got shape \(3,\)", lm, 3, [1, 2, 3]),
        (ValueError, r"2 codes, got shape \(0,\)", lm, 3, []),
        (ValueError, r"input_audio\[1\] is 33", lm, 3, [1, 33]),
        (ValueError, r"input_audio\[0\] is -1", lm, 3, [-1, 0]),
        (TypeError, "must hold integers", lm, 3, [1.0, 2.0]),
        (ValueError, "text_token must be from 0 to 48, got 49", lm, 49, [1, 2]),
        (ValueError, "text_token must be from 0 to 48, got -1", lm, -1, [1, 2]),
        (TypeError, "text_token must be an integer", lm, None, [1, 2]),
        (ValueError, "force_text_token must be from 0 to 47", lm, 3, [1, 2], 48),
        (ValueError, "another model", load("grouped"), 3, [1, 2]),
        (TypeError, "must be a MoshiLm", "lm", 3, [1, 2]),
    ]:
        with pytest.raises(error, match=message):
            state.step(*arguments)
    with pytest.raises(ValueError, match="max_steps"):
        state.reset(lm, -1, GREEDY, GREEDY)
    with pytest.raises(ValueError, match="must be 0"):
        state.reset(load("stt"), 5, GREEDY, GREEDY)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(state, "_audio_lp", Scripted(1 / 0 for _ in range(1)))
        state.step(lm, 9, [9, 9], 9)
    whole = outcome(lm, start(lm))
    assert outcome(lm, state, HEARD[11:]) == (whole[0][10:], *whole[1:])


@pytest.mark.parametrize("penalty", [1.0, 1.5])  # with one, the tokens are drawn in Python
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_step_takes_back_its_draws(lm, monkeypatch, penalty, error):
    def pair():
        """Their caches differ, so the first has had its pass when that of the second fails."""
        for seed, dtype in enumerate(["float32", "float16"]):
            text = LogitsProcessor(seed=seed, repetition_penalty=penalty)
            config = GenerateConfig.for_model(lm, cache_dtype=dtype)
            yield MoshiGenState(None, text, LogitsProcessor(seed=seed + 2), config)

    def fail_second(batch, requests):
        passes.append(run(batch, requests))
        if len(passes) == 2:
            raise error
        return passes[-1]

    states, passes, run = [*pair()], [], Batch.run
    with monkeypatch.context() as patch, pytest.raises(error):  # noqa: PT012
        patch.setattr(Batch, "run", fail_second)
        step_many(lm, states, [48, 48], HEARD[:2])
    for state, fresh in zip(states, pair(), strict=True):
        assert outcome(lm, state, HEARD[:8]) == outcome(lm, fresh, HEARD[:8])


def test_conversations_share_a_model_across_threads(lm):
    def talk(seed):
        return outcome(lm, start(lm, seed=seed), np.roll(HEARD, seed))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(talk, range(8))) == [talk(seed) for seed in range(8)]


def test_a_shorter_context_forgets_sooner():
    lm, want = load("stt"), expected("stt")
    config = GenerateConfig.for_model(lm, context=4, cache_dtype=np.float32)
    state = MoshiGenState(5, text := Scripted(), GREEDY, config)
    converse(lm, state, want["heard"][:5])
    assert_allclose(text.seen[:4], want["text"][:4], atol=1e-4)
    assert abs(text.seen[4] - want["text"][4]).max() > 0.01


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("moshi", {"context": 9}, "context is 9, but must be at most 8"),
        ("moshi", {"audio_vocab_size": 2049}, "must be 33"),
        ("moshi", {"input_audio_codebooks": 3}, "total_audio_codebooks is 5"),
        ("moshi", {"generated_audio_codebooks": 1}, "codebooks is 1, but must be 2"),
        ("moshi", {"text_start_token": 32000}, "text_start_token"),
        ("moshi", {"guidance": 2}, "takes no condition"),
        ("moshi", {"condition": "good"}, "takes no condition"),
        ("hibiki", {"condition": "fine"}, "'very_bad', 'bad'"),
        ("moshi", {"delays": [0, 1]}, "must have 4 entries"),
        ("moshi", {"acoustic_delay": -1}, "acoustic_delay"),
        ("moshi", {"guidance": np.nan}, "finite"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        start(load(name), **changes).step(load(name), 3, [0, 0])
