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
from .recording import Listener, Samples, advance, hear, with_silence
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
    return _raising(transcribe_many(lm, lm._codec("transcribe", mimi), [source]))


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
        self.finder = WordFinder(lm, mimi.sample_rate / mimi.frame_size, prefix)

    def words(self, found: Iterable[Any]) -> Iterator[Word]:
        """None runs on into the silence that follows the recording."""
        end = round(self._samples / self._mimi.sample_rate, 3)
        for word in found:
            if isinstance(word, Word):
                yield word._replace(stop=max(min(word.stop, end), word.start))

    def _read(self, source: Any) -> Iterator[Samples]:
        rate, size = self._mimi.sample_rate, self._mimi.frame_size
        if isinstance(source, str | os.PathLike):
            source = _blocks_of_file(source, rate, size)
        elif not isinstance(source, Iterator):
            samples, step = source, MOST_FRAMES * size
            source = (samples[first : first + step] for first in range(0, len(samples), step))
        for block in source:
            self._samples += len(block)
            yield block


def _blocks_of_file(path: Any, rate: int, frame_size: int) -> Iterator[Samples]:
    with AudioReader(path) as audio:
        yield from audio.blocks(rate, frame_size * (1 if audio.is_live else MOST_FRAMES))


def transcribe_many(
    lm: MoshiLm,
    mimi: Mimi,
    sources: Iterable[Any],
    batch: int = 8,
    config: GenerateConfig | None = None,
) -> Generator[tuple[int, Word | Exception | None], None, None]:
    """A source's number with each of its words, and then with None or with why it can't be read.

    A source is a path, samples, or an iterator of blocks. `batch` of them advance together.
    Ctrl-C is raised after the words that it would have cut off.
    """
    waiting, active = enumerate(sources), dict[int, _Recording]()
    config = config or GenerateConfig.for_model(lm)
    try:
        while True:
            while len(active) < batch and (found := next(waiting, None)):
                active[found[0]] = _Recording(lm, mimi, found[1], config)
            if not active:
                return
            hungry: dict[int, Samples] = {}
            for number, each in [*active.items()]:
                if each.frames:
                    continue
                try:
                    hungry[number] = checked_samples("transcribe", next(each.blocks))
                except (StopIteration, OSError, ValueError) as end:
                    yield from ((number, word) for word in each.words(each.finder.finish()))
                    del active[number]
                    yield number, None if isinstance(end, StopIteration) else end
            hear(mimi, [active[number] for number in hungry], [*hungry.values()])
            ready = {number: each for number, each in active.items() if each.frames}
            advance(lm, [*ready.values()])
            for number, each in ready.items():
                yield from ((number, word) for word in each.words(each.finder.add(each.token)))
    except KeyboardInterrupt:
        for number, each in active.items():
            yield from ((number, word) for word in each.words(each.finder.finish()))
        raise
