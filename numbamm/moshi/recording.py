"""A language model's pass over a recording: what each type of model hears, and when it ends."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .audio import AudioReader
from .config import GenerateConfig
from .lm import MoshiLm
from .mimi import Mimi
from .mimi.network import MOST_FRAMES
from .runner import END_OF_TEXT
from .state import MoshiGenState

MOST_TRAILING_FRAMES = 750  # a minute, for a translation that never ends
_STT_MARGIN_SECONDS = 1.0


class Word(NamedTuple):
    tokens: list[int]
    start: int  # in steps
    stop: int


def converse(
    lm: MoshiLm, state: MoshiGenState, mimi: Mimi, audio: AudioReader, silence: float
) -> Iterator[int]:
    """Step through the audio and `silence` seconds more, giving each text token as it comes."""
    model, config, stream = lm._stored.architecture, state.config(), mimi.stream()
    rate, block = mimi.sample_rate, MOST_FRAMES * mimi.frame_size
    token = config.text_start_token

    def step(codes: NDArray[np.int64]) -> int:
        nonlocal token
        token = state.step(lm, token, codes[: config.input_audio_codebooks])
        return token

    def hear(blocks: Iterable[NDArray[np.float32]]) -> Iterator[int]:
        for pcm in blocks:
            yield from map(step, stream.encode_step(pcm).T)

    def quiet(samples: float) -> Iterator[NDArray[np.float32]]:
        for left in range(round(samples), 0, -block):
            yield np.zeros(min(left, block), np.float32)

    if model.model_type == "stt":
        silence += model.text_delay_seconds + _STT_MARGIN_SECONDS
    yield from hear(quiet(model.prefix_seconds * rate))
    yield from hear(audio.blocks(rate, block))
    yield from hear(quiet(silence * rate))
    yield from map(step, stream.flush().T)
    if model.model_type == "hibiki":  # it is told that the speaker has finished, and catches up
        yield step(np.full(mimi.codebooks, config.audio_pad_token()))
        for _ in range(MOST_TRAILING_FRAMES):
            if token == END_OF_TEXT:
                break
            yield from hear(quiet(mimi.frame_size))
    lag = max(model.delays[: config.generated_audio_codebooks], default=0)
    yield from hear(quiet(lag * mimi.frame_size))


def words(tokens: Iterable[int], config: GenerateConfig) -> Iterator[Word]:
    """Padding ends a word. The end-of-padding token is when one word stops and the next starts."""
    ended: list[list[int]] = [[]]
    start = step = 0
    for step, token in enumerate(tokens, 1):
        if token == config.text_eop_token:
            yield from (Word(word, start, step) for word in ended if word)
            ended, start = [[]], step
        elif token != config.text_pad_token:
            ended[-1].append(token)
        elif ended[-1]:
            ended.append([])
    yield from (Word(word, start, step) for word in ended if word)
