"""A language model's tensors, checked against its architecture and handed to a backend."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from ..io.checkpoint import Tensor
from ..io.entries import Entry
from ..io.files import quoted, refusal, release_pages
from ..nn.embedding import Embedding
from ..nn.transformer import Layer, Norm, Shape
from ..ops.arguments import FLOAT_DTYPES
from ..ops.backend import Backend, Matrix
from .architecture import NORM_EPS, Architecture, Depformer


class Slice(NamedTuple):
    """What the depformer needs for one codebook."""

    embedding: Embedding
    low_rank: Matrix | None
    project_in: Matrix
    layers: list[Layer]
    norm: Norm | None
    head: Matrix


class Weights:
    def __init__(self, architecture: Architecture, reader: "Reader") -> None:
        shape, width = architecture.shape, architecture.shape.width
        self.text_embedding = reader.embedding("text_emb", architecture.text_start + 1, width)
        self.audio_embeddings = [
            reader.embedding(f"emb.{stream}", architecture.audio_pad + 1, width)
            for stream in range(architecture.streams)
        ]
        self.layers = _layers(reader, "transformer", shape, architecture.norm, None)
        self.norm = reader.norm("out_norm", architecture.norm, width)
        self.text_head = reader.matrix("text_linear", architecture.text_vocabulary, width)
        self.is_float32 = reader.entry("text_linear.weight").dtype == np.float32
        depformer = architecture.depformer
        self.slices = [
            _slice(reader, architecture, depformer, index)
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


def _layers(
    reader: "Reader", stack: str, shape: Shape, norm: str, weight_set: int | None
) -> list[Layer]:
    layers, width = [], shape.width
    for stem in (f"{stack}.layers.{index}" for index in range(shape.layers)):
        mlp = f"{stem}.gating" if weight_set is None else f"{stem}.gating.{weight_set}"
        # Kyutai's three codebases derive this from the config in different ways.
        hidden = reader.entry(f"{mlp}.linear_out.weight", width, None).shape[1]
        layer = Layer(
            reader.norm(f"{stem}.norm1", norm, width),
            reader.matrix(f"{stem}.self_attn.in_projs.{weight_set or 0}", shape.qkv_width, width),
            reader.matrix(f"{stem}.self_attn.out_projs.{weight_set or 0}", width, width),
            reader.norm(f"{stem}.norm2", norm, width),
            reader.matrix(f"{mlp}.linear_in", 2 * hidden, width),
            reader.matrix(f"{mlp}.linear_out", width, hidden),
            hidden,
        )
        layers.append(layer)
    return layers


def _slice(reader: "Reader", model: Architecture, depformer: Depformer, index: int) -> Slice:
    shape, schedule, input_per_set, rank, norm = depformer
    table = f"depformer_emb.{index - 1}" if index else "depformer_text_emb"
    tokens = (model.audio_pad if index else model.text_start) + 1
    project_in = f"depformer_in.{schedule[index] if input_per_set else 0}"
    return Slice(
        reader.embedding(table, tokens, rank or shape.width),
        reader.matrix(f"{table}.low_rank", shape.width, rank) if rank else None,
        reader.matrix(project_in, shape.width, model.shape.width),
        _layers(reader, "depformer", shape, model.norm, schedule[index]),
        reader.norm(f"depformer_norms.{index}", norm, shape.width) if norm else None,
        reader.matrix(f"linears.{index}", model.audio_pad, shape.width),
    )


class Reader:
    """Gives each tensor once it has the shape asked for, in which None is any size but 0."""

    def __init__(
        self, path: Path, entries: Mapping[str, Entry], hint: str, backend: Backend, exact: bool
    ) -> None:
        self._path, self._entries, self._hint = path, entries, hint
        self._backend, self._exact = backend, exact
        self._unused = dict.fromkeys(entries)
        self._shared: dict[str, Any] = {}  # by slices with the same weights

    def has(self, name: str) -> bool:
        return name in self._entries

    def entry(self, name: str, *shape: int | None) -> Entry:
        if not self.has(name):
            raise self._refusal(f"{quoted(name)} is missing")
        entry = self._entries[name]
        self._unused.pop(name, None)
        if not entry.supported:
            entry()  # raises
        if entry.dtype is not None and entry.dtype not in FLOAT_DTYPES:
            raise self._refusal(f"{quoted(name)} must hold floats, got {entry.dtype}")
        fits = [m and n in (None, m) for n, m in zip(shape, entry.shape, strict=False)]
        if shape and (len(shape) != len(entry.shape) or not all(fits)):
            wanted = ", ".join(str(n or "any") for n in shape)
            raise self._refusal(f"{quoted(name)} must have shape ({wanted}), got {entry.shape}")
        return entry

    def floats(self, name: str, *shape: int | None) -> NDArray[np.float32]:
        return np.array(self._make(self.entry(name, *shape)), np.float32)

    def vector(self, name: str, width: int) -> NDArray[np.float32]:
        ones = (1,) * (len(self.entry(name).shape) - 1)
        return self.floats(name, *ones, width).reshape(width)

    def matrix(self, stem: str, rows: int, columns: int) -> Matrix:
        entry = self.entry(f"{stem}.weight", rows, columns)
        if stem not in self._shared:
            self._shared[stem] = self._backend.matrix(self._make(entry), self._exact)
        return self._shared[stem]

    def embedding(self, stem: str, tokens: int, width: int) -> Embedding:
        return Embedding(self._make(self.entry(f"{stem}.weight", tokens, width)))

    def norm(self, stem: str, kind: str, width: int) -> Norm:
        if stem not in self._shared:
            buffers = [None, None]
            for n, part in enumerate(["alpha"] if kind.startswith("rms") else ["weight", "bias"]):
                buffers[n] = self._backend.zeros((width,))
                self._backend.write(buffers[n], self.vector(f"{stem}.{part}", width))
            self._shared[stem] = Norm(buffers[0], buffers[1], NORM_EPS[kind])
        norm: Norm = self._shared[stem]
        return norm

    def finish(self) -> None:
        release_pages()
        for name in self._unused:
            raise self._refusal(f"{quoted(name)} has no place in the model")

    def _make(self, entry: Entry) -> Tensor:
        release_pages()  # those of the tensor before, so that only one is ever held twice
        tensor = entry()
        return tensor.astype(np.float32) if entry.dtype == np.float64 else tensor  # type: ignore[union-attr]

    def _refusal(self, problem: str) -> FormatError:
        return refusal(self._path, problem + self._hint)
