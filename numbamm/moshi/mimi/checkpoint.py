"""From a checkpoint's tensors to layers. Sizes come from the shapes, and every one is checked."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from ...device.choice import CPU
from ...device.protocol import MAX_HEAD_SIZE, Activation
from ...io.entries import Contents
from ...io.files import quoted
from ...io.reader import TensorReader
from ...nn import decoder
from ...nn.loader import Loader
from ...nn.rotation import Rope
from .config import Config
from .layouts import LAYOUTS
from .network import (
    Codebook,
    Convolution,
    Layer,
    Network,
    Quantizer,
    ResidualBlock,
    Rows,
    Transformer,
    Upsampling,
)

_MAX_FRAME_SIZE = 1 << 16
_LEAST_USAGE = 1e-5
_ANY = None  # in a wanted shape
_loader = Loader(CPU)


class NetworkReader:
    def __init__(self, stored: Contents, config: Config) -> None:
        tensors = stored.tensors
        self._tensors, self._config = TensorReader(stored.path, tensors), config
        self._read, self._refusal = self._tensors.floats, self._tensors.refusal
        found = [layout for layout in LAYOUTS if f"{layout.downsample}.weight" in tensors]
        if not found:
            raise self._refusal("this is not Mimi, in transformers' layout or in Kyutai's")
        self._layout = found[0]
        for name in tensors:
            if "codebook." in name:  # not all of them may be wanted
                self._tensors.skip(name)

    def network(self, codebooks: int) -> Network:
        layout = self._layout
        convolutions, strides, width = self._encoder()
        quantizers = self._quantizers(width, codebooks)
        weight = self._strided(layout.downsample, width, width)
        stride = weight.shape[2] // 2
        frame_size = math.prod(strides) * stride
        if frame_size > _MAX_FRAME_SIZE:
            raise self._refusal(f"a frame may have {_MAX_FRAME_SIZE} samples at most")
        encoder: list[Layer] = [
            *convolutions,
            self._transformer("encoder", width, stride),
            Convolution(_by_taps(weight, None), width, "none", stride, edge=True),
        ]
        taps = self._read(f"{layout.upsample}.weight", width, 1, 2 * stride)
        decoding: list[Layer] = [
            Upsampling(taps.reshape(width, 2, stride)[:, ::-1].copy()),
            self._transformer("decoder", width, stride),
            *self._decoder(width, strides[::-1]),
        ]
        self._tensors.finish()
        return Network(encoder, quantizers, decoding, self._config.sample_rate, frame_size)

    def _encoder(self) -> tuple[list[Layer], list[int], int]:
        """A convolution; then stages of a block, ELU and a stride; then ELU and a convolution."""

        def name(index: int) -> str:
            return self._layout.stage.format("encoder", index)

        first = self._convolution(name(0), 1, _ANY, "none")
        layers: list[Layer] = [first]
        channels, strides = first.channels, []
        stages = self._count(lambda n: f"{name(3 * n + 1)}.block.1.{self._layout.conv}.weight")
        for index in range(1, 3 * stages, 3):
            conv = f"{name(index + 2)}.{self._layout.conv}"
            weight = self._strided(conv, _ANY, channels)
            strides.append(weight.shape[2] // 2)
            matrix = _by_taps(weight, self._read(f"{conv}.bias", len(weight)))
            layers.append(self._block(name(index), channels))
            layers.append(Convolution(matrix, len(weight), "elu", strides[-1]))
            channels = len(weight)
        last = self._convolution(name(3 * stages + 2), channels, _ANY)
        return [*layers, last], strides, last.channels

    def _decoder(self, width: int, strides: list[int]) -> list[Layer]:
        def name(index: int) -> str:
            return self._layout.stage.format("decoder", index)

        first = self._convolution(name(0), width, _ANY, "none")
        layers: list[Layer] = [first]
        channels = first.channels
        for index, stride in zip(itertools.count(2, 3), strides):
            conv = f"{name(index)}.{self._layout.transposed_conv}"
            weight = self._read(f"{conv}.weight", channels, _ANY, 2 * stride)
            channels = weight.shape[1]
            bias = np.tile(self._read(f"{conv}.bias", channels), stride)
            # The earlier row meets the second half of the kernel, and the later row the first.
            halves = weight.reshape(-1, channels, 2, stride)[:, :, ::-1].transpose(3, 1, 2, 0)
            matrix = _loader.projection(halves.reshape(stride * channels, -1), bias)
            layers.append(Convolution(matrix, channels, "elu"))
            layers.append(self._block(name(index + 1), channels))
        return [*layers, self._convolution(name(3 * len(strides) + 2), channels, 1)]

    def _block(self, name: str, channels: int) -> ResidualBlock:
        narrow = self._convolution(f"{name}.block.1", channels, _ANY)
        return ResidualBlock(
            narrow, self._convolution(f"{name}.block.3", narrow.channels, channels)
        )

    def _convolution(
        self, name: str, inputs: int, outputs: int | None, activation: Activation = "elu"
    ) -> Convolution:
        weight = self._read(f"{name}.{self._layout.conv}.weight", outputs, inputs, _ANY)
        bias = self._read(f"{name}.{self._layout.conv}.bias", len(weight))
        return Convolution(_by_taps(weight, bias), len(weight), activation)

    def _strided(self, conv: str, outputs: int | None, inputs: int) -> Rows:
        weight = self._read(f"{conv}.weight", outputs, inputs, _ANY)
        if weight.shape[2] % 2:
            raise self._refusal(f"the kernel of {quoted(conv)} must be twice its stride")
        return weight

    def _transformer(self, side: str, width: int, per_frame: int) -> Transformer:
        layout, (_, heads, context, base, eps) = self._layout, self._config
        size = width // heads
        if width % (2 * heads) or size > MAX_HEAD_SIZE:
            raise self._refusal(f"a width of {width} can't be cut into {heads} heads for RoPE")
        count = self._count(lambda n: f"{layout.layer.format(side, n)}.{layout.mlp[0]}.weight")
        rope, names = Rope.of_base(size, base, layout.interleaved), layout.layer.format
        layers = [self._layer(names(side, n), width, eps, rope) for n in range(count or 1)]
        return Transformer(decoder.Decoder(CPU, layers, heads, heads, size), context, per_frame)

    def _layer(self, name: str, width: int, eps: float, rope: Rope) -> decoder.Layer:
        """The layer scales are folded into the projections before them."""

        def attention(spellings: tuple[tuple[str, ...], ...], rows: int) -> Rows:
            options = [[f"{name}.self_attn.{part}" for part in parts] for parts in spellings]
            parts = next((parts for parts in options if self._tensors.has(parts[0])), options[0])
            return np.concatenate([self._read(part, rows // len(parts), width) for part in parts])

        def norm(kind: str) -> decoder.Norm:
            weight, bias = (self._read(f"{name}.{kind}.{end}", width) for end in ("weight", "bias"))
            return _loader.norm(weight, bias, eps)

        layout = self._layout
        scales = [self._read(f"{name}.{kind}.scale", width)[:, None] for kind in layout.scales]
        widen = self._read(f"{name}.{layout.mlp[0]}.weight", _ANY, width)
        narrow = self._read(f"{name}.{layout.mlp[1]}.weight", width, len(widen)) * scales[1]
        return decoder.Layer(
            norm(layout.norms[0]),
            [_loader.projection(attention(layout.qkv, 3 * width))],
            _loader.projection(attention(layout.mix, width) * scales[0]),
            norm(layout.norms[1]),
            decoder.Mlp([_loader.projection(widen)], _loader.projection(narrow), "gelu", False),
            rope,
        )

    def _quantizers(self, width: int, wanted: int) -> list[Quantizer]:
        layout, quantizers, size, seen = self._layout, [], _ANY, 0
        for branch in layout.quantizers:
            narrow = self._read(f"quantizer.{branch}.input_proj.weight", _ANY, width, 1)[..., 0]
            widen = self._read(f"quantizer.{branch}.output_proj.weight", width, len(narrow), 1)
            sums = f"quantizer.{branch}.{layout.book}.{layout.centroid_sums}".format
            count, books = self._count(sums) or 1, []
            for index in range(min(count, wanted - seen)):
                total = self._read(sums(index), size, len(narrow))
                size, book = len(total), f"quantizer.{branch}.{layout.book.format(index)}"
                usage = np.maximum(self._read(f"{book}.cluster_usage", size), _LEAST_USAGE)
                books.append(_codebook(np.divide(total, usage[:, None])))
            quantizers.append(
                Quantizer(_loader.projection(narrow), books, _loader.projection(widen[..., 0]))
            )
            seen += count
        if wanted > seen:
            raise ValueError(f"Mimi.load: codebooks must be 1 to {seen} here, got {wanted}")
        return quantizers

    def _count(self, name: Callable[[int], str]) -> int:
        return next(n for n in itertools.count() if not self._tensors.has(name(n)))


def _by_taps(weight: Rows, bias: Rows | None) -> decoder.Projection:
    return _loader.projection(weight.transpose(0, 2, 1).reshape(len(weight), -1), bias)


def _codebook(centroids: Rows) -> Codebook:
    """With this bias, the largest score belongs to the nearest centroid."""
    bias = -0.5 * np.einsum("ij,ij->i", centroids, centroids, dtype=np.float64)
    return Codebook(centroids, _loader.projection(centroids, bias))
