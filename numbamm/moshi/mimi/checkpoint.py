"""From a checkpoint's tensors to layers. Sizes come from the shapes, and every one is checked."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...cpu.codec.activations import Activation
from ...cpu.codec.codebooks import codebook
from ...cpu.codec.product import Matrix
from ...cpu.transformer.ring import MAX_HEAD_SIZE
from ...cpu.transformer.rows import Rows
from ...io.checkpoint import Checkpoint
from ...io.files import quoted, refusal, release_pages
from ...ops.arguments import FLOAT_DTYPES
from .config import Config
from .layouts import LAYOUTS
from .network import (
    Convolution,
    Layer,
    Network,
    Quantizer,
    ResidualBlock,
    Transformer,
    TransformerLayer,
    Upsampling,
)

_MAX_FRAME_SIZE = 1 << 16
_LEAST_USAGE = 1e-5
_ANY = 0  # in a wanted shape


def read_network(path: Path, tensors: Checkpoint, config: Config, codebooks: int) -> Network:
    return _Reader(path, tensors, config).network(codebooks)


class _Reader:
    def __init__(self, path: Path, tensors: Checkpoint, config: Config) -> None:
        self._path, self._tensors, self._config = path, tensors, config
        found = [layout for layout in LAYOUTS if f"{layout.downsample}.weight" in tensors]
        if not found:
            raise refusal(path, "this is not Mimi, in transformers' layout or in Kyutai's")
        self._layout = found[0]
        self._unread = {name for name in tensors if "codebook." not in name}

    def network(self, codebooks: int) -> Network:
        layout = self._layout
        convolutions, strides, width = self._encoder()
        quantizers = self._quantizers(width, codebooks)
        weight = self._strided(layout.downsample, width, width)
        stride = weight.shape[2] // 2
        frame_size = math.prod(strides) * stride
        if frame_size > _MAX_FRAME_SIZE:
            raise refusal(self._path, f"a frame may have {_MAX_FRAME_SIZE} samples at most")
        encoder: list[Layer] = [
            *convolutions,
            self._transformer("encoder", width, stride),
            Convolution(_by_taps(weight, None), width, Activation.NONE, stride, edge=True),
        ]
        taps = self._read(f"{layout.upsample}.weight", width, 1, 2 * stride)
        decoder: list[Layer] = [
            Upsampling(taps.T.reshape(2, stride, width).copy()),
            self._transformer("decoder", width, stride),
            *self._decoder(width, strides[::-1]),
        ]
        if self._unread:
            raise refusal(self._path, f"{quoted(min(self._unread))} is no part of a Mimi we know")
        return Network(encoder, quantizers, decoder, self._config.sample_rate, frame_size)

    def _encoder(self) -> tuple[list[Layer], list[int], int]:
        """A convolution; then stages of a block, ELU and a stride; then ELU and a convolution."""

        def name(index: int) -> str:
            return self._layout.stage.format("encoder", index)

        first = self._convolution(name(0), 1, _ANY, Activation.NONE)
        layers: list[Layer] = [first]
        channels, strides = first.channels, []
        stages = self._count(lambda n: f"{name(3 * n + 1)}.block.1.{self._layout.conv}.weight")
        for index in range(1, 3 * stages, 3):
            conv = f"{name(index + 2)}.{self._layout.conv}"
            weight = self._strided(conv, _ANY, channels)
            strides.append(weight.shape[2] // 2)
            matrix = _by_taps(weight, self._read(f"{conv}.bias", len(weight)))
            layers.append(self._block(name(index), channels))
            layers.append(Convolution(matrix, len(weight), Activation.ELU, strides[-1]))
            channels = len(weight)
        last = self._convolution(name(3 * stages + 2), channels, _ANY)
        return [*layers, last], strides, last.channels

    def _decoder(self, width: int, strides: list[int]) -> list[Layer]:
        def name(index: int) -> str:
            return self._layout.stage.format("decoder", index)

        first = self._convolution(name(0), width, _ANY, Activation.NONE)
        layers: list[Layer] = [first]
        channels = first.channels
        for index, stride in zip(itertools.count(2, 3), strides):
            conv = f"{name(index)}.{self._layout.transposed_conv}"
            weight = self._read(f"{conv}.weight", channels, _ANY, 2 * stride)
            channels = weight.shape[1]
            bias = np.tile(self._read(f"{conv}.bias", channels), stride)
            # The earlier row meets the second half of the kernel, and the later row the first.
            halves = weight.reshape(-1, channels, 2, stride)[:, :, ::-1].transpose(3, 1, 2, 0)
            matrix = Matrix(halves.reshape(stride * channels, -1), bias)
            layers.append(Convolution(matrix, channels, Activation.ELU))
            layers.append(self._block(name(index + 1), channels))
        return [*layers, self._convolution(name(3 * len(strides) + 2), channels, 1)]

    def _block(self, name: str, channels: int) -> ResidualBlock:
        narrow = self._convolution(f"{name}.block.1", channels, _ANY)
        return ResidualBlock(
            narrow, self._convolution(f"{name}.block.3", narrow.channels, channels)
        )

    def _convolution(
        self, name: str, inputs: int, outputs: int, activation: Activation = Activation.ELU
    ) -> Convolution:
        weight = self._read(f"{name}.{self._layout.conv}.weight", outputs, inputs, _ANY)
        bias = self._read(f"{name}.{self._layout.conv}.bias", len(weight))
        return Convolution(_by_taps(weight, bias), len(weight), activation)

    def _strided(self, conv: str, outputs: int, inputs: int) -> Rows:
        weight = self._read(f"{conv}.weight", outputs, inputs, _ANY)
        if weight.shape[2] % 2:
            raise refusal(self._path, f"the kernel of {quoted(conv)} must be twice its stride")
        return weight

    def _transformer(self, side: str, width: int, per_frame: int) -> Transformer:
        layout, (_, heads, context, base, eps) = self._layout, self._config
        size = width // heads
        if width % (2 * heads) or size > MAX_HEAD_SIZE:
            raise refusal(
                self._path, f"a width of {width} can't be cut into {heads} heads for RoPE"
            )
        count = self._count(lambda n: f"{layout.layer.format(side, n)}.{layout.mlp[0]}.weight")
        layers = [self._layer(layout.layer.format(side, n), width) for n in range(count or 1)]
        return Transformer(layers, heads, size, context, base, layout.interleaved, eps, per_frame)

    def _layer(self, name: str, width: int) -> TransformerLayer:
        def attention(spellings: tuple[tuple[str, ...], ...], rows: int) -> Rows:
            options = [[f"{name}.self_attn.{part}" for part in parts] for parts in spellings]
            parts = next((parts for parts in options if parts[0] in self._tensors), options[0])
            return np.concatenate([self._read(part, rows // len(parts), width) for part in parts])

        def norm(kind: str) -> tuple[Rows, Rows]:
            weight, bias = (self._read(f"{name}.{kind}.{end}", width) for end in ("weight", "bias"))
            return weight.copy(), bias.copy()

        layout = self._layout
        scales = [self._read(f"{name}.{kind}.scale", width)[:, None] for kind in layout.scales]
        widen = self._read(f"{name}.{layout.mlp[0]}.weight", _ANY, width)
        return TransformerLayer(
            norm(layout.norms[0]),
            Matrix(attention(layout.qkv, 3 * width)),
            Matrix(attention(layout.mix, width) * scales[0]),
            norm(layout.norms[1]),
            Matrix(widen),
            Matrix(self._read(f"{name}.{layout.mlp[1]}.weight", width, len(widen)) * scales[1]),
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
                books.append(codebook(np.divide(total, usage[:, None])))
            quantizers.append(Quantizer(Matrix(narrow), books, Matrix(widen[..., 0])))
            seen += count
        if wanted > seen:
            raise ValueError(f"Mimi.load: codebooks must be 1 to {seen} here, got {wanted}")
        return quantizers

    def _count(self, name: Callable[[int], str]) -> int:
        return next(n for n in itertools.count() if name(n) not in self._tensors)

    def _read(self, name: str, *shape: int) -> Rows:
        if name not in self._tensors:
            raise refusal(self._path, f"Mimi's tensor {quoted(name)} is missing")
        release_pages()  # those of earlier tensors, which are packed by now
        tensor = self._tensors[name]
        if not isinstance(tensor, np.ndarray) or tensor.dtype not in FLOAT_DTYPES:
            raise refusal(self._path, f"{quoted(name)} must hold floats of 16 bits or more")
        sizes = zip(tensor.shape, shape, strict=True)
        if tensor.ndim != len(shape) or not all(n and wanted in (n, _ANY) for n, wanted in sizes):
            expected = ", ".join(str(wanted or "any") for wanted in shape)
            raise refusal(self._path, f"{quoted(name)} has shape {tensor.shape}, not ({expected})")
        values: Rows = tensor.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise refusal(self._path, f"{quoted(name)} holds NaN or infinity")
        self._unread.discard(name)
        return values


def _by_taps(weight: Rows, bias: Rows | None) -> Matrix:
    return Matrix(weight.transpose(0, 2, 1).reshape(len(weight), -1), bias)
