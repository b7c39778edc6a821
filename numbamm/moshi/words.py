"""From a speech-to-text model's tokens to words and their times."""

from collections.abc import Iterator
from typing import NamedTuple

from .lm import MoshiLm

_LONGEST_SECONDS = 1.0  # the model marks only starts, so a word before a pause is given this long


class Word(NamedTuple):
    """A word, with its start and its stop in seconds.

    Examples
    --------
    >>> from numbamm.moshi import Word
    >>> Word("Hello,", 0.4, 0.8).text
    'Hello,'
    """

    text: str
    start: float
    stop: float


class Spelled(NamedTuple):
    """A word's text is known before its stop."""

    text: str
    start: float


class WordFinder:
    """Padding completes a word's text. It stops when the next is announced, or after a second.

    Times count from `skipped` seconds into what the model heard.
    """

    def __init__(self, lm: MoshiLm, frame_rate: float, skipped: float = 0.0) -> None:
        self._lm, self._model, self._rate = lm, lm._stored.architecture, frame_rate
        self.delay = int(self._model.text_delay_seconds * frame_rate)  # in steps
        self._skipped, self._steps, self._start = skipped, 0, 0
        self._letters, self._spelled = b"", ""

    def add(self, token: int) -> Iterator[Spelled | Word]:
        """What the next step's token makes known."""
        self._steps += 1
        if self._steps <= self.delay:  # it speaks of a time before the audio
            return
        letters, before = self._lm._spelling(token), self._steps - 1
        if letters and (letters.startswith(b" ") or not self._letters):
            yield from self._stop(before)
            self._start = before
        self._letters += letters
        if token == self._model.text_eop:
            yield from self._stop(self._steps)
        elif not letters:
            yield from self._spell()
            if self._steps - self._start >= _LONGEST_SECONDS * self._rate:
                yield from self._stop(self._steps)

    def finish(self) -> Iterator[Spelled | Word]:
        return self._stop(self._steps)

    def _spell(self) -> Iterator[Spelled]:
        text, self._letters = self._letters.decode(errors="replace").strip(), b""
        if text:
            self._spelled = text
            yield Spelled(text, self._seconds(self._start))

    def _stop(self, step: int) -> Iterator[Spelled | Word]:
        yield from self._spell()
        text, self._spelled = self._spelled, ""
        if text:
            yield Word(text, self._seconds(self._start), self._seconds(step))

    def _seconds(self, step: int) -> float:
        return round(max((step - self.delay) / self._rate - self._skipped, 0.0), 3)
