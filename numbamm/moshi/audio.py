"""Audio files, read and written a block at a time. It needs the `moshi` extra."""

import contextlib
import functools
import importlib
import io
import itertools
import os
import struct
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._checks import integer_within
from .._errors import FormatError
from .._integers import round_up
from ..io import atomic
from ..io.files import as_path, printable, quoted
from ..ops.arguments import as_float_array

STANDARD_INPUT = "-"
_LEAST_RATE, _MOST_RATE = 100, 10_000_000
_BLOCK_VALUES = 1 << 16  # also well below the size at which the Vorbis encoder overflows its stack
# Or else FFmpeg would study the first seconds of a pipe before it gave any.
_LIVE_OPTIONS = {"analyzeduration": "1", "max_probe_packets": "1", "probesize": "4096"}
# The raw formats for the integer samples of a WAV, by FFmpeg's name for their codec.
_RAW_FORMATS = {f"pcm_{name}": name for name in ("u8", "s16le", "s24le", "s32le")}
_MAX_WAV_HEADER_BYTES = 1 << 16
_UNKNOWN_WAV_SIZES = 0, 0xFFFFFFFF
_OUTPUT_FORMATS = {
    ".wav": ("WAV", "PCM_16"),
    ".flac": ("FLAC", "PCM_16"),
    ".ogg": ("OGG", "VORBIS"),
    ".opus": ("OGG", "OPUS"),
    ".mp3": ("MP3", "MPEG_LAYER_III"),
}
_MAX_WAV_SAMPLES = (1 << 31) - 64


class AudioReader:
    """The sound of any file that FFmpeg reads, video included; or of a pipe, or of "-".

    Attributes
    ----------
    seconds : float or None
        The length that the file states, if it does.
    is_live : bool
        Whether it is a pipe, whose samples should be used as they come.

    Raises
    ------
    FormatError
        The file is empty, has no sound, or (perhaps while it is read) is damaged.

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
        self._av, self._path = require_extra("av"), as_path("AudioReader", path)
        with contextlib.ExitStack() as stack, self._refusing():
            source = sys.stdin.fileno() if path == STANDARD_INPUT else str(self._path)
            self._file = stack.enter_context(_File(source, closefd=isinstance(source, str)))
            self.is_live = not self._file.seekable()
            if not self.is_live and not os.fstat(self._file.fileno()).st_size:
                raise self._refusal("the file is empty")
            self._container = container = stack.enter_context(self._open())
            if (stream := container.streams.best("audio")) is None:
                raise self._refusal("it has no sound")
            self._frames = stack.enter_context(contextlib.closing(self._decode(stream)))
            self._first = next(self._frames, None)
            if self._first is None:
                raise self._refusal("it holds no samples")
            self._resources = stack.pop_all()
        self.seconds: float | None = container.duration and container.duration / self._av.time_base

    def blocks(self, sample_rate: int, size: int) -> Iterator[NDArray[np.float32]]:
        """The mean of the channels at `sample_rate`, `size` samples at a time but for the last.

        A file is read only once.
        """
        rate, size = _rate("blocks", sample_rate), integer_within("blocks", "size", size, 1)
        pieces, count = [], 0
        with self._refusing():
            for frame in self._resampled(rate):
                channels = frame.to_ndarray().reshape(frame.samples, -1)
                if not np.isfinite(channels).all():
                    raise self._refusal("it holds NaN or infinity")
                pieces.append(channels.mean(axis=1, dtype=np.float64).astype(np.float32))
                count += frame.samples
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
        """FFmpeg searches 64 KiB of a WAV before it gives any, so a pipe's samples are read raw."""
        # With a file and no protocol, neither a name nor a playlist can be an address.
        options = {"protocol_whitelist": "none"} | (_LIVE_OPTIONS if self.is_live else {})
        open_ = functools.partial(self._av.open, mode="r", metadata_errors="ignore")
        format = None
        if self.is_live and (wav := _wav_header(self._file)):
            header, size = wav
            with open_(io.BytesIO(header), format="wav") as described:
                codec = described.streams.audio[0].codec_context
                if format := codec and _RAW_FORMATS.get(codec.name):
                    options |= {"sample_rate": str(codec.rate), "ch_layout": codec.layout.name}
                    self._file.narrow(len(header), None if size in _UNKNOWN_WAV_SIZES else size)
        return open_(self._file, format=format, options=options)

    def _decode(self, stream: Any) -> Generator[Any, None, None]:
        for packet in self._container.demux(stream):
            self._file.check()
            # MP3 files have tags between their frames, and begin and end anywhere.
            is_mp3 = stream.codec_context.name.startswith("mp3")
            with contextlib.suppress(*[self._av.InvalidDataError] * is_mp3):
                yield from packet.decode()

    def _resampled(self, rate: int) -> Iterator[Any]:
        """Files that were joined end to end may change their rate and their channels."""
        frames: Iterator[Any] = itertools.chain([self._first], self._frames)
        for _, run in itertools.groupby(frames, lambda f: (f.rate, f.layout.name, f.format.name)):
            resampler = self._av.AudioResampler("flt", rate=rate)
            for frame in run:
                if not _LEAST_RATE <= frame.rate <= _MOST_RATE:
                    allowed = f"{_LEAST_RATE} to {_MOST_RATE}"
                    raise self._refusal(f"its rate must be from {allowed} Hz, got {frame.rate}")
                yield from resampler.resample(frame)
            yield from resampler.resample(None)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            self._file.check()
            raise self._refusal(
                f"it is damaged, or not audio or video ({error.strerror})"
            ) from None

    def _refusal(self, problem: str) -> FormatError:
        return FormatError(f"can't read audio from {quoted(self._path)}: {printable(problem)}")


class _File(io.FileIO):
    """A file or a pipe, in which one can look ahead.

    FFmpeg can't pass on Ctrl-C from a read, so it ends the file and is raised later.
    """

    _interrupt: KeyboardInterrupt | None = None
    _peeked = b""
    _left: int | None = None  # the bytes that may yet be read, if there is a limit

    def peek(self, size: int) -> bytes:
        """The next bytes, which `read` gives again. There are fewer only at the end."""
        while len(self._peeked) < size and (more := super().read(size - len(self._peeked))):
            self._peeked += more
        return self._peeked[:size]

    def narrow(self, skipped: int, size: int | None) -> None:
        """Drop some of the peeked bytes, and end after `size` more."""
        self._peeked, self._left = self._peeked[skipped:], size

    def read(self, size: int, /) -> bytes:  # type: ignore[override]
        size = size if self._left is None else min(size, self._left)
        data, self._peeked = self._peeked[:size], self._peeked[size:]
        try:
            if not data and not self._interrupt:
                data = super().read(size)
        except KeyboardInterrupt as interrupt:
            self._interrupt = interrupt
        if self._left is not None:
            self._left -= len(data)
        return data

    def check(self) -> None:
        if self._interrupt:
            raise self._interrupt


def _wav_header(file: _File) -> tuple[bytes, int] | None:
    """If this is a WAV: all that comes before its samples, and their size in bytes."""
    start, end = file.peek(12), 12
    if (start[:4], start[8:]) != (b"RIFF", b"WAVE"):
        return None
    while (end := end + 8) < _MAX_WAV_HEADER_BYTES and len(header := file.peek(end)) == end:
        name, size = struct.unpack("<4sI", header[-8:])
        if name == b"data":
            return header, size
        end += round_up(size, 2)
    return None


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
    soundfile, target = require_extra("soundfile"), as_path("writing_audio", path)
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
    target = as_path("check_output", path)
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


def require_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # the latter where libsndfile itself is missing
        raise ImportError(
            f"this needs {module}: pip install 'numbamm[moshi]' ({printable(error)})"
        ) from error


def _library_path(path: Path) -> str | bytes:
    """Absolute, since libsndfile takes "-" for a standard stream, and bytes where names are."""
    return str(path.absolute()) if os.name == "nt" else bytes(path.absolute())


def _rate(call: str, sample_rate: Any) -> int:
    return integer_within(call, "sample_rate", sample_rate, _LEAST_RATE, _MOST_RATE)
