"""The fixtures that Kyutai's code made, and the comparison with them on any backend."""

from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

from numbamm.moshi import GenerateConfig, LogitsProcessor, MoshiGenState, MoshiLm

FIXTURES = Path(__file__).parent / "fixtures"
# name: the weights, what Kyutai's code gave for them, and changes to the config
CASES = {
    "moshi": ("moshi", "moshi/model", {}),
    "stt": ("stt", "stt/model", {}),
    "hibiki": ("hibiki", "hibiki/model", {}),
    "hibiki-guided": ("hibiki", "hibiki/guided", {"guidance": 3}),
    "grouped": ("grouped", "grouped/model", {}),
    "candle": ("hibiki/candle.safetensors", "hibiki/model", {}),
    "mlx": ("hibiki/mlx.safetensors", "hibiki/model", {}),
    "pytorch-q8": ("moshi/pytorch.q8.safetensors", "moshi/pytorch.q8", {}),
    "candle-q8": ("moshi/candle.q8.gguf", "moshi/candle.q8", {}),
    "mlx-q4": ("moshi/mlx.q4.safetensors", "moshi/mlx.q4", {}),
    "mlx-q8": ("moshi/mlx.q8.safetensors", "moshi/mlx.q8", {}),
}


class Scripted(LogitsProcessor):
    """It keeps the logits that it is shown, and draws greedily or from a script."""

    def __init__(self, script=None):
        super().__init__(temperature=0)
        self.seen, self._script = [], None if script is None else iter(script)

    def sample(self, logits, history=(), pad_token=None):
        self.seen.append(logits)
        return super().sample(logits) if self._script is None else next(self._script)


def expected(name):
    with np.load(FIXTURES / f"{CASES[name][1]}.npz") as arrays:
        return dict(arrays)


def converse(lm, state, heard):
    """The frames that come of some steps."""
    frames = []
    for codes in heard:
        token = (state.text_tokens() or [state.config().text_start_token])[-1]
        state.step(lm, token, codes)
        frames.append(state.last_audio_frame())
    return [frame for frame in frames if frame is not None]


def check_against_kyutai(name, lm=None, *, steps=40, atol=1e-4, cache_dtype="float32", **options):
    """Every logit, and so every greedy token. Above `atol=1e-4`, Kyutai's tokens are forced."""
    weights, _, changes = CASES[name]
    lm, want = lm or MoshiLm.load(FIXTURES / weights, **{"exact": True} | options), expected(name)
    config = GenerateConfig.for_model(lm, cache_dtype=cache_dtype, **changes)
    draws = {"text": steps, "audio": steps * config.generated_audio_codebooks}
    tokens = {kind: [row.argmax() for row in want[kind][:count]] for kind, count in draws.items()}
    samplers = {kind: Scripted(tokens[kind] if atol > 1e-4 else None) for kind in draws}
    state = MoshiGenState(steps, samplers["text"], samplers["audio"], config)
    frames = converse(lm, state, want["heard"][:steps])
    for kind, count in draws.items():
        assert_allclose(samplers[kind].seen, want[kind][:count], rtol=0, atol=atol)
    assert state.text_tokens() == tokens["text"]
    whole = want["frames"][: max(len(want["frames"]) - len(want["heard"]) + steps, 0)]
    assert frames == (whole.tolist() if whole.size else [])
    return state
