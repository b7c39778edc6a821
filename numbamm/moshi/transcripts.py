"""Writing words, as they come, as text, SubRip, WebVTT or JSON."""

import html
import json
from typing import TextIO

from ..io.files import printable
from .words import Word

_SENTENCE_ENDS = ".", "?", "!"
# A subtitle ends with its sentence, at a pause, or at the usual limits of two lines.
_PAUSE_SECONDS, _CUE_SECONDS, _CUE_LETTERS = 0.7, 7.0, 84


class Text:
    """A line for each sentence."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._count, self._separator = file, 0, ""

    def add(self, word: Word) -> None:
        is_last = word.text.endswith(_SENTENCE_ENDS)
        self._write(self._separator + printable(word.text) + "\n" * is_last)
        self._separator = "" if is_last else " "

    def finish(self) -> None:
        self._write("\n" if self._separator else "")

    def _write(self, text: str) -> None:
        self._file.write(text)
        self._file.flush()


class Json(Text):
    def add(self, word: Word) -> None:
        self._write((",\n" if self._count else "[\n") + json.dumps(word._asdict()))
        self._count += 1

    def finish(self) -> None:
        self._write("\n]\n" if self._count else "[]\n")


class SubRip(Text):
    def __init__(self, file: TextIO) -> None:
        super().__init__(file)
        self._cue: list[Word] = []

    def add(self, word: Word) -> None:
        if self._cue and (
            word.start - self._cue[-1].stop > _PAUSE_SECONDS
            or word.stop - self._cue[0].start > _CUE_SECONDS
            or sum(len(each.text) + 1 for each in self._cue) + len(word.text) > _CUE_LETTERS
        ):
            self.finish()
        self._cue.append(word)
        if word.text.endswith(_SENTENCE_ENDS):
            self.finish()

    def finish(self) -> None:
        cue, self._cue = self._cue, []
        if cue:
            self._count += 1
            times = f"{_clock(cue[0].start)} --> {_clock(cue[-1].stop)}"
            self._write(self._spell(times, printable(" ".join(word.text for word in cue))))

    def _spell(self, times: str, text: str) -> str:
        """SubRip has no escapes, so what would be markup gets a look-alike."""
        plain = text.translate({ord("<"): "\u2039", ord(">"): "\u203a", ord("{"): "\uff5b"})
        return f"{self._count}\n{times.replace('.', ',')}\n{plain}\n\n"


class WebVtt(SubRip):
    def __init__(self, file: TextIO) -> None:
        super().__init__(file)
        self._write("WEBVTT\n\n")

    def _spell(self, times: str, text: str) -> str:
        return f"{times}\n{html.escape(text, quote=False)}\n\n"


WRITERS: dict[str, type[Text]] = {"txt": Text, "srt": SubRip, "vtt": WebVtt, "json": Json}


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
