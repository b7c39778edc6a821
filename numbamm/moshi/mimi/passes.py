"""Taking some frames of some streams through one direction of Mimi, in one pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...device.choice import CPU
from .network import Memory, Network, Recipe


class Program:
    """The steps and buffers for one shape of pass. It gives each stream's result."""

    def __init__(
        self, network: Network, encodes: bool, streams: int, frames: int, codebooks: int
    ) -> None:
        self._recipe = recipe = Recipe(streams)
        pcm = CPU.zeros((streams, frames * network.frame_size))
        codes = CPU.zeros((codebooks, streams * frames), np.int64)
        by_stream = codes.reshape(codebooks, streams, frames).swapaxes(0, 1)
        if encodes:
            network.encode(pcm, recipe, codes)
        else:
            network.decode(codes, recipe, pcm)
        self._source, self._result = (pcm, by_stream) if encodes else (by_stream, pcm)
        self._frames, self._run = frames, CPU.program(recipe.steps)

    def __call__(self, memories: Sequence[Memory], sources: Sequence[NDArray[Any]]) -> NDArray[Any]:
        for room, source in zip(self._source, sources, strict=True):
            room[...] = source
        self._recipe.recall(memories)
        self._run()
        self._recipe.remember(memories, self._frames)
        return np.array(self._result)
