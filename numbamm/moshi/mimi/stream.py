"""A conversation's worth of Mimi: what the encoder and the decoder remember between calls."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...device.choice import CPU
from ...device.host import thread_count
from ...ops.arguments import as_array, as_float_array
from .network import MOST_FRAMES, Codes, Network, Recipe, Rows, State

_LOUDEST = 1e6  # far above any audio, and far enough below what would overflow a layer


class _Direction:
    """Frames in and frames out, along the last axis, a few at a time so that memory is flat."""

    def __init__(
        self,
        prepare: Callable[[Any, Recipe, Any], None],
        source: NDArray[Any],
        result: NDArray[Any],
    ) -> None:
        """`source` and `result` are examples of one frame."""
        self._prepare, self._source, self._result = prepare, source, result
        self._state, self._frames_done = State(), 0
        self._programs: dict[tuple[int, ...], tuple[Any, Recipe, Callable[[], None], Any]] = {}

    def convert(self, source: NDArray[Any]) -> NDArray[Any]:
        *outer, result_size = self._result.shape
        source_size = self._source.shape[-1]
        frames = source.shape[-1] // source_size
        result = np.empty((*outer, frames * result_size), self._result.dtype)
        for first in range(0, frames, MOST_FRAMES):
            stop = min(first + MOST_FRAMES, frames)
            piece = source[..., first * source_size : stop * source_size]
            result[..., first * result_size : stop * result_size] = self._pass(piece, stop - first)
        return result

    def _pass(self, source: NDArray[Any], frames: int) -> NDArray[Any]:
        key = frames, not self._frames_done, thread_count()
        if key not in self._programs:
            given, result = np.tile(self._source, frames), np.tile(self._result, frames)
            self._prepare(given, recipe := Recipe(self._state, not self._frames_done), result)
            self._programs[key] = given, recipe, CPU.program(recipe.steps), result
        given, recipe, run, result = self._programs[key]
        given[...] = source
        recipe.seek(self._frames_done)
        run()
        self._frames_done += frames
        return np.asarray(result)


class MimiStream:
    """Encodes and decodes audio as it comes. Get one from `Mimi.stream`.

    However the audio or the codes are cut into calls, the results have the bits that `Mimi.encode`
    and `Mimi.decode` give. The two directions are independent, and may run in different threads.
    A call that refuses its input changes nothing.

    Examples
    --------
    >>> import numpy as np
    >>> from numbamm.moshi import Mimi
    >>> stream = Mimi.load("kyutai/mimi").stream()
    >>> stream.encode_step(np.zeros(1000, np.float32)).shape
    (8, 0)
    >>> codes = stream.encode_step(np.zeros(1000, np.float32))
    >>> codes.shape, stream.decode_step(codes).shape, stream.flush().shape
    ((8, 1), (1920,), (8, 1))
    """

    def __init__(self, network: Network, codebooks: int) -> None:
        self._network, self._codebooks = network, codebooks
        self._encoding, self._decoding = threading.Lock(), threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Forget all that came before, samples that are waiting for a whole frame included."""
        network = self._network

        def frame() -> tuple[Rows, Codes]:
            codes = np.zeros((self._codebooks, 1), np.int64)
            return np.zeros(network.frame_size, np.float32), codes

        with self._encoding, self._decoding:
            self._encoder = _Direction(network.encode, *frame())
            self._decoder = _Direction(network.decode, *frame()[::-1])
            self._waiting = np.zeros(0, np.float32)

    def encode_step(self, pcm: ArrayLike) -> Codes:
        """The codes, (codebooks, frames), of the frames that these mono samples complete."""
        return self._encode("MimiStream.encode_step", pcm, finish=False)

    def flush(self) -> Codes:
        """The codes of the samples that are waiting, if any, with zeros to fill their frame."""
        return self._encode("MimiStream.flush", np.zeros(0), finish=True)

    def decode_step(self, codes: ArrayLike) -> Rows:
        """The float32 samples of codes of shape (codebooks, frames), or of one 1-D frame."""
        return self._decode("MimiStream.decode_step", codes, one_frame_allowed=True)

    def _encode(self, call: str, pcm: ArrayLike, *, finish: bool) -> Codes:
        samples, size = _checked_samples(call, pcm), self._network.frame_size
        with self._encoding:
            pieces, waiting = [np.zeros((self._codebooks, 0), np.int64)], self._waiting
            # Only a pass at a time is joined to what was waiting, so that nothing large is copied.
            for first in range(0, len(samples) or 1, MOST_FRAMES * size):
                new = samples[first : first + MOST_FRAMES * size]
                waiting = np.concatenate([waiting, new], dtype=np.float32, casting="unsafe")
                if finish and first + len(new) == len(samples):
                    waiting = np.pad(waiting, (0, -len(waiting) % size))
                pieces.append(self._encoder.convert(waiting))
                self._waiting = waiting = waiting[len(waiting) - len(waiting) % size :]
        return np.concatenate(pieces, axis=1)

    def _decode(self, call: str, given: ArrayLike, *, one_frame_allowed: bool) -> Rows:
        codes, count = as_array(call, "codes", given), self._codebooks
        if codes.dtype.kind not in "iu":
            raise TypeError(f"{call}: codes must be integers, got {codes.dtype}")
        if one_frame_allowed and codes.shape == (count,):
            codes = codes[:, None]
        if codes.ndim != 2 or len(codes) != count:
            shapes = f"({count}, frames)" + f" or ({count},)" * one_frame_allowed
            raise ValueError(
                f"{call}: with {count} codebooks, codes must have shape {shapes}, got {codes.shape}"
            )
        size = self._network.codebook_size
        if codes.size and not 0 <= int(codes.min()) <= int(codes.max()) < size:
            book, frame = np.argwhere((codes < 0) | (codes >= size))[0]
            raise ValueError(
                f"{call}: codes must be 0 to {size - 1}, got {codes[book, frame]} in codebook"
                f" {book}, frame {frame}"
            )
        with self._decoding:
            return self._decoder.convert(codes)


def _checked_samples(call: str, pcm: ArrayLike) -> NDArray[Any]:
    samples = as_float_array(call, "pcm", pcm)
    if samples.ndim != 1:
        raise ValueError(f"{call}: pcm must be mono, of shape (samples,), got {samples.shape}")
    with np.errstate(invalid="ignore"):
        if (
            samples.size
            and not -_LOUDEST <= float(samples.min()) <= float(samples.max()) <= _LOUDEST
        ):
            place = np.argmin(np.abs(samples, dtype=np.float64) <= _LOUDEST)
            raise ValueError(
                f"{call}: pcm must be finite and within {_LOUDEST:g} (full scale is 1), got"
                f" {samples[place]} at sample {place}"
            )
    return samples
