"""The one stack of pre-norm transformer layers, for any model on any device.

A `Decoder` holds weights, a `Cache` one sequence's keys and values, and a `Pass` the buffers and
the steps that take a batch of sequences through the layers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .._arrays import FLOAT32
from ..device.protocol import Activation, Buffer, Device, Matrix, Step
from .rotation import Rope


class Projection(NamedTuple):
    """`x @ matrix.T + bias`."""

    matrix: Matrix
    outputs: int
    bias: Buffer | None = None
    exact: bool = False

    def step(
        self, device: Device, x: Buffer, out: Buffer, *, add: bool = False, hop: int | None = None
    ) -> Step:
        rows, has_bias = out.size // self.outputs, self.bias is not None
        plan = device.linear(
            self.matrix, rows, exact=self.exact, has_bias=has_bias, add=add, hop=hop
        )
        return Step(plan, (x, self.bias, out))


class Norm(NamedTuple):
    """RMSNorm or, with a bias, LayerNorm."""

    weight: Buffer
    bias: Buffer | None
    eps: float

    def step(self, device: Device, x: Buffer, out: Buffer, *, add: bool = False) -> Step:
        rows, width = x.shape
        return Step(device.norm(rows, width, self.eps, add=add), (x, self.weight, self.bias, out))


class Router(NamedTuple):
    """Picks each token's experts, and weights them by the softmax of these scores."""

    scores: Projection
    chosen: int
    normalise: bool  # whether the chosen weights add up to 1


class Mlp(NamedTuple):
    """With a router, the projections' matrices are stacks of experts, with no biases."""

    up: Sequence[Projection]  # side by side: the gate's outputs, if it is gated, and then the rest
    down: Projection
    activation: Activation = "silu"
    is_gated: bool = True
    router: Router | None = None


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Sequence[Projection]  # side by side, in any grouping of the three
    attention_out: Projection
    mlp_norm: Norm
    mlp: Mlp
    rope: Rope | None = None
    window: int | None = None  # how many positions a token sees at most, its own included
    head_norms: tuple[Norm, Norm] | None = None  # RMSNorms of each head of q, and of k
    # Norms of each branch's result, before it joins the residual.
    attention_post_norm: Norm | None = None
    mlp_post_norm: Norm | None = None


class Decoder(NamedTuple):
    device: Device
    layers: Sequence[Layer]
    heads: int
    kv_heads: int
    head_size: int
    scale: float | None = None  # of the scores; by default `head_size ** -0.5`


class Cache:
    """One sequence's keys and values in every layer. Its owner keeps the position.

    It holds the last `length` positions, or a layer's window if that is shorter. A pass may bring
    up to `tokens` at once. On the CPU it takes memory only as it fills.
    """

    def __init__(self, decoder: Decoder, length: int, dtype: DTypeLike, tokens: int) -> None:
        self._device, heads = decoder.device, (decoder.kv_heads, decoder.head_size)
        self.length, self.dtype, self.tokens = length, np.dtype(dtype), tokens
        lengths = [min(layer.window or length, length) for layer in decoder.layers]
        with self._device as device:
            self._hold([device.rings(1, *heads, n, self.dtype, tokens) for n in lengths])

    @property
    def nbytes(self) -> int:
        return sum(rings.nbytes for rings in self._rings)

    def can_go_back(self, end: int, position: int) -> bool:
        """Whether a sequence that once reached `end` can go on from an earlier position."""
        _, slots, lengths = self.table.T
        return not position or bool((np.maximum(position + 1 - lengths, 0) >= end - slots).all())

    def copy(self, positions: int) -> "Cache":
        """A fork of a sequence that has reached this many positions."""
        twin = object.__new__(Cache)
        twin.__dict__ |= self.__dict__
        with self._device:
            twin._hold([rings.copy(positions) for rings in self._rings])
        return twin

    def __reduce__(self) -> Any:
        raise TypeError("a KV cache can't be pickled: its layout depends on the device")

    def _hold(self, rings: list[Any]) -> None:
        self._rings, self.table = rings, np.concatenate([each.table for each in rings])


class Buffers:
    """Activations by role. Steps share a few buffers, which therefore stay in the cache."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._by_role: dict[str, Buffer] = {}

    def __call__(self, role: str, *shape: int, dtype: DTypeLike = FLOAT32) -> Buffer:
        size = math.prod(shape)
        if role not in self._by_role or self._by_role[role].size < size:
            self._by_role[role] = self._device.zeros((size,), dtype)
        return self._by_role[role][:size].reshape(shape)


class Pass:
    """The steps that take `x` through the layers, in place. Make and `seek` it in `with device`.

    `x` has the same number of tokens for each of `sequences`, one sequence after another. Their
    caches hold `dtype`, and none is longer than `longest`. If only the last `wanted` rows of the
    result are needed, the last layer leaves the others unfinished.
    """

    def __init__(
        self,
        decoder: Decoder,
        x: Buffer,
        sequences: int,
        dtype: DTypeLike,
        longest: int,
        buffers: Buffers | None = None,
        wanted: int | None = None,
    ) -> None:
        self._decoder, self._device, rows = decoder, decoder.device, len(x)
        self._sequences, self._tokens = sequences, rows // sequences
        self._dtype, self._longest = np.dtype(dtype), longest
        self._buffer = buffers or Buffers(self._device)
        self._places = np.zeros((len(decoder.layers), sequences, 4), np.int64)
        self._rings = self._device.zeros(self._places.shape, np.int64)
        self._rotations = {
            rope: self._device.zeros((rows, 2, decoder.head_size))
            for rope in {layer.rope for layer in decoder.layers}
            if rope
        }
        self.steps: list[Step] = []
        for index, layer in enumerate(decoder.layers):
            width = decoder.heads * decoder.head_size
            mixed = self._buffer("mixed", rows, width)
            self.steps += self._attention(layer, x, self._rings[index], mixed)
            if wanted is not None and index == len(decoder.layers) - 1:
                x, mixed = x[rows - wanted :], mixed[rows - wanted :]
            if len(x):
                self.steps += self._join(layer.attention_out, layer.attention_post_norm, mixed, x)
                self.steps += self._mlp(layer, x)

    def seek(self, caches: Sequence[Cache], positions: Sequence[int]) -> None:
        """Give each sequence's cache, and the position of its first token, for the next runs.

        The steps hold only the caches' addresses, so the caller keeps them alive.
        """
        assert len(caches) == self._sequences
        for place, cache in enumerate(caches):
            assert cache.dtype == self._dtype
            assert cache.length <= self._longest
            assert cache.tokens >= self._tokens
            self._places[:, place, :3] = cache.table
        self._places[:, :, 3] = positions
        self._device.write(self._rings, self._places)
        each = self._places[0, :, 3]
        if self._tokens > 1:
            each = (each[:, None] + np.arange(self._tokens)).reshape(-1)
        for rope, buffer in self._rotations.items():
            self._device.write(buffer, rope.rotation(each))

    def _attention(self, layer: Layer, x: Buffer, rings: Buffer, out: Buffer) -> Iterator[Step]:
        device, (_, _, heads, kv_heads, size, scale) = self._device, self._decoder
        normed = self._buffer("normed", *x.shape)
        yield layer.attention_norm.step(device, x, normed)
        results = self._outputs(layer.qkv, len(x))
        for projection, result in zip(layer.qkv, results, strict=True):
            yield projection.step(device, normed, result)
        q, k, v = _columns(results, heads * size, kv_heads * size, kv_heads * size)
        norms = layer.head_norms
        plan = device.attention(
            *(self._sequences, self._tokens, heads, kv_heads, size, self._dtype),
            pitches=(q.pitch, k.pitch, v.pitch),
            scale=size**-0.5 if scale is None else scale,
            longest=min(layer.window or self._longest, self._longest),
            eps=norms[0].eps if norms else 0.0,
            interleaved=bool(layer.rope and layer.rope.interleaved),
        )
        gains = (norms[0].weight, norms[1].weight) if norms else (None, None)
        rotation = self._rotations[layer.rope] if layer.rope else None
        yield Step(plan, (q.view, k.view, v.view, *gains, rotation, rings, out))

    def _mlp(self, layer: Layer, x: Buffer) -> Iterator[Step]:
        device, mlp, normed = self._device, layer.mlp, self._buffer("normed", *x.shape)
        yield layer.mlp_norm.step(device, x, normed)
        if mlp.router:
            assert not layer.mlp_post_norm
            yield from self._mixture(mlp, mlp.router, normed, x)
            return
        results = self._outputs(mlp.up, len(x))
        for projection, result in zip(mlp.up, results, strict=True):
            yield projection.step(device, normed, result)
        yield (activating := self._activation(mlp, results))
        yield from self._join(mlp.down, layer.mlp_post_norm, activating.buffers[-1], x)

    def _mixture(self, mlp: Mlp, router: Router, normed: Buffer, x: Buffer) -> Iterator[Step]:
        device, (rows, width), count, k = (
            self._device,
            x.shape,
            router.scores.outputs,
            router.chosen,
        )
        scores, weights = self._buffer("scores", rows, count), self._buffer("weights", rows, k)
        indices = self._buffer("indices", rows * k, dtype=np.int64)

        def product(stack: Projection, share: int, given: Buffer, out: Buffer) -> Step:
            plan = device.experts(stack.matrix, count, rows * k, share, exact=stack.exact)
            return Step(plan, (given, indices, None, out))

        yield router.scores.step(device, normed, scores)
        yield Step(device.route(rows, count, k, router.normalise), (scores, indices, weights))
        results, parts = self._outputs(mlp.up, rows * k), self._buffer("branch", rows * k, width)
        for stack, result in zip(mlp.up, results, strict=True):
            yield product(stack, k, normed, result)
        yield (activating := self._activation(mlp, results))
        yield product(mlp.down, 1, activating.buffers[-1], parts)
        yield Step(device.mix(rows, k, width), (parts, weights, x))

    def _activation(self, mlp: Mlp, results: list[Buffer]) -> Step:
        """Its last argument is its result."""
        if not mlp.is_gated:
            (hidden,) = results
            return Step(self._device.activate(hidden.size, mlp.activation), (hidden, hidden))
        rows, width = len(results[0]), sum(each.outputs for each in mlp.up) // 2
        gate, rest = _columns(results, width, width)
        plan = self._device.gate(rows, width, gate.pitch, mlp.activation)
        return Step(plan, (gate.view, rest.view, self._buffer("hidden", rows, width)))

    def _join(self, last: Projection, norm: Norm | None, given: Buffer, x: Buffer) -> list[Step]:
        """A branch's last projection, added to the residual."""
        if norm is None:
            return [last.step(self._device, given, x, add=True)]
        branch = self._buffer("branch", *x.shape)
        return [
            last.step(self._device, given, branch),
            norm.step(self._device, branch, x, add=True),
        ]

    def _outputs(self, projections: Sequence[Projection], rows: int) -> list[Buffer]:
        return [self._buffer(f"output {n}", rows, p.outputs) for n, p in enumerate(projections)]


class _Columns(NamedTuple):
    view: Buffer
    pitch: int


def _columns(results: Sequence[Buffer], *widths: int) -> Iterator[_Columns]:
    """Cut buffers that stand side by side into parts of these widths."""
    rest, left = list(results), 0
    for width in widths:
        pitch = rest[0].shape[1]
        assert left + width <= pitch
        yield _Columns(rest[0][:, left : left + width], pitch)
        left += width
        if left == pitch:
            rest, left = rest[1:], 0
