"""Tokens to logits: the embedding, the decoder and the head, as one program for each shape."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..device.protocol import Buffer, Step
from ..nn.decoder import Cache, Pass
from ..nn.programs import Programs
from .description import Description
from .weights import Weights

CHUNK = 256  # the most rows in a pass: more would add memory, and no speed


class _Program(NamedTuple):
    tokens: Buffer
    layers: Pass
    run: Callable[[], None]
    logits: Buffer | None


class Network:
    def __init__(self, model: Description, weights: Weights, cache_dtype: np.dtype[Any]) -> None:
        self.description, self.device = model, weights.decoder.device
        self._weights, self._cache_dtype = weights, cache_dtype
        self._programs = Programs(partial(_prepare, model, weights, cache_dtype))

    def cache(self, length: int) -> Cache:
        return Cache(self._weights.decoder, length, self._cache_dtype, min(length, CHUNK))

    def run(
        self,
        caches: Sequence[Cache],
        positions: Sequence[int],
        tokens: NDArray[np.int64],
        wanted: int,
    ) -> NDArray[np.float32]:
        """The logits of the last `wanted` of `tokens`, which has a row for each cache."""
        longest = 1 << (max(cache.length for cache in caches) - 1).bit_length()
        with (
            self._programs.borrow(*tokens.shape, wanted, longest) as program,
            self.device as device,
        ):
            device.write(program.tokens, tokens.reshape(-1))
            program.layers.seek(caches, positions)
            program.run()
            if program.logits is None:
                return np.empty((0, self.description.vocabulary), np.float32)
            return device.read(program.logits)


def _prepare(
    model: Description,
    weights: Weights,
    cache_dtype: np.dtype[Any],
    sequences: int,
    tokens: int,
    wanted: int,
    longest: int,
) -> _Program:
    rows, logits = sequences * tokens, None
    scale = math.sqrt(model.width) if model.family.scales_embedding else 1.0
    with weights.decoder.device as device:
        indices, x = device.zeros((rows,), np.int64), device.zeros((rows, model.width))
        layers = Pass(weights.decoder, x, sequences, cache_dtype, longest, wanted=wanted)
        steps = [
            Step(device.take(weights.embedding, rows, scale=scale), (indices, x)),
            *layers.steps,
        ]
        if wanted:
            last, logits = x[rows - wanted :], device.zeros((wanted, model.vocabulary))
            steps += weights.norm.step(device, last, last), weights.head.step(device, last, logits)
        return _Program(indices, layers, device.program(steps), logits)
