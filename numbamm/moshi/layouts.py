"""Kyutai's checkpoint layouts, each brought to the names of its newest PyTorch code.

Candle and MLX keep a copy of the depformer for each slice. Older PyTorch files stack the slices'
attention weights in one tensor.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..io.checkpoint import entries_of
from ..io.dialects import bitsandbytes, join_layers, mlx
from ..io.dialects.layers import Layer, Rule
from ..io.entries import Contents, Entry, Tensor
from ..io.files import quoted, refusal
from ..io.settings import Settings
from ..ops.array import QuantizedArray
from .architecture import Architecture, Depformer

_SLICE = re.compile(r"depformer\.(?:slices\.)?(\d{1,4})\.(.+)", re.ASCII)
_ATTENTION = re.compile(r"(.+\.self_attn\.(?:in|out)_proj)[._]weight")
_MLX_NORM = re.compile(r"(^out_norm|\.norm[12])\.weight$")


def read_layout(
    stored: Contents, architecture: Architecture, dialect: Sequence[Rule] = ()
) -> dict[str, Entry]:
    """`dialect` has the rules that a quantization config asks for."""
    rules = dialect or [*bitsandbytes.RULES, *_mlx_rules(stored, architecture.shape.width)]
    depformer, entries = architecture.depformer, dict[str, Entry]()
    for name, entry in entries_of(join_layers(stored, rules)).items():
        if name.startswith(("depformer", "linears.")) and depformer is None:
            continue
        name = _MLX_NORM.sub(r"\1.alpha", name)
        name, weight_set = re.sub(r"^audio_embs\.", "emb.", name), None
        if depformer and (match := _SLICE.fullmatch(name)) and int(match[1]) < architecture.slices:
            name, weight_set = _shared_name(depformer, int(match[1]), match[2])
        if not (match := _ATTENTION.fullmatch(name)):
            first = entries.setdefault(name, entry)
            if name.endswith(".alpha") and first is not entry and not _is_copy(first, entry):
                raise refusal(
                    stored.path, f"the slices must share {quoted(name)}, but their copies differ"
                )
        elif depformer and name.startswith("depformer.") and weight_set is None:
            parts = _unstack(stored.path, name, entry, max(depformer.schedule) + 1)
            entries |= {f"{match[1]}s.{n}.weight": part for n, part in enumerate(parts)}
        else:
            entries.setdefault(f"{match[1]}s.{weight_set or 0}.weight", entry)
    return entries


def _shared_name(depformer: Depformer, index: int, name: str) -> tuple[str, int]:
    """The name of what a slice has a copy of, and the slice's set of weights."""
    weight_set = depformer.schedule[index]
    prefixes = {
        "linear_in.": f"depformer_in.{weight_set if depformer.input_per_set else 0}.",
        "linear_out.": f"linears.{index}.",
        "emb.": f"depformer_emb.{index - 1}." if index else "depformer_text_emb.",
        "transformer.": "depformer.",
    }
    for old, new in prefixes.items():
        if name.startswith(old):
            name = new + name.removeprefix(old).replace(".gating.", f".gating.{weight_set}.")
            return name, weight_set
    return f"depformer.{index}.{name}", weight_set


def _is_copy(first: Entry, second: Entry) -> bool:
    return np.asarray(first()).tobytes() == np.asarray(second()).tobytes()


def _unstack(path: Path, name: str, entry: Entry, count: int) -> Iterator[Entry]:
    if len(entry.shape) != 2 or entry.shape[0] % count:
        raise refusal(path, f"{quoted(name)} of shape {entry.shape} is not {count} matrices")
    height = entry.shape[0] // count
    for top in range(count):
        make = partial(_rows, entry, top * height, height)
        yield replace(entry, make=make, shape=(height, entry.shape[1]), nbytes=None)


def _rows(entry: Entry, top: int, height: int) -> Tensor:
    whole = entry()
    if isinstance(whole, np.ndarray):
        return whole[top : top + height]
    rows = whole._storage.take(np.arange(top, top + height))  # a view would hold room for them all
    return QuantizedArray._over(rows, (height, whole.shape[1]))


def _mlx_rules(stored: Contents, width: int) -> list[Rule]:
    """Nothing records MLX's bits and group size, but the model's width gives them away."""
    head = Layer("text_linear", stored)
    if not head.has(".scales"):
        return []
    words, groups = (
        head.array(part, shape=(None, None)).shape[1] for part in (".weight", ".scales")
    )
    scheme = {"bits": 32 * words // width, "group_size": width // groups}
    return mlx.rules(Settings(stored.path, scheme))
