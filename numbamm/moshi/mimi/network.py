"""Mimi's layers. They hold weights alone, and a signal is float32 of shape (time, channels).

In a batch, one stream's rows follow another's.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ..._arrays import FLOAT32
from ...device.choice import CPU
from ...device.protocol import Activation, Plan, Step
from ...nn.decoder import Buffers, Cache, Decoder, Pass, Projection

Rows: TypeAlias = NDArray[np.float32]
Codes: TypeAlias = NDArray[np.int64]  # (codebooks, frames)
MOST_FRAMES = 16  # in one pass: enough to hide the reading of the weights
_FEW_ROWS = 32  # below it, a stream's own product would be bound by reading the weights


class Memory:
    """What one direction of a stream remembers: by layer, its last rows or its KV cache."""

    def __init__(self) -> None:
        self.frames = 0
        self.kept: dict[Hashable, Any] = {}


class Recipe:
    """The steps of a pass over some frames of some streams. Each layer adds its own."""

    def __init__(self, streams: int) -> None:
        self.streams, self.buffer = streams, Buffers(CPU)
        self.steps: list[Step] = []
        self.transformers: dict[Transformer, Pass] = {}
        self._histories: dict[Hashable, Rows] = {}
        self._edges: list[NDArray[np.int64]] = []

    def recall(self, memories: Sequence[Memory]) -> None:
        for owner, history in self._histories.items():
            for rows, memory in zip(history, memories, strict=True):
                rows[...] = memory.kept.get(owner, 0)
        for sources in self._edges:
            past = sources.shape[1]
            sources[...] = [range(past) if each.frames else [past] * past for each in memories]
        for owner, layers in self.transformers.items():
            for memory in memories:
                if owner not in memory.kept:
                    memory.kept[owner] = owner.new_cache()
            positions = [memory.frames * owner.per_frame for memory in memories]
            layers.seek([memory.kept[owner] for memory in memories], positions)

    def remember(self, memories: Sequence[Memory], frames: int) -> None:
        for place, memory in enumerate(memories):
            memory.kept |= {owner: rows[place].copy() for owner, rows in self._histories.items()}
            memory.frames += frames

    def add(self, plan: Plan, *buffers: Any) -> None:
        self.steps.append(Step(plan, buffers))

    def project(self, projection: Projection, x: Rows, out: Rows, **options: Any) -> Rows:
        self.steps.append(projection.step(CPU, x, out, **options))
        return out

    def copy(self, x: Rows, out: Rows, activation: Activation = "none") -> None:
        self.add(CPU.activate(x.size, activation), x, out)

    def windows(
        self, owner: Hashable, x: Rows, past: int, activation: Activation, *, edge: bool = False
    ) -> Rows:
        """Each stream's x, activated, after its last `past` rows: at first zeros, or its edge."""
        by_stream = x.reshape(self.streams, -1, x.shape[1])
        windows: Rows = self.buffer("window", self.streams, past + by_stream.shape[1], x.shape[1])
        if not past:
            self.copy(x, windows, activation)
            return windows
        history = self._histories[owner] = CPU.zeros((self.streams, past, x.shape[1]))
        if edge:
            self._edges.append(np.zeros((self.streams, past), np.int64))
        for place, window in enumerate(windows):
            self.copy(by_stream[place], window[past:], activation)
            self.copy(history[place], window[:past])
            if edge:
                self.add(CPU.take(window, past), self._edges[-1][place], window)
            self.copy(window[-past:], history[place])
        return windows


Layer: TypeAlias = Callable[[Rows, Recipe], Rows]


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal convolution. A transposed one is that of two taps, with outputs for several rows."""

    taps: Projection  # its columns go tap by tap
    channels: int  # of the result
    activation: Activation  # of the input
    stride: int = 1
    edge: bool = False

    def __call__(self, x: Rows, recipe: Recipe, role: str = "signal", add: bool = False) -> Rows:
        width, streams = x.shape[1], recipe.streams
        taps, rows = self.taps.matrix.shape[1] // width, len(x) // streams // self.stride
        windows = recipe.windows(self, x, taps - self.stride, self.activation, edge=self.edge)
        out: Rows = recipe.buffer(role, streams, rows, self.taps.outputs)
        if streams == 1 or rows >= _FEW_ROWS:
            for window, own in zip(windows, out, strict=True):
                recipe.project(self.taps, window, own, hop=self.stride * width, add=add)
        else:  # copy out each row's taps, so that one product serves all streams
            numbers = np.arange(windows.size // width).reshape(streams, -1)
            chosen = sliding_window_view(numbers, taps, axis=1)[:, :: self.stride].flatten()
            unfolded = recipe.buffer("unfolded", len(chosen), width)
            recipe.add(CPU.take(windows.reshape(-1, width), len(chosen)), chosen, unfolded)
            recipe.project(self.taps, unfolded, out, add=add)
        return out.reshape(-1, self.channels)


@dataclass(frozen=True, eq=False)
class ResidualBlock:
    narrow: Convolution
    widen: Convolution

    def __call__(self, x: Rows, recipe: Recipe) -> Rows:
        return self.widen(self.narrow(x, recipe, "branch"), recipe, add=True)


@dataclass(frozen=True, eq=False)
class Upsampling:
    """A transposed convolution of each channel alone: a stack of tiny matrix products."""

    taps: Rows  # (channels, 2, stride), for the earlier row and then the later

    def __call__(self, x: Rows, recipe: Recipe) -> Rows:
        (channels, _, stride), windows = self.taps.shape, recipe.windows(self, x, 1, "none")
        out: Rows = recipe.buffer("signal", len(x) * stride, channels)
        pairs = sliding_window_view(windows, 2, axis=1)[..., None, :]
        results = out.reshape(recipe.streams, -1, stride, channels).swapaxes(2, 3)[..., None, :]
        a, b, result = (
            (each.dtype, each.shape, each.strides) for each in (pairs, self.taps, results)
        )
        recipe.add(CPU.matmul(a, b, result, FLOAT32), windows, self.taps, out)
        return out


@dataclass(frozen=True, eq=False)
class Transformer:
    decoder: Decoder
    context: int
    per_frame: int  # positions

    def __call__(self, x: Rows, recipe: Recipe) -> Rows:
        layers = Pass(self.decoder, x, recipe.streams, FLOAT32, self.context, recipe.buffer)
        recipe.steps += layers.steps
        recipe.transformers[self] = layers
        return x

    def new_cache(self) -> Cache:
        return Cache(self.decoder, self.context, FLOAT32, MOST_FRAMES * self.per_frame)


class Codebook(NamedTuple):
    centroids: Rows
    scores: Projection  # the nearest centroid scores highest


class Quantizer(NamedTuple):
    """One branch of the residual quantizer. It uses as many codebooks as it is given codes."""

    narrow: Projection
    books: list[Codebook]
    widen: Projection

    def encode(self, x: Rows, recipe: Recipe, codes: Codes) -> None:
        frames, greedy = len(x), np.zeros((len(x), 4))
        rest = recipe.project(self.narrow, x, recipe.buffer("window", frames, self.narrow.outputs))
        for (centroids, scoring), chosen in zip(self.books, codes, strict=False):
            scores = recipe.project(scoring, rest, recipe.buffer("branch", frames, len(centroids)))
            recipe.add(CPU.sample(*scores.shape), scores, greedy, chosen)
            recipe.add(CPU.take(centroids, frames, scale=-1.0, add=True), chosen, rest)

    def decode(self, codes: Codes, recipe: Recipe, out: Rows, *, add: bool) -> None:
        total = recipe.buffer("window", len(out), self.narrow.outputs)
        for place, (book, chosen) in enumerate(zip(self.books, codes, strict=False)):
            recipe.add(CPU.take(book.centroids, len(out), add=place > 0), chosen, total)
        recipe.project(self.widen, total, out, add=add)


class Network(NamedTuple):
    """`encode` and `decode` add the steps of a pass to a recipe."""

    encoder: list[Layer]
    quantizers: list[Quantizer]  # semantic, then acoustic
    decoder: list[Layer]
    sample_rate: int
    frame_size: int

    @property
    def codebooks(self) -> int:
        return sum(len(quantizer.books) for quantizer in self.quantizers)

    @property
    def codebook_size(self) -> int:
        return len(self.quantizers[0].books[0].centroids)

    def encode(self, pcm: Rows, recipe: Recipe, codes: Codes) -> None:
        x = pcm.reshape(-1, 1)
        for layer in self.encoder:
            x = layer(x, recipe)
        for quantizer, own in self._shares(codes):
            quantizer.encode(x, recipe, own)

    def decode(self, codes: Codes, recipe: Recipe, pcm: Rows) -> None:
        x = recipe.buffer("signal", codes.shape[1], self.quantizers[0].widen.outputs)
        for place, (quantizer, own) in enumerate(self._shares(codes)):
            quantizer.decode(own, recipe, x, add=place > 0)
        for layer in self.decoder:
            x = layer(x, recipe)
        recipe.copy(x, pcm)

    def _shares(self, codes: Codes) -> list[tuple[Quantizer, Codes]]:
        shares = np.split(codes, [len(self.quantizers[0].books)])
        return [pair for pair in zip(self.quantizers, shares, strict=False) if len(pair[1])]
