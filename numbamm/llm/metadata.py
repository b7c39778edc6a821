"""A model's description from GGUF's metadata, and back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..device.protocol import MAX_HEAD_SIZE
from ..io.files import quoted
from ..io.settings import Settings
from .description import MAX_LAYERS, Description, Rope
from .families import FAMILIES, Family

_ARCHITECTURES = dict.fromkeys(family.architecture for family in FAMILIES)
_UNDERSTOOD = {
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size"),
    *("attention.head_count", "attention.head_count_kv", "attention.layer_norm_rms_epsilon"),
    *("attention.key_length", "attention.value_length", "attention.sliding_window"),
    *("attention.sliding_window_pattern", "rope.freq_base", "rope.freq_base_swa"),
    *("rope.dimension_count", "rope.scale_linear", "rope.scaling.type", "rope.scaling.factor"),
    *("rope.scaling.original_context_length", "rope.scaling.finetuned", "expert_count"),
    *("expert_used_count", "expert_feed_forward_length", "tensor_data_layout"),
}
_NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
}
_GEMMA_27B_LAYERS = 62


def plain_settings(path: Path, metadata: Mapping[str, Any]) -> Settings:
    """Metadata with Python's numbers in place of NumPy's scalars."""
    return Settings(
        path, {key: v.item() if isinstance(v, np.generic) else v for key, v in metadata.items()}
    )


def describe_metadata(metadata: Settings, vocabulary: int, divisors: Any = None) -> Description:
    """`divisors` is the tensor `rope_freqs.weight`, if the file has one."""
    arch = metadata.choice("general.architecture", _ARCHITECTURES)
    _refuse_unknown_keys(metadata, arch)
    has_experts = metadata.get(f"{arch}.expert_count", 0) != 0
    family = next(
        (f for f in FAMILIES if (f.architecture, f.has_experts) == (arch, has_experts)), None
    )
    if family is None:
        count = metadata.get(f"{arch}.expert_count")
        raise metadata.refusal(f"{arch}.expert_count of {quoted(count)} is not supported")

    width = metadata.size(f"{arch}.embedding_length")
    heads = metadata.size(f"{arch}.attention.head_count")
    layers = metadata.size(f"{arch}.block_count", most=MAX_LAYERS)
    head_size = metadata.size(f"{arch}.attention.key_length", width // heads, most=MAX_HEAD_SIZE)
    for key in "attention.value_length", "rope.dimension_count":
        metadata.choice(f"{arch}.{key}", [head_size], head_size)
    hidden = f"{arch}.expert_feed_forward_length"
    rope = _rope(metadata, arch, head_size, divisors)
    window_base = family.defaults.get("rope_local_base_freq")
    return Description(
        family=family,
        vocabulary=vocabulary,
        width=width,
        heads=heads,
        kv_heads=metadata.size(f"{arch}.attention.head_count_kv", heads, most=heads),
        head_size=head_size,
        hidden=metadata.size(hidden if metadata.get(hidden) else f"{arch}.feed_forward_length"),
        context=metadata.size(f"{arch}.context_length"),
        eps=metadata.number(f"{arch}.attention.layer_norm_rms_epsilon"),
        score_scale=implied_score_scale(family, layers, width // heads, head_size),
        rope=rope,
        windows=_windows(metadata, family, layers),
        window_rope=Rope(metadata.number(f"{arch}.rope.freq_base_swa", window_base))
        if window_base
        else rope,
        experts=metadata.size(f"{arch}.expert_count") if has_experts else 0,
        experts_used=metadata.size(f"{arch}.expert_used_count") if has_experts else 0,
    ).checked(metadata)


def implied_score_scale(family: Family, layers: int, width_per_head: int, head_size: int) -> float:
    """GGUF has no key for it: llama.cpp knows the one exception by its number of layers."""
    is_exception = family.architecture == "gemma3" and layers == _GEMMA_27B_LAYERS
    return float(max(width_per_head if is_exception else head_size, 1) ** -0.5)


def metadata_of(model: Description) -> dict[str, Any]:
    """The keys that llama.cpp reads, for a model that `gguf_layout` has made fit them."""
    keys: dict[str, Any] = {
        "block_count": model.layers,
        "context_length": model.context,
        "embedding_length": model.width,
        "feed_forward_length": model.hidden,
        "vocab_size": model.vocabulary,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_size,
        "attention.value_length": model.head_size,
        "attention.layer_norm_rms_epsilon": model.eps,
        "rope.dimension_count": model.head_size,
        "rope.freq_base": model.rope.base,
    }
    if model.rope.factor != 1:
        keys["rope.scaling.type"] = "yarn" if model.rope.yarn_context else "linear"
        keys["rope.scaling.factor"] = model.rope.factor
        if model.rope.yarn_context:
            keys["rope.scaling.original_context_length"] = model.rope.yarn_context
    if any(model.windows):
        keys["attention.sliding_window"] = max(filter(None, model.windows))
        keys["rope.freq_base_swa"] = model.window_rope.base
        slides = [window is not None for window in model.windows]
        if slides != _pattern(model.family.defaults.get("sliding_window_pattern", 0), model.layers):
            keys["attention.sliding_window_pattern"] = slides
    if model.experts:
        keys["expert_count"], keys["expert_used_count"] = model.experts, model.experts_used
        keys["expert_feed_forward_length"] = model.hidden
    arch = model.family.architecture
    return {"general.architecture": arch} | {f"{arch}.{key}": v for key, v in keys.items()}


def _refuse_unknown_keys(metadata: Settings, arch: str) -> None:
    for key, value in metadata.values.items():
        name = key.removeprefix(f"{arch}.")
        is_neutral = np.isscalar(value) and value == _NEUTRAL.get(name, 0)
        if name != key and name not in _UNDERSTOOD and not is_neutral:
            raise metadata.refusal(
                f"{quoted(key)} is {quoted(value)}, and numbamm's {arch} has no such setting"
            )


def _rope(metadata: Settings, arch: str, head_size: int, divisors: Any) -> Rope:
    base = metadata.number(f"{arch}.rope.freq_base", 10_000.0)
    if divisors is not None:
        values = np.asarray(divisors, np.float64)
        if values.shape != (head_size // 2,) or not (values > 0).all():
            raise metadata.refusal(f"'rope_freqs.weight' must be {head_size // 2} positive numbers")
        divisors = tuple(values.tolist())
    kind = metadata.choice(f"{arch}.rope.scaling.type", ("none", "linear", "yarn"), "linear")
    keys = f"{arch}.rope.scaling.factor", f"{arch}.rope.scale_linear"  # the second is the older
    key = next((key for key in keys if metadata.get(key, 0) != 0), None)
    if kind == "none" or key is None:
        return Rope(base, divisors=divisors)
    trained = f"{arch}.rope.scaling.original_context_length"
    context = metadata.size(trained if metadata.get(trained) else f"{arch}.context_length")
    return Rope(base, metadata.number(key), context if kind == "yarn" else None, divisors)


def _windows(metadata: Settings, family: Family, layers: int) -> tuple[int | None, ...]:
    key = f"{family.architecture}.attention.sliding_window"
    if metadata.get(key, 0) == 0:
        return (None,) * layers
    pattern = metadata.get(f"{key}_pattern", family.defaults.get("sliding_window_pattern", 0))
    slides = _pattern(pattern, layers) if isinstance(pattern, int) else np.ravel(pattern).tolist()
    if len(slides) != layers:
        raise metadata.refusal(f"{key}_pattern has {len(slides)} entries for {layers} layers")
    return tuple(metadata.size(key) if flag else None for flag in slides)


def _pattern(period: int, layers: int) -> list[bool]:
    """Which layers have a window, if the last of each `period` has none."""
    return [not period or (layer + 1) % period != 0 for layer in range(layers)]
