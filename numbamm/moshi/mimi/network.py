"""Mimi's layers. They hold weights alone, and a signal is float32 of shape (time, channels)."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...cpu.codec.activations import Activation, activate
from ...cpu.codec.codebooks import add_centroids, choose
from ...cpu.codec.product import Matrix, multiply
from ...cpu.codec.upsample import upsample
from ...cpu.transformer.ring import Ring
from ...cpu.transformer.rows import Rows
from ...ops.cpu_backend import CpuBackend
from ...ops.rotation import rotation

Codes: TypeAlias = NDArray[np.int64]  # (codebooks, frames)
MOST_FRAMES = 16  # in one pass: enough to hide the reading of the weights
_cpu = CpuBackend()


class State:
    """What the layers of one direction remember, and the buffers that they pass signals in."""

    def __init__(self) -> None:
        self.at_start = True
        self._kept: dict[Hashable, Any] = {}
        self._buffers: dict[str, Rows] = {}

    def kept(self, owner: Hashable, make: Callable[[], Any]) -> Any:
        if owner not in self._kept:
            self._kept[owner] = make()
        return self._kept[owner]

    def buffer(self, role: str, rows: int, channels: int) -> Rows:
        """Layers share a few buffers, which therefore stay in the cache."""
        if role not in self._buffers or self._buffers[role].size < rows * channels:
            self._buffers[role] = _cpu.zeros((rows * channels,))
        return self._buffers[role][: rows * channels].reshape(rows, channels)

    def window(
        self, owner: Hashable, x: Rows, past: int, activation: Activation, *, edge: bool = False
    ) -> Rows:
        """x, activated, after the `past` rows that came before it: at first zeros, or its edge."""
        window = self.buffer("window", past + len(x), x.shape[1])
        activate(x, activation, window[past:])
        if past:
            history = self.kept(owner, lambda: _cpu.zeros((past, x.shape[1])))
            if edge and self.at_start:
                history[:] = window[past]
            activate(history, Activation.NONE, window[:past])
            activate(window[-past:], Activation.NONE, history)
        return window


Layer: TypeAlias = Callable[[Rows, State], Rows]


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal convolution. A transposed one is that of two taps, with outputs for several rows."""

    matrix: Matrix  # its columns go tap by tap
    channels: int  # of the result
    activation: Activation  # of the input
    stride: int = 1
    edge: bool = False

    def __call__(self, x: Rows, state: State, role: str = "signal", add: bool = False) -> Rows:
        past = self.matrix.depth // x.shape[1] - self.stride
        window = state.window(self, x, past, self.activation, edge=self.edge)
        rows = len(x) // self.stride * (self.matrix.outputs // self.channels)
        out = state.buffer(role, rows, self.channels)
        multiply(window, self.matrix, out, hop=self.stride * x.shape[1], add=add)
        return out


@dataclass(frozen=True, eq=False)
class ResidualBlock:
    narrow: Convolution
    widen: Convolution

    def __call__(self, x: Rows, state: State) -> Rows:
        return self.widen(self.narrow(x, state, "branch"), state, add=True)


@dataclass(frozen=True, eq=False)
class Upsampling:
    taps: Rows

    def __call__(self, x: Rows, state: State) -> Rows:
        window = state.window(self, x, 1, Activation.NONE)
        out = state.buffer("signal", len(x) * self.taps.shape[1], x.shape[1])
        upsample(window, self.taps, out)
        return out


class TransformerLayer(NamedTuple):
    """The layer scales are folded into `mix` and `narrow`."""

    attention_norm: tuple[Rows, Rows]
    qkv: Matrix
    mix: Matrix
    mlp_norm: tuple[Rows, Rows]
    widen: Matrix
    narrow: Matrix


@dataclass(frozen=True, eq=False)
class Transformer:
    layers: list[TransformerLayer]
    heads: int
    head_size: int
    context: int
    rope_base: float
    interleaved: bool
    eps: float
    per_frame: int  # positions

    def seek(self, state: State, first_frame: int, frames: int) -> None:
        """Say where the next call is. This is the one thing that a replay can't repeat."""
        position, turns, _ = state.kept(self, self._new_memory)
        position[0], count = first_frame * self.per_frame, frames * self.per_frame
        turns[:count] = rotation(
            position[0], count, self.head_size, self.rope_base, self.interleaved
        )

    def __call__(self, x: Rows, state: State) -> Rows:
        position, turns, rings = state.kept(self, self._new_memory)
        normed = state.buffer("normed", *x.shape)
        heard = state.buffer("window", len(x), self.heads * self.head_size)
        for layer, ring in zip(self.layers, rings, strict=True):
            qkv = state.buffer("branch", len(x), layer.qkv.outputs)
            _cpu.norm(x, *layer.attention_norm, self.eps, normed)
            multiply(normed, layer.qkv, qkv)
            _cpu.attend(qkv, ring, position, turns, self.interleaved, heard)
            multiply(heard, layer.mix, x, add=True)

            hidden = state.buffer("branch", len(x), layer.widen.outputs)
            _cpu.norm(x, *layer.mlp_norm, self.eps, normed)
            multiply(normed, layer.widen, hidden)
            activate(hidden, Activation.GELU, hidden)
            multiply(hidden, layer.narrow, x, add=True)
        return x

    def _new_memory(self) -> tuple[NDArray[np.int64], Rows, list[Ring]]:
        tokens = MOST_FRAMES * self.per_frame
        shape = 1, self.heads, self.head_size, self.context
        rings = [_cpu.ring(*shape, np.dtype(np.float32), tokens) for _ in self.layers]
        return np.zeros(1, np.int64), _cpu.zeros((tokens, 2, self.head_size)), rings


class Quantizer(NamedTuple):
    """One branch of the residual quantizer. It uses as many codebooks as it is given codes."""

    narrow: Matrix
    books: list[Matrix]
    widen: Matrix

    def encode(self, x: Rows, state: State, codes: Codes) -> None:
        rest = state.buffer("window", len(x), self.narrow.outputs)
        multiply(x, self.narrow, rest)
        for book, chosen in zip(self.books, codes, strict=False):
            choose(rest, book, state.buffer("branch", len(x), book.outputs), chosen)
            add_centroids(book, chosen, -1, rest)

    def decode(self, codes: Codes, state: State, out: Rows, *, add: bool) -> None:
        total = state.buffer("window", len(out), self.widen.depth)
        for place, (book, chosen) in enumerate(zip(self.books, codes, strict=False)):
            add_centroids(book, chosen, 1, total, fresh=place == 0)
        multiply(total, self.widen, out, add=add)


class Network(NamedTuple):
    """Both directions only launch kernels once past their start, so a pass can be recorded."""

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
        return self.quantizers[0].books[0].outputs

    def encode(self, pcm: Rows, state: State, codes: Codes) -> None:
        x = pcm.reshape(-1, 1)
        for layer in self.encoder:
            x = layer(x, state)
        for quantizer, own in self._shares(codes):
            quantizer.encode(x, state, own)

    def decode(self, codes: Codes, state: State, pcm: Rows) -> None:
        x = state.buffer("signal", codes.shape[1], self.quantizers[0].widen.outputs)
        for place, (quantizer, own) in enumerate(self._shares(codes)):
            quantizer.decode(own, state, x, add=place > 0)
        for layer in self.decoder:
            x = layer(x, state)
        activate(x, Activation.NONE, pcm)

    def _shares(self, codes: Codes) -> list[tuple[Quantizer, Codes]]:
        shares = np.split(codes, [len(self.quantizers[0].books)])
        return [pair for pair in zip(self.quantizers, shares, strict=False) if len(pair[1])]
