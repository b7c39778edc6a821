"""A conversation's worth of Mimi: what the encoder and the decoder remember between calls."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._integers import ceildiv
from ...nn.programs import Programs
from ...ops.arguments import as_array, as_float_array
from .network import MOST_FRAMES, Codes, Memory, Network, Rows
from .passes import Program

_LOUDEST = 1e6  # far above any audio, and far enough below what would overflow a layer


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

    def __init__(self, network: Network, programs: Programs[Program], codebooks: int) -> None:
        self._network, self._programs, self._codebooks = network, programs, codebooks
        self._encoding, self._decoding = threading.Lock(), threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Forget all that came before, samples that are waiting for a whole frame included."""
        with self._encoding, self._decoding:
            self._encoder, self._decoder = Memory(), Memory()
            self._waiting = np.zeros(0, np.float32)

    def encode_step(self, pcm: ArrayLike) -> Codes:
        """The codes, (codebooks, frames), of the frames that these mono samples complete."""
        return encode("MimiStream.encode_step", [self], [pcm])[0]

    def flush(self) -> Codes:
        """The codes of the samples that are waiting, if any, with zeros to fill their frame."""
        return encode("MimiStream.flush", [self], [np.zeros(0)], finish=True)[0]

    def decode_step(self, codes: ArrayLike) -> Rows:
        """The float32 samples of codes of shape (codebooks, frames), or of one 1-D frame."""
        return decode("MimiStream.decode_step", [self], [codes])[0]

    def _checked_codes(self, call: str, given: ArrayLike, one_frame_allowed: bool) -> NDArray[Any]:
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
        return codes


def encode(
    call: str, streams: Sequence[MimiStream], pcms: Sequence[ArrayLike], *, finish: bool = False
) -> list[Codes]:
    """If `finish`, zeros fill each stream's last frame."""
    given = [checked_samples(call, pcm) for pcm in pcms]

    def samples(place: int, first: int, stop: int | None) -> Rows:
        """Only a pass at a time is joined to what was waiting, so that nothing large is copied."""
        waiting, size = streams[place]._waiting, streams[place]._network.frame_size
        start, end = first * size, len(waiting) + len(given[place]) if stop is None else stop * size
        parts = waiting[start:end], given[place][max(start - len(waiting), 0) : end - len(waiting)]
        joined = np.concatenate(parts, dtype=np.float32, casting="unsafe")
        missing = end - start - len(joined)
        return np.pad(joined, (0, missing)) if missing > 0 else joined

    with _holding([stream._encoding for stream in streams]):
        results = []
        for stream, pcm in zip(streams, given, strict=True):
            count, size = len(stream._waiting) + len(pcm), stream._network.frame_size
            frames = ceildiv(count, size) if finish else count // size
            results.append(np.empty((stream._codebooks, frames), np.int64))
        _convert(streams, True, samples, results, 1)
        for place, (stream, codes) in enumerate(zip(streams, results, strict=True)):
            stream._waiting = samples(place, codes.shape[1], None)
    return results


def decode(
    call: str,
    streams: Sequence[MimiStream],
    codes: Sequence[ArrayLike],
    *,
    one_frame_allowed: bool = True,
) -> list[Rows]:
    given = [
        s._checked_codes(call, each, one_frame_allowed)
        for s, each in zip(streams, codes, strict=True)
    ]
    size = streams[0]._network.frame_size if streams else 1
    results = [np.empty(each.shape[1] * size, np.float32) for each in given]
    with _holding([stream._decoding for stream in streams]):
        _convert(streams, False, lambda n, first, stop: given[n][:, first:stop], results, size)
    return results


def _convert(
    streams: Sequence[MimiStream],
    encodes: bool,
    source: Callable[[int, int, int], NDArray[Any]],
    results: Sequence[NDArray[Any]],
    size: int,
) -> None:
    """Fill results that have `size` to a frame, a few frames at a time so that memory is flat."""
    totals = [result.shape[-1] // size for result in results]
    for codebooks in {stream._codebooks for stream in streams}:
        first, places = 0, [n for n, stream in enumerate(streams) if stream._codebooks == codebooks]
        while places := [n for n in places if totals[n] > first]:
            stop = min(first + max(MOST_FRAMES // len(places), 1), *(totals[n] for n in places))
            memories = [streams[n]._encoder if encodes else streams[n]._decoder for n in places]
            pieces = [source(n, first, stop) for n in places]
            with streams[0]._programs.borrow(encodes, len(places), stop - first, codebooks) as run:
                made = run(memories, pieces)
            for n, piece in zip(places, made, strict=True):
                results[n][..., first * size : stop * size] = piece
            first = stop


def _holding(locks: list[Any]) -> contextlib.ExitStack:
    """In one order, so that two batches never wait for each other."""
    with contextlib.ExitStack() as held:
        for lock in sorted(locks, key=id):
            held.enter_context(lock)
        return held.pop_all()


def checked_samples(call: str, pcm: ArrayLike) -> NDArray[Any]:
    samples = as_float_array(call, "pcm", pcm)
    if samples.ndim != 1:
        raise ValueError(f"{call}: pcm must be mono, of shape (samples,), got {samples.shape}")
    with np.errstate(invalid="ignore"):
        least, most = float(samples.min(initial=0)), float(samples.max(initial=0))
        if not -_LOUDEST <= least <= most <= _LOUDEST:
            place = np.argmin(np.abs(samples, dtype=np.float64) <= _LOUDEST)
            raise ValueError(
                f"{call}: pcm must be finite and within {_LOUDEST:g} (full scale is 1), got"
                f" {samples[place]} at sample {place}"
            )
    return samples
