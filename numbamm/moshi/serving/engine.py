"""The slots, and the loop that advances every conversation that has a frame waiting."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..lm import MoshiLm
from ..mimi import Mimi
from ..mimi.stream import checked_samples
from ..recording import Listener, Samples, advance, encode_input
from ..state import MoshiGenState

MOST_QUEUED_SECONDS = 120
_MOST_UNSENT = 64  # messages; past it a conversation waits for its client
_WARNING_SECONDS = 30
_PACE_TICKS = 25
_SAMPLE_BYTES = 4
_log = logging.getLogger("numbamm")


class Refusal(Exception):
    """It ends one conversation, whose client is told why."""


class Conversation(Listener):
    """All that one client has. None of it is used again, so nothing reaches the next client.

    `reply(samples)` gives the messages for a step, in which the model may have spoken.
    """

    def __init__(
        self, state: MoshiGenState, mimi: Mimi, reply: Callable[[Samples | None], Iterable[bytes]]
    ) -> None:
        super().__init__(state, mimi)
        self.reply, self.outbox = reply, asyncio.Queue[bytes | Refusal]()
        self.voice = mimi.stream(state.config().generated_audio_codebooks or 1)
        self.received = 0  # samples
        self.last_active = time.monotonic()
        self._mimi, self._waiting = mimi, bytearray()  # of float32 samples

    @property
    def queued(self) -> int:
        return len(self._waiting) // _SAMPLE_BYTES

    def receive(self, pcm: NDArray[Any]) -> None:
        if self.queued + len(pcm) > MOST_QUEUED_SECONDS * self._mimi.sample_rate:
            raise Refusal(f"more than {MOST_QUEUED_SECONDS} s of audio are waiting; send it slower")
        self._waiting += checked_samples("the audio", pcm).astype(np.float32).tobytes()
        self.received += len(pcm)

    def refuse(self, reason: str) -> None:
        self._waiting.clear()
        self.outbox.put_nowait(Refusal(reason))

    def release(self) -> None:
        """Free the caches now. Tracebacks keep this object until a collection, which is rare."""
        del self.state, self.stream, self.voice, self.reply
        self._waiting.clear()

    @property
    def is_ready(self) -> bool:
        return self.queued >= self._mimi.frame_size and self.outbox.qsize() < _MOST_UNSENT

    def next_frame(self) -> Samples:
        size, self.last_active = self._mimi.frame_size * _SAMPLE_BYTES, time.monotonic()
        frame = np.frombuffer(self._waiting[:size], np.float32)
        del self._waiting[:size]
        return frame


class Engine:
    """All but `_step` runs on the event loop's thread."""

    def __init__(self, lm: MoshiLm, mimi: Mimi, slots: int) -> None:
        self.lm, self.mimi, self.slots = lm, mimi, slots
        self.conversations: list[Conversation] = []
        self._stepping: list[Conversation] = []
        self.has_news = asyncio.Event()
        self._thread = ThreadPoolExecutor(1)  # each thread that runs kernels keeps megabytes
        self._ticks: deque[float] = deque(maxlen=_PACE_TICKS)
        self._warned = -float(_WARNING_SECONDS)

    def join(self, conversation: Conversation) -> None:
        if len(self.conversations) >= self.slots:
            raise Refusal(f"all {self.slots} slots are in use; try again later")
        self.conversations.append(conversation)

    def leave(self, conversation: Conversation) -> None:
        self.conversations.remove(conversation)
        if conversation not in self._stepping:  # or else the step releases it as it ends
            conversation.release()

    @property
    def load(self) -> float:
        """The usual time of a recent step, over that of its frame. Above 1, conversations lag."""
        is_known = len(self._ticks) == _PACE_TICKS
        seconds = float(np.median(self._ticks)) if is_known else 0.0
        return seconds * self.mimi.sample_rate / self.mimi.frame_size

    async def run(self) -> None:
        while True:
            await self.has_news.wait()
            self.has_news.clear()
            while await self._tick():
                pass

    async def _tick(self) -> bool:
        ready, start = [each for each in self.conversations if each.is_ready], time.monotonic()
        if not ready:
            return False
        self._stepping, frames = ready, [each.next_frame() for each in ready]
        with _refusing_on_failure(ready):
            spoken = await asyncio.get_running_loop().run_in_executor(
                self._thread, self._step, ready, frames
            )
            for each in ready:
                with _refusing_on_failure([each]):
                    for message in each.reply(spoken.get(each)):
                        each.outbox.put_nowait(message)
        self._stepping = []
        for each in {*ready} - {*self.conversations}:
            each.release()
        self._ticks.append(time.monotonic() - start)
        if self.load > 1 and start - self._warned > _WARNING_SECONDS:
            self._warned = start
            _log.warning(
                "this machine can't keep up: a step of %d conversations takes %.1f times real time."
                " Try --quantize q4_k, fewer --slots, or --gpu",
                *(len(ready), self.load),
            )
        return True

    def _step(
        self, ready: list[Conversation], frames: list[Samples]
    ) -> dict[Conversation, Samples]:
        encode_input(self.mimi, ready, frames)
        advance(self.lm, ready)
        said = {each: codes for each in ready if (codes := each.state.last_audio_frame())}
        spoken = self.mimi.decode_many([each.voice for each in said], [*said.values()])
        return dict(zip(said, spoken, strict=True))


@contextlib.contextmanager
def _refusing_on_failure(conversations: list[Conversation]) -> Iterator[None]:
    """An error ends these conversations, and the server goes on."""
    try:
        yield
    except Exception:
        _log.exception("a step failed")
        for each in conversations:
            each.refuse("the model failed; the server's log says why")
