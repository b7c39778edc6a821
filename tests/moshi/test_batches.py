"""Many conversations in one pass give the bits that each gives alone."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from numbamm.moshi import GenerateConfig, LogitsProcessor, Mimi, MoshiGenState, MoshiLm, step_many
from tests.mimi.cases import FIXTURES as CODECS
from tests.moshi.cases import FIXTURES


class InPython(LogitsProcessor):
    """The same draws, but between the passes."""

    def sample(self, *arguments):
        return super().sample(*arguments)


def start(lm, seed, kind=LogitsProcessor, **changes):
    text, audio = kind(0.9, 9, seed, pad_bias=seed % 3), kind(0.8, 0, seed + 99, top_p=0.9)
    return MoshiGenState(None, text, audio, GenerateConfig.for_model(lm, **changes))


def seen(state):
    return state.text_tokens(), state.last_audio_frame(), state.last_text_logits().tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("moshi/mlx.q8.safetensors", [{}, {"context": 3}, {"acoustic_delay": 2}, {}]),
        ("hibiki", [{"guidance": 3}, {}, {"guidance": 0.5}, {"condition": "bad"}]),
        ("stt", [{}, {}, {"cache_dtype": "float32"}, {}]),
    ],
)
def test_streams_join_sit_out_and_reset(rng, name, changes):
    lm = MoshiLm.load(FIXTURES / name)
    together = [start(lm, seed, **own) for seed, own in enumerate(changes)]
    alone = [start(lm, seed, InPython, **own) for seed, own in enumerate(changes)]
    for step in range(40):
        if step == 25:
            for state in together[1], alone[1]:
                state.reset(lm, None, LogitsProcessor(seed=7), LogitsProcessor(0))
        chosen = [n for n in rng.permutation(4) if rng.random() < 0.7]
        codes = rng.integers(32, size=(len(chosen), alone[0].config().input_audio_codebooks))
        texts, forced = (
            rng.integers(12, size=len(chosen)),
            [5 if rng.random() < 0.2 else None for _ in chosen],
        )
        tokens = step_many(lm, [together[n] for n in chosen], texts, codes, forced)
        for n, token, *arguments in zip(chosen, tokens, texts, codes, forced, strict=True):
            assert alone[n].step(lm, *arguments) == token
            assert seen(alone[n]) == seen(together[n])
            assert_array_equal(alone[n].last_extra_heads(), together[n].last_extra_heads())


def test_a_refused_batch_changes_no_conversation():
    lm = MoshiLm.load(FIXTURES / "moshi")
    a, b = start(lm, 0), start(lm, 1)
    for error, message, *arguments in [
        (ValueError, r"input_audio\[1\] is 99", [a, b], [3, 3], [[0, 0], [0, 99]]),
        (ValueError, "given twice", [a, a], [3, 3], [[0, 0]] * 2),
        (ValueError, "equally long", [a, b], [3], [[0, 0]] * 2),
        (TypeError, "must be a MoshiGenState", [a, None], [3, 3], [[0, 0]] * 2),
        (TypeError, "states must be a sequence", a, [3], [[0, 0]]),
    ]:
        with pytest.raises(error, match=message):
            step_many(lm, *arguments)
    assert (a.step_idx(), b.step_idx(), step_many(lm, [], [], [])) == (0, 0, [])


@pytest.mark.parametrize("layout", ["kyutai", "transformers"])
def test_mimi_streams_of_unlike_lengths(rng, layout):
    mimi = Mimi.load(CODECS / layout, 4)
    together, alone = ([mimi.stream(n) for n in (4, 4, 2, 4)] for _ in range(2))
    for step in range(12):
        if step == 7:
            together[0].reset(), alone[0].reset()
        chosen = [n for n in rng.permutation(4) if rng.random() < 0.8]
        pcms = [rng.uniform(-1, 1, rng.integers(20 * mimi.frame_size)) for _ in chosen]
        codes = mimi.encode_many([together[n] for n in chosen], pcms)
        spoken = mimi.decode_many([together[n] for n in chosen], codes)
        for n, pcm, own_codes, own_pcm in zip(chosen, pcms, codes, spoken, strict=True):
            assert_array_equal(own_codes, alone[n].encode_step(pcm))
            assert_array_equal(own_pcm, alone[n].decode_step(own_codes))
    for streams in [together[0]] * 2, [together[0], Mimi.load(CODECS / layout, 4).stream()]:
        with pytest.raises(ValueError, match="this codec's, and each given once"):
            mimi.encode_many(streams, [np.zeros(5)] * 2)
