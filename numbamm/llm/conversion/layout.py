"""A model as llama.cpp expects it in a GGUF file."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...io.entries import Entry
from ..description import Description, Rope
from ..metadata import implied_score_scale, metadata_of
from ..stored import StoredModel
from ..tensors import ROPE_DIVISORS, as_float32
from ..vocabulary import vocabulary_metadata

_FLOAT32 = "_norm.weight", ".bias", "ffn_gate_inp.weight"


def gguf_layout(model: StoredModel) -> StoredModel:
    """A model that computes the same, with only what GGUF can say."""
    description = _expressible(model.description)
    interleaved = description.family.interleaved_in_gguf
    query_scale = model.description.score_scale / description.score_scale
    tensors = {}
    for name, entry in model.tensors.items():
        if name.endswith(".bias") and description.family.architecture != "llama":
            _check_bias(description, name)
        if name.endswith(_FLOAT32):
            entry = as_float32(entry)
        if name.endswith("attn_q_norm.weight") and query_scale != 1:
            entry = as_float32(entry, lambda weights: weights * query_scale)
        if interleaved and not model.interleaved and name.split(".")[-2] in ("attn_q", "attn_k"):
            entry = _interleaved(entry, description.head_size)
        tensors[name] = entry
    return replace(model, description=description, tensors=tensors, interleaved=interleaved)


def gguf_contents(model: StoredModel, name: str) -> tuple[dict[str, Entry], dict[str, Any]]:
    """The tensors and metadata of a model that `gguf_layout` has given."""
    metadata = metadata_of(model.description) | {"general.type": "model", "general.name": name}
    metadata |= vocabulary_metadata(*model.gguf_vocabulary())
    divisors = model.description.rope.divisors
    first = {ROPE_DIVISORS: Entry.of(np.array(divisors, np.float32))} if divisors else {}
    return first | model.tensors, metadata


def _expressible(model: Description) -> Description:
    family = model.family
    if model.experts and not model.normalizes_experts:
        raise ValueError(f"llama.cpp's {family.architecture} can't have norm_topk_prob false")
    if model.rope.divisors and family.architecture != "llama":
        raise ValueError(f"llama.cpp's {family.architecture} can't have Llama 3's RoPE scaling")
    if "rope_local_base_freq" in family.defaults:
        if model.window_rope != Rope(model.window_rope.base):
            raise ValueError("llama.cpp can't scale RoPE in the layers that have a window")
    elif any(model.windows):  # llama.cpp ignores these, so it is right only within the window
        context = min(model.context, *filter(None, model.windows))
        model = replace(model, context=context, windows=(None,) * model.layers)
    scale = implied_score_scale(family, model.layers, model.width // model.heads, model.head_size)
    return replace(model, score_scale=scale)


def _check_bias(model: Description, name: str) -> None:
    if name.split(".")[-2] not in ("attn_q", "attn_k", "attn_v"):
        raise ValueError(f"llama.cpp's {model.family.architecture} can't have {name}")


def _interleaved(entry: Entry, head_size: int) -> Entry:
    """Each head's rows i and i + head_size / 2 become neighbours."""
    rows = np.arange(entry.shape[0]).reshape(-1, 2, head_size // 2).transpose(0, 2, 1).reshape(-1)
    return replace(entry, make=lambda: entry()[rows])
