"""Kyutai's two WebSocket protocols: what clients' messages mean, and what each step sends back."""

import codecs
import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack
import numpy as np
import sphn

from ...io.files import quoted
from ...nn.sampling import LogitsProcessor
from ..config import GenerateConfig
from ..recording import Samples
from ..state import MoshiGenState
from ..transcription import check_transcriber
from ..words import Spelled, WordFinder
from .engine import Conversation, Engine, Refusal

# The first byte of a chat's message. Control, metadata and pings need no answer.
_HANDSHAKE, _AUDIO, _TEXT, _CONTROL, _METADATA, _ERROR, _PING = (bytes([n]) for n in range(7))
_OPUS_PIECE = 512  # bytes decoded at a time, since a few can stand for much audio
_MOST_UNDECODED = 1 << 17  # two of Ogg's largest pages
_MOST_MARKERS = 1024
# A client's settings, with bounds within which no logit can overflow and spoil a shared step.
_LIMITS = {
    "temperature": (0, 100),
    "topk": (0, 1 << 30),
    "seed": (0, 1 << 64),
    "pad_mult": (-100, 100),
    "repetition_penalty": (0.01, 100),
    "repetition_penalty_context": (0, 1 << 16),
}


class Protocol(ABC):
    greeting: bytes

    def __init__(self, engine: Engine, state: MoshiGenState) -> None:
        self.conversation = Conversation(state, engine.mimi, self.reply)
        self._lm, self._mimi = engine.lm, engine.mimi
        self._opus: Any = None
        self._undecoded = 0

    @abstractmethod
    def receive(self, message: bytes) -> None: ...

    @abstractmethod
    def reply(self, spoken: Samples | None) -> Iterator[bytes]: ...

    @staticmethod
    @abstractmethod
    def error(text: str) -> bytes: ...

    def _receive_opus(self, data: bytes) -> None:
        self._opus = self._opus or sphn.OpusStreamReader(self._mimi.sample_rate)
        for first in range(0, len(data), _OPUS_PIECE):
            pcm = self._opus.append_bytes(piece := data[first : first + _OPUS_PIECE])
            self._undecoded = 0 if len(pcm) else self._undecoded + len(piece)
            if self._undecoded > _MOST_UNDECODED:
                raise Refusal("the audio is not Ogg Opus")
            self.conversation.receive(pcm)


class Chat(Protocol):
    """`/api/chat`. With `format=pcm`, audio is little-endian float32 in place of Opus."""

    greeting = _HANDSHAKE

    def __init__(self, engine: Engine, config: GenerateConfig, query: Mapping[str, str]) -> None:
        model, is_pcm = engine.lm._stored.architecture, query.get("format") == "pcm"
        text = _sampler(
            query,
            "text_",
            *model.text_sampling,
            pad_bias=_setting(query, "", "pad_mult", 0.0),
            repetition_penalty=_setting(query, "", "repetition_penalty", 1.0),
            repetition_context=_setting(query, "", "repetition_penalty_context", 64),
        )
        audio = _sampler(query, "audio_", *model.audio_sampling)
        super().__init__(engine, MoshiGenState(None, text, audio, config))
        self._writer = None if is_pcm else sphn.OpusStreamWriter(engine.mimi.sample_rate)
        self._letters = codecs.getincrementaldecoder("utf-8")("replace")

    def receive(self, message: bytes) -> None:
        kind, payload = message[:1], message[1:]
        if kind == _AUDIO and self._writer:
            self._receive_opus(payload)
        elif kind == _AUDIO:
            self.conversation.receive(np.frombuffer(payload, "<f4"))
        elif kind not in (_HANDSHAKE, _CONTROL, _METADATA, _PING):
            raise Refusal(f"a message must begin with 0, 1, 3, 4 or 6, got {[*kind]}")

    def reply(self, spoken: Samples | None) -> Iterator[bytes]:
        if spoken is not None:
            writer = self._writer
            if data := writer.append_pcm(spoken) if writer else spoken.astype("<f4").tobytes():
                yield _AUDIO + data
        if text := self._letters.decode(self._lm._spelling(self.conversation.token)):
            yield _TEXT + text.encode()

    @staticmethod
    def error(text: str) -> bytes:
        return _ERROR + text.encode()


class Asr(Protocol):
    """`/api/asr-streaming`: MessagePack maps, each with a `type`."""

    greeting = msgpack.packb({"type": "Ready"})

    def __init__(self, engine: Engine, config: GenerateConfig, _query: Mapping[str, str]) -> None:
        check_transcriber("/api/asr-streaming", engine.lm)
        greedy = LogitsProcessor(temperature=0)
        super().__init__(engine, MoshiGenState(None, greedy, greedy, config))
        self._finder = WordFinder(engine.lm, engine.mimi.sample_rate / engine.mimi.frame_size)
        self._markers: deque[tuple[int, int]] = deque()  # each one's step and id

    def receive(self, message: bytes) -> None:
        match msgpack.unpackb(message):
            case {"type": "Audio", "pcm": list(pcm)} if {*map(type, pcm)} <= {float, int}:
                self.conversation.receive(np.array(pcm, np.float64))
            case {"type": "OggOpus", "data": bytes(data) | list(data)}:
                self._receive_opus(bytes(data))
            case {"type": "Marker", "id": int(number)}:
                if len(self._markers) == _MOST_MARKERS:
                    raise Refusal(f"more than {_MOST_MARKERS} markers are waiting")
                frames = self.conversation.received // self._mimi.frame_size
                self._markers.append((frames + self._finder.delay, number))
            case _:
                raise Refusal(
                    "a message must be Audio with pcm, OggOpus with data or Marker with id"
                )

    def reply(self, spoken: Samples | None) -> Iterator[bytes]:
        state, buffered = self.conversation.state, self.conversation.queued
        for found in self._finder.add(self.conversation.token):
            if isinstance(found, Spelled):
                yield _packed("Word", text=found.text, start_time=found.start)
            else:
                yield _packed("EndWord", stop_time=found.stop)
        if (heads := state.last_extra_heads()) is not None and len(heads):
            pauses = heads[:, 0].tolist()
            yield _packed("Step", step_idx=state.step_idx(), prs=pauses, buffered_pcm=buffered)
        while self._markers and self._markers[0][0] <= state.step_idx():
            yield _packed("Marker", id=self._markers.popleft()[1])

    @staticmethod
    def error(text: str) -> bytes:
        return _packed("Error", message=text)


def _packed(kind: str, **fields: Any) -> bytes:
    return bytes(msgpack.packb({"type": kind, **fields}))


def _sampler(
    query: Mapping[str, str], prefix: str, temperature: float, top_k: int, **more: Any
) -> LogitsProcessor:
    has_seed = query.get(f"{prefix}seed", "-1") != "-1"  # the web client's word for none
    return LogitsProcessor(
        _setting(query, prefix, "temperature", float(temperature)),
        _setting(query, prefix, "topk", top_k),
        _setting(query, prefix, "seed", 0) if has_seed else None,
        **more,
    )


def _setting(query: Mapping[str, str], prefix: str, name: str, default: Any) -> Any:
    if (text := query.get(prefix + name)) is None:
        return default
    least, most = _LIMITS[name]
    with contextlib.suppress(ValueError):
        if least <= (value := type(default)(text)) <= most:
            return value
    raise Refusal(f"{prefix}{name} must be a number from {least} to {most}, got {quoted(text)}")
