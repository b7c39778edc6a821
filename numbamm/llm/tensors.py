"""A model's tensors. Whatever the file, they go by GGUF's names: `blk.0.attn_q.weight`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..io.entries import Entry, Tensor
from ..io.files import quoted
from ..io.reader import TensorReader
from ..io.settings import Settings
from .description import Description

EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
_BIASED = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
# Of no effect on text: a vision model, frequencies that the config gives, scales for an FP8 cache.
_UNUSED = re.compile(
    r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.(inv_freq|[kv]_scale)"
)
_WITHIN_VISION_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_EXPERTS = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.(mlp|block_sparse_moe)\.(experts|switch_mlp)"
    r"(\.(?P<expert>\d+))?\.(?P<part>w[123]|(gate|up|down|gate_up)_proj)(\.weight)?"
)
_MIXTRAL_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}


@dataclass(frozen=True)
class Stacked(Entry):
    """Experts that are stored one by one. Made whole, they are floats."""

    experts: tuple[Entry, ...] = ()


def expected_shapes(model: Description) -> dict[str, tuple[int, ...]]:
    """Every tensor that the model can have, in the order of their use."""
    width, hidden, head = model.width, model.hidden, model.head_size
    queries, keys = model.heads * head, model.kv_heads * head
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
    }
    if model.family.qk_norm:
        layer |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    layer |= {"attn_output": (width, queries), "ffn_norm": (width,)}
    mlp = {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    if model.experts:
        layer["ffn_gate_inp"] = model.experts, width
        layer |= {f"{part}_exps": (model.experts, *shape) for part, shape in mlp.items()}
    else:
        layer |= mlp
    if model.family.post_norms:
        layer |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}

    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (model.vocabulary, width)}
    for index in range(model.layers):
        for part, shape in layer.items():
            shapes[f"blk.{index}.{part}.weight"] = shape
            if part in _BIASED:
                shapes[f"blk.{index}.{part}.bias"] = shape[:1]
    return shapes | {"output_norm.weight": (width,), HEAD: (model.vocabulary, width)}


def checked_tensors(model: Description, reader: TensorReader) -> dict[str, Entry]:
    """The tensors in the order of their use. Only the head and biases may be absent."""
    needed = ".weight", *(("q.bias", "k.bias", "v.bias") if model.family.qkv_bias else ())
    tensors = {
        name: reader.entry(name, *shape)
        for name, shape in expected_shapes(model).items()
        if reader.has(name) or (name != HEAD and name.endswith(needed))
    }
    reader.finish()
    return tensors


def from_transformers(
    model: Description, stored: Mapping[str, Entry], config: Settings
) -> dict[str, Entry]:
    """Rename, stack the experts and add the norms' offset. Q's and K's rows stay as they are."""
    import gguf  # here, as a GGUF file needs none of it

    architectures = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(architectures[model.family.architecture], model.layers)
    tensors: dict[str, Entry] = {}
    stored_names: dict[str, str] = {}
    experts: dict[str, dict[int, Entry]] = {}

    def add(name: str, stored_name: str, entry: Entry) -> None:
        if name in tensors:
            raise config.refusal(f"{quoted(stored_name)} repeats {quoted(stored_names[name])}")
        tensors[name], stored_names[name] = entry, stored_name

    for stored_name, entry in stored.items():
        name = _WITHIN_VISION_MODEL.sub("", stored_name)
        if _UNUSED.fullmatch(name) or _is_idle_bias(model, name, entry, config):
            continue
        if match := _EXPERTS.fullmatch(name):
            part = _MIXTRAL_PARTS.get(match["part"], match["part"].removesuffix("_proj"))
            spelled = f"blk.{match['layer']}.ffn_{{}}_exps.weight".format
            if match["expert"]:
                experts.setdefault(spelled(part), {})[int(match["expert"])] = entry
            elif part == "gate_up" and len(entry.shape) == 3:
                add(spelled("gate"), stored_name, _half(entry, 0))
                add(spelled("up"), stored_name, _half(entry, 1))
            else:
                add(spelled(part), stored_name, entry)
            continue
        # The table has Meta's names too, but tensors with those have their rows in another order.
        is_transformers = name.startswith(("model.", "lm_head."))
        renamed = is_transformers and table.get_name(name, try_suffixes=(".weight", ".bias"))
        add(renamed or f" {stored_name}", stored_name, entry)
    for name, parts in experts.items():
        if sorted(parts) != list(range(len(parts))) or len({p.shape for p in parts.values()}) > 1:
            raise config.refusal(f"the experts of {quoted(name)} are not all there, of one shape")
        add(name, name, _stacked([parts[index] for index in range(len(parts))]))

    if HEAD not in tensors and not config.get("tie_word_embeddings"):
        raise config.refusal("the model lacks 'lm_head.weight', and tie_word_embeddings is false")
    tensors = checked_tensors(model, TensorReader(config.path, tensors, stored_names=stored_names))
    if offset := model.family.norm_offset:
        for name in [name for name in tensors if name.endswith("_norm.weight")]:
            tensors[name] = as_float32(tensors[name], lambda weights: weights + offset)
    return tensors


def as_float32(entry: Entry, change: Callable[[Any], Any] = lambda weights: weights) -> Entry:
    def make() -> Tensor:
        weights: Tensor = change(np.asarray(entry(), np.float32))
        return weights

    return Entry(make, "float32", entry.shape, entry.nbytes, np.dtype(np.float32))


def _is_idle_bias(model: Description, name: str, entry: Entry, config: Settings) -> bool:
    """Some quantizers save a bias of zeros for every layer. Any other must be in the config."""
    if not name.endswith("_proj.bias"):
        return False
    is_qkv = name.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias"))
    key = "mlp_bias" if ".mlp." in name else "attention_bias"
    if (is_qkv and model.family.qkv_bias) or config.get(key):
        return False
    if np.asarray(entry()).any():
        raise config.refusal(f"the model has the tensor {quoted(name)}, though {key} is false")
    return True


def _half(entry: Entry, which: int) -> Entry:
    experts, rows, columns = entry.shape
    part = slice(rows // 2, None) if which else slice(rows // 2)
    shape = experts, len(range(rows)[part]), columns
    return replace(
        entry, make=lambda: entry()[:, part], shape=shape, nbytes=(entry.nbytes or 0) // 2
    )


def _stacked(experts: list[Entry]) -> Entry:
    dtypes = {expert.dtype for expert in experts}
    dtype = experts[0].dtype if len(dtypes) == 1 and experts[0].dtype else np.dtype(np.float32)
    shape = len(experts), *experts[0].shape

    def make() -> Tensor:
        stack = np.empty(shape, dtype)
        for index, expert in enumerate(experts):
            stack[index] = expert()
        return stack

    nbytes = sum(expert.nbytes or 0 for expert in experts)
    return Stacked(make, dtype.name, shape, nbytes, dtype, experts=tuple(experts))
