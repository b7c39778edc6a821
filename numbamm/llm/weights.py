"""From a model's files to its weights on a device, quantized on the way if that is asked for."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..device.protocol import Device, Matrix
from ..formats.mapped import release_pages
from ..formats.table import FORMATS
from ..io.entries import Entry
from ..io.files import quoted
from ..io.reader import TensorReader
from ..nn.decoder import Decoder, Layer, Mlp, Norm, Projection, Router
from ..nn.loader import Loader
from ..nn.rotation import Rope
from ..nn.weights import Weight
from ..ops.array import QuantizedArray
from .conversion.mixtures import MIXTURES, needs_importance
from .conversion.recipe import KEEP, Recipe
from .conversion.step import Step
from .metadata import metadata_of
from .stored import StoredModel
from .tensors import EMBEDDING, HEAD, Stacked


class Weights(NamedTuple):
    embedding: Matrix
    decoder: Decoder
    norm: Norm
    head: Projection
    is_quantized: bool  # in any part


def checked_format(quantize: Any) -> str | None:
    if not isinstance(quantize, str | None):
        raise TypeError(f"load: quantize must be a str or None, got {type(quantize).__name__}")
    formats = [name for name, format in FORMATS.items() if format.can_quantize]
    mixtures = [name for name in MIXTURES if not needs_importance(name)]
    allowed = dict.fromkeys([*mixtures, *(name for name in formats if not needs_importance(name))])
    if quantize is not None and quantize.lower() not in allowed:
        raise ValueError(
            f"load: quantize must be one of {', '.join(allowed)}, got {quoted(quantize)}"
        )
    return quantize and quantize.lower()


def load_weights(model: StoredModel, device: Device, quantize: str | None, exact: bool) -> Weights:
    formats = _formats(model, quantize) if quantize else {}
    return _Builder(model, Loader(device, exact), formats).weights()


def load_layer(model: StoredModel, device: Device, index: int) -> Decoder:
    """One layer alone, as it is stored."""
    return _Builder(model, Loader(device), {}).decoder([index])


def _formats(model: StoredModel, quantize: str) -> dict[str, str]:
    """For the matrices that are floats. In a mixture, they are as `numbamm quantize` has them."""
    floats = [
        name
        for name, entry in model.tensors.items()
        if len(entry.shape) > 1 and not _is_quantized(entry) and "ffn_gate_inp" not in name
    ]
    if quantize not in MIXTURES:
        return dict.fromkeys(floats, quantize)
    recipe = Recipe(quantize, None, (), {}, to_gguf=True)
    choices = recipe.choose(model.tensors, metadata_of(model.description), has_importance=False)
    return {name: choices[name].format for name in floats if choices[name].format != KEEP}


def _is_quantized(entry: Entry) -> bool:
    parts = entry.experts if isinstance(entry, Stacked) else [entry]
    return any(part.dtype is None for part in parts)


class _Builder:
    def __init__(self, model: StoredModel, loader: Loader, formats: Mapping[str, str]) -> None:
        self._entries, self._loader, self._formats = model.tensors, loader, formats
        self._reader = TensorReader(model.path, model.tensors)
        self._model = described = model.description
        self._ropes = {
            rope: Rope(rope.frequencies(described.head_size), model.interleaved, rope.gain)
            for rope in (described.rope, described.window_rope)
        }

    def decoder(self, indices: Iterable[int]) -> Decoder:
        model = self._model
        layers = [self._layer(f"blk.{n}", model.windows[n]) for n in indices]
        heads = model.heads, model.kv_heads, model.head_size
        return Decoder(self._loader.device, layers, *heads, model.score_scale)

    def weights(self) -> Weights:
        loader, decoder = self._loader, self.decoder(range(self._model.layers))
        table, is_tied = self._matrix(EMBEDDING), HEAD not in self._entries
        head = loader.projection(table if is_tied else self._matrix(HEAD))
        is_shared = is_tied and isinstance(table, QuantizedArray)
        embedding = head.matrix if is_shared else loader.table(table)
        is_quantized = bool(self._formats) or any(map(_is_quantized, self._entries.values()))
        weights = Weights(embedding, decoder, self._norm("output_norm"), head, is_quantized)
        release_pages()
        return weights

    def _layer(self, block: str, window: int | None) -> Layer:
        model, family = self._model, self._model.family
        layer = Layer(
            attention_norm=self._norm(f"{block}.attn_norm"),
            qkv=self._projections(block, "attn_q", "attn_k", "attn_v"),
            attention_out=self._projections(block, "attn_output")[0],
            mlp_norm=self._norm(f"{block}.ffn_norm"),
            mlp=self._mlp(block),
            rope=self._ropes[model.rope if window is None else model.window_rope],
            window=window,
        )
        if family.qk_norm:
            norms = self._norm(f"{block}.attn_q_norm"), self._norm(f"{block}.attn_k_norm")
            layer = layer._replace(head_norms=norms)
        if family.post_norms:
            layer = layer._replace(
                attention_post_norm=self._norm(f"{block}.post_attention_norm"),
                mlp_post_norm=self._norm(f"{block}.post_ffw_norm"),
            )
        return layer

    def _mlp(self, block: str) -> Mlp:
        model, activation = self._model, self._model.family.activation
        if not model.experts:
            up = self._projections(block, "ffn_gate", "ffn_up")
            return Mlp(up, self._projections(block, "ffn_down")[0], activation)
        scores = self._projections(block, "ffn_gate_inp")[0]
        *up, down = (
            self._experts(f"{block}.ffn_{part}_exps.weight") for part in ("gate", "up", "down")
        )
        router = Router(scores, model.experts_used, model.normalizes_experts)
        return Mlp(up, down, activation, router=router)

    def _experts(self, name: str) -> Projection:
        entry = self._entries[name]
        if isinstance(entry, Stacked) and _is_quantized(entry):  # so they stay packed
            return self._loader.experts([expert() for expert in entry.experts])
        return self._loader.experts(self._matrix(name))

    def _projections(self, block: str, *parts: str) -> list[Projection]:
        matrices = [self._matrix(f"{block}.{part}.weight") for part in parts]
        return self._loader.projections(matrices, [self._bias(f"{block}.{p}.bias") for p in parts])

    def _matrix(self, name: str) -> Weight:
        weights = self._reader.tensor(name)
        if name not in self._formats:
            return weights
        return Step(name, weights.shape, self._formats[name], {}).apply(np.asarray(weights))

    def _bias(self, name: str) -> NDArray[np.float32] | None:
        return self._reader.floats(name) if self._reader.has(name) else None

    def _norm(self, name: str) -> Norm:
        return self._loader.norm(self._reader.floats(f"{name}.weight"), None, self._model.eps)
