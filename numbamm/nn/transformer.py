"""A stack of pre-norm decoder layers, on any backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ops.backend import Backend, Buffer, Matrix


class Shape(NamedTuple):
    width: int
    layers: int
    heads: int
    kv_heads: int
    rope_base: float | None  # None for no positions at all
    interleaved: bool

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size


class Norm(NamedTuple):
    weight: Buffer
    bias: Buffer | None
    eps: float


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix
    hidden: int  # the width after gating


class Stack:
    """The buffers and caches of a batch of sequences that advance one token at a time."""

    def __init__(
        self,
        backend: Backend,
        shape: Shape,
        layers: Sequence[Layer],
        batch: int,
        context: int,
        cache_dtype: np.dtype[Any],
    ) -> None:
        """`layers` are all that it will run, which may differ from token to token."""
        self._backend, self._interleaved = backend, shape.interleaved
        self.x, self.normed, self._mixed = (backend.zeros((batch, shape.width)) for _ in range(3))
        self._qkv = backend.zeros((batch, shape.qkv_width))
        self._hidden = {
            width: (backend.zeros((batch, 2 * width)), backend.zeros((batch, width)))
            for width in {layer.hidden for layer in layers}
        }
        self._rings = [
            backend.ring(batch, shape.kv_heads, shape.head_size, context, cache_dtype, 1)
            for _ in range(shape.layers)
        ]

    def run(self, layers: Sequence[Layer], position: Buffer, rotation: Buffer | None) -> None:
        """Take `x` through the layers, in place."""
        backend, x = self._backend, self.x
        for layer, ring in zip(layers, self._rings, strict=True):
            backend.linear(self.normalise(layer.attention_norm), layer.qkv, self._qkv)
            backend.attend(self._qkv, ring, position, rotation, self._interleaved, self._mixed)
            backend.linear(self._mixed, layer.attention_out, x, add=True)
            both, gated = self._hidden[layer.hidden]
            backend.linear(self.normalise(layer.mlp_norm), layer.mlp_in, both)
            backend.gate(both, gated)
            backend.linear(gated, layer.mlp_out, x, add=True)

    def normalise(self, norm: Norm) -> Buffer:
        self._backend.norm(self.x, norm.weight, norm.bias, norm.eps, self.normed)
        return self.normed
