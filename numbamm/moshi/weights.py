"""A language model's tensors, checked against its architecture and loaded on a device."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..device.protocol import Matrix
from ..io.files import quoted
from ..io.reader import TensorReader
from ..nn.decoder import Decoder, Layer, Mlp, Norm, Projection
from ..nn.loader import Loader
from ..nn.rotation import Rope
from .architecture import NORM_EPS, Architecture, Depformer, Shape


class Slice(NamedTuple):
    """What the depformer needs for one codebook."""

    embedding: Matrix
    low_rank: Projection | None
    project_in: Projection
    decoder: Decoder
    norm: Norm | None
    head: Projection


class Weights:
    def __init__(self, architecture: Architecture, reader: TensorReader, loader: Loader) -> None:
        shape, width, parts = architecture.shape, architecture.shape.width, _Parts(reader, loader)
        self.text_embedding = parts.embedding("text_emb", architecture.text_start + 1, width)
        self.audio_embeddings = [
            parts.embedding(f"emb.{stream}", architecture.audio_pad + 1, width)
            for stream in range(architecture.streams)
        ]
        self.decoder = parts.decoder("transformer", shape, architecture.norm, None)
        self.norm = parts.norm("out_norm", architecture.norm, width)
        self.text_head = parts.projection("text_linear", architecture.text_vocabulary, width)
        self.is_float32 = reader.entry("text_linear.weight").dtype == np.float32
        depformer = architecture.depformer
        self.slices = [
            parts.slice(architecture, depformer, index)
            for index in range(architecture.slices)
            if depformer
        ]

        heads: list[NDArray[np.float32]] = []
        while reader.has(name := f"extra_heads.{len(heads)}.weight"):
            heads.append(reader.floats(name, len(heads[0]) if heads else None, width))
        self.extra_heads = np.array(heads) if heads else np.empty((0, 1, width), np.float32)

        self._conditioner = conditioner = architecture.conditioner
        if conditioner:
            stem = f"condition_provider.conditioners.{conditioner.name}"
            self._bins = reader.floats(
                f"{stem}.embed.weight", conditioner.bins + 1, conditioner.width
            )
            self._spread = reader.floats(f"{stem}.output_proj.weight", width, conditioner.width)
            self._no_condition = reader.vector(f"{stem}.learnt_padding", width)
        reader.finish()

    def condition(self, call: str, value: str | None) -> NDArray[np.float32] | float:
        """What is added to every input."""
        conditioner = self._conditioner
        if value is None:
            return self._no_condition if conditioner else 0.0
        if conditioner is None:
            raise ValueError(f"{call}: this model takes no condition, got {quoted(value)}")
        if conditioner.values is None:
            index = int.from_bytes(hashlib.sha256(value.encode()).digest()) % conditioner.bins
        elif value in conditioner.values:
            index = conditioner.values.index(value)
        else:
            allowed = ", ".join(map(quoted, conditioner.values))
            raise ValueError(f"{call}: the conditions are {allowed}, got {quoted(value)}")
        return np.asarray((self._spread * self._bins[index]).sum(axis=1))


class _Parts:
    """Reads each part once, since the depformer's slices may share some."""

    def __init__(self, reader: TensorReader, loader: Loader) -> None:
        self._reader, self._loader = reader, loader
        self._shared: dict[str, Any] = {}

    def slice(self, model: Architecture, depformer: Depformer, index: int) -> Slice:
        shape, schedule, input_per_set, rank, norm = depformer
        table = f"depformer_emb.{index - 1}" if index else "depformer_text_emb"
        tokens = (model.audio_pad if index else model.text_start) + 1
        project_in = f"depformer_in.{schedule[index] if input_per_set else 0}"
        return Slice(
            self.embedding(table, tokens, rank or shape.width),
            self.projection(f"{table}.low_rank", shape.width, rank) if rank else None,
            self.projection(project_in, shape.width, model.shape.width),
            self.decoder("depformer", shape, model.norm, schedule[index]),
            self.norm(f"depformer_norms.{index}", norm, shape.width) if norm else None,
            self.projection(f"linears.{index}", model.audio_pad, shape.width),
        )

    def decoder(self, stack: str, shape: Shape, norm: str, weight_set: int | None) -> Decoder:
        layers, width, base = [], shape.width, shape.rope_base
        rope = Rope.of_base(shape.head_size, base, shape.interleaved) if base else None
        for stem in (f"{stack}.layers.{index}" for index in range(shape.layers)):
            attention = f"{stem}.self_attn.{{}}_projs.{weight_set or 0}".format
            mlp = f"{stem}.gating" if weight_set is None else f"{stem}.gating.{weight_set}"
            # Kyutai's three codebases derive this from the config in different ways.
            hidden = self._reader.entry(f"{mlp}.linear_out.weight", width, None).shape[1]
            layer = Layer(
                self.norm(f"{stem}.norm1", norm, width),
                [self.projection(attention("in"), shape.qkv_width, width)],
                self.projection(attention("out"), width, width),
                self.norm(f"{stem}.norm2", norm, width),
                Mlp(
                    [self.projection(f"{mlp}.linear_in", 2 * hidden, width)],
                    self.projection(f"{mlp}.linear_out", width, hidden),
                ),
                rope,
            )
            layers.append(layer)
        return Decoder(self._loader.device, layers, shape.heads, shape.kv_heads, shape.head_size)

    def projection(self, stem: str, rows: int, columns: int) -> Projection:
        if stem not in self._shared:
            weight = self._reader.tensor(f"{stem}.weight", rows, columns)
            self._shared[stem] = self._loader.projection(weight)
        projection: Projection = self._shared[stem]
        return projection

    def embedding(self, stem: str, tokens: int, width: int) -> Matrix:
        return self._loader.table(self._reader.tensor(f"{stem}.weight", tokens, width))

    def norm(self, stem: str, kind: str, width: int) -> Norm:
        is_rms, vector = kind.startswith("rms"), self._reader.vector
        weight = vector(f"{stem}.{'alpha' if is_rms else 'weight'}", width)
        bias = None if is_rms else vector(f"{stem}.bias", width)
        return self._loader.norm(weight, bias, NORM_EPS[kind])
