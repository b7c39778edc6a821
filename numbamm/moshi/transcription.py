"""`transcribe`, and the same for many recordings at once."""

import os
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from numpy.typing import ArrayLike

from .._checks import check_type
from ..nn.sampling import LogitsProcessor
from .audio import AudioReader
from .config import GenerateConfig
from .lm import MoshiLm
from .mimi import Mimi
from .mimi.network import MOST_FRAMES
from .mimi.stream import checked_samples
from .recording import Listener, Samples, advance, blocks_for, encode_input, with_silence
from .state import MoshiGenState
from .words import Word, WordFinder


def transcribe(
    lm: MoshiLm, file_or_samples: str | os.PathLike[str] | ArrayLike, *, mimi: Mimi | None = None
) -> Iterator[Word]:
    """Each word of a recording, with its start and its stop, as soon as it is known.

    Parameters
    ----------
    lm : MoshiLm
        A speech-to-text model.
    file_or_samples : path or float array of shape (samples,)
        An audio or video file, a pipe, or "-" for standard input; or mono samples at 24 kHz.
    mimi : Mimi, optional
        The default is the model's own codec or, if it has none, "kyutai/mimi".

    Examples
    --------
    >>> from numbamm.moshi import MoshiLm, transcribe
    >>> lm = MoshiLm.load("kyutai/stt-1b-en_fr", quantize="q4_k")  # doctest: +SKIP
    >>> for word in transcribe(lm, "talk.m4a"):  # doctest: +SKIP
    ...     print(f"{word.start:.2f} {word.stop:.2f} {word.text}")
    """
    check_transcriber("transcribe", lm)
    source: Any = file_or_samples
    if not isinstance(source, str | os.PathLike):
        source = checked_samples("transcribe", source)
    mimi = lm._codec("transcribe", mimi)
    return _raising(transcribe_many(lm, mimi, [source], 1, GenerateConfig.for_model(lm)))


def check_transcriber(call: str, lm: MoshiLm) -> None:
    check_type(call, "lm", lm, MoshiLm)
    if lm.model_type != "stt":
        raise ValueError(
            f"{call}: this is a {lm.model_type} model, whose text is its own speech; use a"
            " speech-to-text one, such as kyutai/stt-1b-en_fr"
        )


def _raising(events: Iterable[tuple[int, Word | Exception | None]]) -> Iterator[Word]:
    for _, event in events:
        if isinstance(event, Exception):
            raise event
        if event:
            yield event


class _Recording(Listener):
    def __init__(self, lm: MoshiLm, mimi: Mimi, source: Any, config: GenerateConfig) -> None:
        greedy = LogitsProcessor(temperature=0)
        super().__init__(MoshiGenState(None, greedy, greedy, config), mimi)
        self._mimi, self._samples = mimi, 0
        self.blocks = with_silence(lm, mimi, self._read(source))
        prefix = lm._stored.architecture.prefix_seconds
        self._finder = WordFinder(lm, mimi.sample_rate / mimi.frame_size, prefix)

    def words(self, *, is_over: bool) -> Iterator[Word]:
        """Those that the last step, or the end, completes. None stops later than the recording."""
        end = round(self._samples / self._mimi.sample_rate, 3)
        for word in self._finder.finish() if is_over else self._finder.add(self.token):
            if isinstance(word, Word):
                yield word._replace(stop=max(min(word.stop, end), word.start))

    def _read(self, source: Any) -> Iterator[Samples]:
        for block in _blocks(self._mimi, source):
            self._samples += len(block)
            yield block


def _blocks(mimi: Mimi, source: Any) -> Iterator[Samples]:
    if isinstance(source, str | os.PathLike):
        with AudioReader(source) as audio:
            yield from blocks_for(mimi, audio)
    else:
        size = MOST_FRAMES * mimi.frame_size
        yield from (source[first : first + size] for first in range(0, len(source), size))


def transcribe_many(
    lm: MoshiLm,
    mimi: Mimi,
    sources: Iterable[Any],
    batch: int,
    config: GenerateConfig,
) -> Generator[tuple[int, Word | Exception | None], None, None]:
    """A source's number with each of its words, and then with None or with why it can't be read.

    A source is a path or samples. `batch` of them advance together.
    Ctrl-C is raised after the words that it would have cut off.
    """
    waiting, active = enumerate(sources), dict[int, _Recording]()
    try:
        while True:
            while len(active) < batch and (found := next(waiting, None)):
                active[found[0]] = _Recording(lm, mimi, found[1], config)
            if not active:
                return
            blocks: dict[int, Samples] = {}
            for number, each in [*active.items()]:
                if each.frames:
                    continue
                try:
                    blocks[number] = checked_samples("transcribe", next(each.blocks))
                except (StopIteration, OSError, ValueError) as end:
                    yield from ((number, word) for word in each.words(is_over=True))
                    del active[number]
                    yield number, None if isinstance(end, StopIteration) else end
            encode_input(mimi, [active[number] for number in blocks], [*blocks.values()])
            ready = {number: each for number, each in active.items() if each.frames}
            advance(lm, [*ready.values()])
            for number, each in ready.items():
                yield from ((number, word) for word in each.words(is_over=False))
    except KeyboardInterrupt:
        for number, each in active.items():
            yield from ((number, word) for word in each.words(is_over=True))
        raise
