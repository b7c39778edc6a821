"""Mimi's layers. They hold weights alone, and a signal is float32 of shape (time, channels)."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...device.choice import CPU
from ...device.protocol import FLOAT32, Activation, Plan, Step
from ...nn.decoder import Buffers, Cache, Decoder, Pass, Projection

Rows: TypeAlias = NDArray[np.float32]
Codes: TypeAlias = NDArray[np.int64]  # (codebooks, frames)
MOST_FRAMES = 16  # in one pass: enough to hide the reading of the weights


class State:
    """What the layers of one direction remember, and the buffers that they pass signals in."""

    def __init__(self) -> None:
        self.buffers = Buffers(CPU)
        self._kept: dict[Hashable, Any] = {}

    def kept(self, owner: Hashable, make: Callable[[], Any]) -> Any:
        if owner not in self._kept:
            self._kept[owner] = make()
        return self._kept[owner]


class Recipe:
    """The steps of a pass over some frames, to which each layer adds its own."""

    def __init__(self, state: State, at_start: bool) -> None:
        self.state, self.buffer, self._at_start = state, state.buffers, at_start
        self.steps: list[Step] = []
        self.transformers: list[tuple[Pass, Cache, int]] = []  # with the positions in a frame

    def seek(self, frame: int) -> None:
        for layers, cache, per_frame in self.transformers:
            layers.seek([cache], [frame * per_frame])

    def add(self, plan: Plan, *buffers: Any) -> None:
        self.steps.append(Step(plan, buffers))

    def project(self, projection: Projection, x: Rows, out: Rows, **options: Any) -> Rows:
        self.steps.append(projection.step(CPU, x, out, **options))
        return out

    def copy(self, x: Rows, out: Rows, activation: Activation = "none") -> None:
        self.add(CPU.activate(x.size, activation), x, out)

    def window(
        self, owner: Hashable, x: Rows, past: int, activation: Activation, *, edge: bool = False
    ) -> Rows:
        """x, activated, after the `past` rows that came before it: at first zeros, or its edge."""
        window: Rows = self.buffer("window", past + len(x), x.shape[1])
        self.copy(x, window[past:], activation)
        if past:
            history = self.state.kept(owner, lambda: CPU.zeros((past, x.shape[1])))
            for row in history if edge and self._at_start else ():
                self.copy(window[past], row)
            self.copy(history, window[:past])
            self.copy(window[-past:], history)
        return window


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
        past = self.taps.matrix.shape[1] // x.shape[1] - self.stride
        window = recipe.window(self, x, past, self.activation, edge=self.edge)
        rows = len(x) // self.stride * (self.taps.outputs // self.channels)
        out = recipe.buffer(role, rows, self.channels)
        return recipe.project(self.taps, window, out, hop=self.stride * x.shape[1], add=add)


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
        (channels, _, stride), window = self.taps.shape, recipe.window(self, x, 1, "none")
        out: Rows = recipe.buffer("signal", len(x) * stride, channels)
        pairs = np.lib.stride_tricks.sliding_window_view(window, 2, axis=0).swapaxes(0, 1)
        arrays = pairs[:, :, None], self.taps[:, None], out.T.reshape(channels, -1, 1, stride)
        a, b, result = ((array.dtype, array.shape, array.strides) for array in arrays)
        recipe.add(CPU.matmul(a, b, result, FLOAT32), window, self.taps, out)
        return out


@dataclass(frozen=True, eq=False)
class Transformer:
    decoder: Decoder
    context: int
    per_frame: int  # positions

    def __call__(self, x: Rows, recipe: Recipe) -> Rows:
        tokens = MOST_FRAMES * self.per_frame
        cache = recipe.state.kept(self, lambda: Cache(self.decoder, self.context, FLOAT32, tokens))
        layers = Pass(self.decoder, x, 1, FLOAT32, self.context, recipe.buffer)
        recipe.steps += layers.steps
        recipe.transformers.append((layers, cache, self.per_frame))
        return x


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
