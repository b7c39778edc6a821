"""Audio files, read and written a block at a time. It needs the `moshi` extra."""

import contextlib
import importlib
import os
import stat
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._errors import FormatError
from ..io import atomic
from ..io.files import printable, quoted
from ..ops.arguments import as_float_array, integer
from .mp3 import FRAME_SAMPLES, mp3_parts
from .ogg import link_starts, ogg_parts

_LEAST_RATE, _MOST_RATE = 100, 10_000_000
_BLOCK_VALUES = 1 << 16  # also well below the size at which the Vorbis encoder overflows its stack
_UNKNOWN_LENGTH = 1 << 48  # libsndfile says so with a huge number
_OUTPUT_FORMATS = {
    ".wav": ("WAV", "PCM_16"),
    ".flac": ("FLAC", "PCM_16"),
    ".ogg": ("OGG", "VORBIS"),
    ".opus": ("OGG", "OPUS"),
    ".mp3": ("MP3", "MPEG_LAYER_III"),
}
_MAX_WAV_SAMPLES = (1 << 31) - 64


class AudioReader:
    """An audio file of any rate, channels and sample type: WAV, FLAC, Ogg, MP3 and more.

    Attributes
    ----------
    seconds : float or None
        The length that the file states, if it does.

    Raises
    ------
    FormatError
        The file is empty, is not audio, or (perhaps while it is read) is damaged.

    Examples
    --------
    >>> import numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with writing_audio(f"{folder}/quiet.flac", 8000) as write:
    ...         write(np.zeros(1600))
    ...     with AudioReader(f"{folder}/quiet.flac") as audio:
    ...         audio.seconds, [len(block) for block in audio.blocks(24000, 1920)]
    (0.2, [1920, 1920, 960])
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._soundfile, self._soxr = _extra("soundfile"), _extra("soxr")
        self._path = _as_path("AudioReader", path)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self._open())
            length, self._rate = file.frames, file.samplerate
            if not _LEAST_RATE <= self._rate <= _MOST_RATE:
                raise self._refusal(
                    f"its rate is {self._rate} Hz, not {_LEAST_RATE} to {_MOST_RATE}"
                )
            links = link_starts(self._path) if file.format == "OGG" and self._path.is_file() else []
            pieces = self._chained(links) if len(links) > 1 else self._whole(file)
            self._pieces = stack.enter_context(contextlib.closing(pieces))
            self._next = next(self._pieces, None)
            if self._next is None:
                raise self._refusal("it holds no samples, or its header was never finished")
            self._resources = stack.pop_all()
        is_stated = length < _UNKNOWN_LENGTH and len(links) < 2
        self.seconds: float | None = length / self._rate if is_stated else None

    def blocks(self, sample_rate: int, size: int) -> Iterator[NDArray[np.float32]]:
        """The mean of the channels at `sample_rate`, `size` samples at a time but for the last.

        A file is read only once.
        """
        rate, size = _rate("blocks", sample_rate), integer("blocks", "size", size)
        if size < 1:
            raise ValueError(f"blocks: size must be at least 1, got {size}")
        pieces, count = [], 0
        for piece in self._resampled(rate):
            pieces.append(piece)
            count += len(piece)
            if count >= size:
                joined, whole = np.concatenate(pieces), count - count % size
                yield from joined[:whole].reshape(-1, size)
                pieces, count = [joined[whole:]], count - whole
        if count:
            yield np.concatenate(pieces)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Any:
        status = self._path.stat()
        if not stat.S_ISFIFO(status.st_mode):  # a pipe can be opened only once
            self._path.open("rb").close()  # libsndfile would say only "System error"
            if stat.S_ISREG(status.st_mode) and not status.st_size:
                raise self._refusal("the file is empty")
        if self._path.suffix.lower() == ".raw":
            raise self._refusal("raw samples don't state their rate or their type")
        return self._decoder(_library_path(self._path))

    def _decoder(self, name_or_descriptor: str | bytes | int) -> Any:
        class Sequential(self._soundfile.SoundFile):  # type: ignore[name-defined]
            def seekable(self) -> bool:
                """Else it seeks after each read, which damages MP3 and fails in unsized FLAC."""
                return False

        try:
            return Sequential(name_or_descriptor)
        except self._soundfile.LibsndfileError as error:
            # Of a damaged MP3, libsndfile says that it doesn't exist.
            detail = "" if "not exist" in error.error_string else f" ({error.error_string})"
            problem = f"it is damaged, or not WAV, FLAC, Ogg, MP3 or the like{detail}"
            raise self._refusal(problem) from None

    def _whole(self, file: Any) -> Generator[NDArray[np.float32], None, None]:
        is_mp3 = file.subtype == "MPEG_LAYER_III" and file.format == "MP3" and self._path.is_file()
        has_parts = False
        for descriptor in mp3_parts(self._path) if is_mp3 else ():
            try:
                part = self._decoder(descriptor)
            except FormatError:  # what looked like frames is some other data
                break
            has_parts = True
            with part:
                try:
                    yield from self._mono(part, FRAME_SAMPLES)
                except FormatError:
                    if os.read(descriptor, 1):  # else only the last frame is cut, as is common
                        raise
        if not has_parts:
            yield from self._mono(file, min(self._rate, _BLOCK_VALUES // file.channels))

    def _chained(self, links: list[int]) -> Generator[NDArray[np.float32], None, None]:
        for descriptor in ogg_parts(self._path, links):
            with self._decoder(descriptor) as part:
                yield from self._mono(part, min(self._rate, _BLOCK_VALUES // part.channels))

    def _mono(self, file: Any, count: int) -> Iterator[NDArray[np.float32]]:
        if file.samplerate != self._rate:
            raise self._refusal(f"its rate changes from {self._rate} to {file.samplerate} Hz")
        try:
            while len(channels := file.read(count, "float32", always_2d=True)):
                if not np.isfinite(channels).all():
                    raise self._refusal("it holds NaN or infinity")
                yield channels.mean(axis=1, dtype=np.float64).astype(np.float32)
        except self._soundfile.LibsndfileError as error:
            raise self._refusal(f"it is damaged or cut short ({error.error_string})") from None

    def _resampled(self, rate: int) -> Iterator[NDArray[np.float32]]:
        resampler = None if rate == self._rate else self._soxr.ResampleStream(self._rate, rate, 1)
        while (piece := self._next) is not None:
            self._next = next(self._pieces, None)
            last = self._next is None
            yield piece if resampler is None else resampler.resample_chunk(piece, last=last)

    def _refusal(self, problem: str) -> FormatError:
        return FormatError(f"can't read audio from {quoted(self._path)}: {printable(problem)}")


@contextlib.contextmanager
def writing_audio(
    path: str | os.PathLike[str], sample_rate: int
) -> Iterator[Callable[[ArrayLike], None]]:
    """A function that appends mono float samples, clipped to full scale, to a new file.

    The suffix chooses the format: .wav or .flac (16 bits), .ogg (Vorbis), .opus or .mp3. The file
    appears only if the block succeeds; otherwise any old one is left as it was.

    Examples
    --------
    >>> import numpy as np, os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with writing_audio(f"{folder}/tone.wav", 24000) as write:
    ...         write(np.sin(np.arange(1000) / 10))
    ...     os.path.getsize(f"{folder}/tone.wav")
    2044
    """
    soundfile, target = _extra("soundfile"), _as_path("writing_audio", path)
    container, encoding = _output_format(target)
    rate = _rate("writing_audio", sample_rate)

    def write(pcm: ArrayLike) -> None:
        samples = as_float_array("write", "pcm", pcm)
        if samples.ndim != 1:
            raise ValueError(f"write: pcm must be mono, of shape (samples,), got {samples.shape}")
        if not np.isfinite(samples).all():
            raise ValueError("write: pcm holds NaN or infinity")
        if container == "WAV" and file.frames + len(samples) > _MAX_WAV_SAMPLES:
            raise ValueError(f"{quoted(target)} would pass WAV's limit of 4 GiB; use .flac")
        for first in range(0, len(samples), _BLOCK_VALUES):
            file.write(samples[first : first + _BLOCK_VALUES].clip(-1, 1).astype(np.float32))

    with atomic.replacing(target) as draft:
        name = _library_path(Path(draft.name))
        try:
            with soundfile.SoundFile(name, "w", rate, 1, encoding, format=container) as file:
                yield write
        except soundfile.LibsndfileError as error:
            _check_room(draft)
            raise OSError(f"can't write audio to {quoted(target)}: {error.error_string}") from None
        _check_room(draft)


def check_output(path: str, *inputs: str) -> None:
    """Raise now what `writing_audio` would on opening, or if `path` is one of `inputs`."""
    target = _as_path("check_output", path)
    _output_format(target)
    atomic.check_output(target, map(os.path.expanduser, inputs))


def _output_format(path: Path) -> tuple[str, str]:
    """libsndfile's container and encoding for a file's name."""
    if (found := _OUTPUT_FORMATS.get(path.suffix.lower())) is None:
        raise ValueError(
            f"can't write audio to {quoted(path)}: the name must end in one of"
            f" {', '.join(_OUTPUT_FORMATS)}"
        )
    return found


def _check_room(draft: BinaryIO) -> None:
    """libsndfile hides why a write failed, and while closing even that it did. One more tells."""
    descriptor = draft.fileno()
    size = os.lseek(descriptor, 0, os.SEEK_END)
    os.write(descriptor, b"\0")
    os.ftruncate(descriptor, size)


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # the latter where libsndfile itself is missing
        raise ImportError(
            f"audio files need {module}: pip install 'numbamm[moshi]' ({printable(error)})"
        ) from error


def _as_path(call: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{call}: expected a path, got {type(path).__name__}")
    return Path(path).expanduser()


def _library_path(path: Path) -> str | bytes:
    """Absolute, since libsndfile takes "-" for a standard stream, and bytes where names are."""
    return str(path.absolute()) if os.name == "nt" else bytes(path.absolute())


def _rate(call: str, sample_rate: Any) -> int:
    rate = integer(call, "sample_rate", sample_rate)
    if not _LEAST_RATE <= rate <= _MOST_RATE:
        raise ValueError(f"{call}: sample_rate must be {_LEAST_RATE} to {_MOST_RATE}, got {rate}")
    return rate
