"""A language model's pass over recordings: what each type of model hears, and when it ends."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .audio import AudioReader
from .lm import MoshiLm
from .mimi import Mimi
from .mimi.network import MOST_FRAMES
from .state import END_OF_TEXT, MoshiGenState, step_many

Samples: TypeAlias = NDArray[np.float32]
MOST_TRAILING_FRAMES = 750  # a minute, for a translation that never ends
_STT_MARGIN_SECONDS = 1.0


class Listener:
    """A conversation with its codec's stream, and the frames that it has yet to step through."""

    def __init__(self, state: MoshiGenState, mimi: Mimi) -> None:
        self.state, self.stream = state, mimi.stream()
        self.token = state.config().text_start_token
        self.frames: deque[NDArray[np.int64]] = deque()


def encode_input(mimi: Mimi, listeners: Sequence[Listener], samples: Sequence[Samples]) -> None:
    """Add the frames that each one's samples complete to those that it has waiting."""
    encoded = mimi.encode_many([listener.stream for listener in listeners], samples)
    for listener, codes in zip(listeners, encoded, strict=True):
        listener.frames.extend(codes.T)


def advance(lm: MoshiLm, listeners: Sequence[Listener]) -> None:
    """Step each through its next frame."""
    states = [each.state for each in listeners]
    codes = [
        each.frames.popleft()[: each.state.config().input_audio_codebooks] for each in listeners
    ]
    tokens = step_many(lm, states, [each.token for each in listeners], codes)
    for listener, token in zip(listeners, tokens, strict=True):
        listener.token = token


def blocks_for(mimi: Mimi, audio: AudioReader) -> Iterator[Samples]:
    """A frame at a time from a pipe, and otherwise as many as the codec takes in a pass."""
    return audio.blocks(mimi.sample_rate, mimi.frame_size * (1 if audio.is_live else MOST_FRAMES))


def with_silence(
    lm: MoshiLm, mimi: Mimi, blocks: Iterable[Samples], silence: float = 0.0
) -> Iterator[Samples]:
    """Audio in whole frames, between the silences that the model needs, and `silence` s more."""
    model, rate, total = lm._stored.architecture, mimi.sample_rate, 0
    if model.model_type == "stt":
        silence += model.text_delay_seconds + _STT_MARGIN_SECONDS
    for part in _quiet(mimi, model.prefix_seconds * rate), blocks, _quiet(mimi, silence * rate):
        for block in part:
            total += len(block)
            yield block
    yield from _quiet(mimi, -total % mimi.frame_size)


def converse(
    lm: MoshiLm, state: MoshiGenState, mimi: Mimi, audio: Iterable[Samples], silence: float
) -> Iterator[int]:
    """Step through the audio and `silence` seconds more, giving each text token as it comes."""
    model, config, listener = lm._stored.architecture, state.config(), Listener(state, mimi)

    def through(blocks: Iterable[Samples]) -> Iterator[int]:
        for block in blocks:
            encode_input(mimi, [listener], [block])
            while listener.frames:
                advance(lm, [listener])
                yield listener.token

    yield from through(with_silence(lm, mimi, audio, silence))
    if model.model_type == "hibiki":  # it is told that the speaker has finished, and catches up
        listener.frames.append(np.full(mimi.codebooks, config.audio_pad_token()))
        advance(lm, [listener])
        yield listener.token
        for _ in range(MOST_TRAILING_FRAMES):
            if listener.token == END_OF_TEXT:
                break
            yield from through(_quiet(mimi, mimi.frame_size))
    lag = max(model.delays[: config.generated_audio_codebooks], default=0)
    yield from through(_quiet(mimi, lag * mimi.frame_size))


def _quiet(mimi: Mimi, samples: float) -> Iterator[Samples]:
    block = MOST_FRAMES * mimi.frame_size
    for left in range(round(samples), 0, -block):
        yield np.zeros(min(left, block), np.float32)
