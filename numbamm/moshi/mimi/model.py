"""`Mimi`: the codec's weights, and whole clips."""

import functools
import os
from collections.abc import Iterable
from typing import Any

from numpy.typing import ArrayLike

from ..._checks import as_columns, check_type, integer, integer_within
from ...io.folder import Source
from ...io.loading import open_source
from ...nn.programs import Programs
from .checkpoint import NetworkReader
from .network import Codes, Network, Rows
from .passes import Program
from .source import open_mimi
from .stream import MimiStream, decode, encode


class Mimi:
    """Kyutai's neural audio codec: 80 ms of 24 kHz mono audio to a few codes, and back.

    It holds only weights, so any number of streams and threads can share one. Get it from `load`.

    Examples
    --------
    >>> import numpy as np
    >>> from numbamm.moshi import Mimi
    >>> mimi = Mimi.load("kyutai/mimi", codebooks=8)
    >>> codes = mimi.encode(np.sin(np.arange(mimi.sample_rate) / 10) / 4)
    >>> codes.shape, mimi.decode(codes).shape
    ((8, 13), (24960,))
    """

    def __init__(self, network: Network) -> None:
        if not isinstance(network, Network):
            raise TypeError("Mimi: get one from Mimi.load(path_or_hub_id)")
        self._network = network
        self._programs = Programs(functools.partial(Program, network), most=16)

    @classmethod
    def load(
        cls,
        path_or_hub_id: str | os.PathLike[str] = "kyutai/mimi",
        codebooks: int = 8,
        *,
        filename: str | None = None,
        revision: str | None = None,
    ) -> "Mimi":
        """Read a checkpoint in transformers' layout or in Kyutai's.

        Parameters
        ----------
        path_or_hub_id : str or path
            A file, a folder or a Hugging Face id. That of a Moshi model gives the codec it ships.
        codebooks : int
            Codes in a frame: from 1 to as many as the checkpoint has, which is 32 in Kyutai's.
        filename, revision : str, optional
            As in `numbamm.load`.

        Raises
        ------
        FormatError
            The checkpoint is damaged, is not Mimi's, or has a setting that isn't supported.
        """
        codebooks = integer_within("Mimi.load", "codebooks", codebooks, 1)
        return cls._read(*open_source("Mimi.load", path_or_hub_id, filename, revision), codebooks)

    @classmethod
    def _read(cls, source: Source, name: str | None, codebooks: int) -> "Mimi":
        return cls(NetworkReader(*open_mimi(source, name)).network(codebooks))

    @property
    def sample_rate(self) -> int:
        """Samples in a second."""
        return self._network.sample_rate

    @property
    def frame_size(self) -> int:
        """Samples in a frame."""
        return self._network.frame_size

    @property
    def codebooks(self) -> int:
        """Codes in a frame."""
        return self._network.codebooks

    @property
    def codebook_size(self) -> int:
        """One more than the largest code."""
        return self._network.codebook_size

    def encode(self, pcm: ArrayLike) -> Codes:
        """Mono float samples to int64 codes of shape (codebooks, frames).

        Zeros fill the last frame.
        """
        return encode("Mimi.encode", [self.stream()], [pcm], finish=True)[0]

    def decode(self, codes: ArrayLike) -> Rows:
        """Codes of shape (codebooks, frames) to float32 samples."""
        return decode("Mimi.decode", [self.stream()], [codes], one_frame_allowed=False)[0]

    def encode_many(self, streams: Iterable[MimiStream], pcms: Iterable[ArrayLike]) -> list[Codes]:
        """Each stream's `encode_step`, with the same bits, in shared passes over the weights."""
        return encode("Mimi.encode_many", *self._batch("Mimi.encode_many", streams, pcms=pcms))

    def decode_many(self, streams: Iterable[MimiStream], codes: Iterable[ArrayLike]) -> list[Rows]:
        """Each stream's `decode_step`, with the same bits, in shared passes over the weights."""
        return decode("Mimi.decode_many", *self._batch("Mimi.decode_many", streams, codes=codes))

    def stream(self, codebooks: int | None = None) -> MimiStream:
        """A new stream, with a history of its own. It may use only the first `codebooks`."""
        most = self.codebooks
        count = most if codebooks is None else integer("Mimi.stream", "codebooks", codebooks)
        if not 1 <= count <= most:
            raise ValueError(f"Mimi.stream: codebooks must be 1 to the {most} loaded, got {count}")
        return MimiStream(self._network, self._programs, count)

    def __repr__(self) -> str:
        return f"<Mimi with {self.codebooks} codebooks>"

    def _batch(self, call: str, streams: Any, **inputs: Any) -> tuple[list[MimiStream], list[Any]]:
        members, given = as_columns(call, {"streams": streams, **inputs})
        for stream in members:
            check_type(call, "each of streams", stream, MimiStream)
        if len({stream for stream in members if stream._network is self._network}) < len(members):
            raise ValueError(f"{call}: the streams must be this codec's, and each given once")
        return members, given
