"""A model's description, from Hugging Face's config.json."""

import math
import re

import numpy as np

from ..device.protocol import MAX_HEAD_SIZE
from ..io.files import quoted
from ..io.settings import Settings
from .description import MAX_LAYERS, Description, Rope
from .families import FAMILIES, Family

_BY_TYPE = {family.model_type: family for family in FAMILIES}
_ACTIVATIONS = {"silu": ("silu", "swish"), "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new")}
# Configs are full of notes that trainers leave, so an unknown key is refused only if its name
# speaks of the arithmetic and its value is not neutral.
_ARITHMETIC = re.compile(
    "rope|rotary|alibi|softcap|multiplier|scal(e|ar|ing)|clip|window|chunk_size|norm|bias|expert"
    "|residual|logit|bidirectional|only_layers|sparse_step|sink"
)
_FACTOR = re.compile("multiplier|scal(e|ing)|factor|expert|sparse_step")  # 1 is neutral too
_UNDERSTOOD = {
    *("rms_norm_eps", "rope_theta", "rope_scaling", "rope_parameters", "attention_bias"),
    *("mlp_bias", "num_experts", "output_router_logits", "chunk_size_feed_forward"),
    *("_sliding_window_pattern", "max_window_layers"),
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}
_ROPE_SHARED = "rope_type", "type", "rope_theta", "original_max_position_embeddings", "finetuned"
_ROPE_NEUTRAL = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_SLIDING, _FULL = "sliding_attention", "full_attention"


def text_config(config: Settings) -> Settings:
    """The part that describes the language model, where there is a vision model too."""
    if config.get("model_type") != "gemma3":
        return config
    return Settings(
        config.path, {**config.section("text_config").values, "model_type": "gemma3_text"}
    )


def describe_config(given: Settings) -> Description:
    given = text_config(given)
    family = _BY_TYPE[given.choice("model_type", _BY_TYPE)]
    config = with_defaults(given, family)
    _refuse_unknown_keys(given, family)
    for key in "hidden_act", "hidden_activation":
        config.choice(key, _ACTIVATIONS[family.activation], _ACTIVATIONS[family.activation][0])

    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.size("head_dim", width // heads, most=MAX_HEAD_SIZE)
    rope, window_rope = _ropes(config, family, head_size)
    has_own_width = family.has_experts and "moe_intermediate_size" in family.defaults
    experts = "num_experts" if config.get("num_experts") else "num_local_experts"
    return Description(
        family=family,
        vocabulary=config.size("vocab_size"),
        width=width,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads, most=heads),
        head_size=head_size,
        hidden=config.size("moe_intermediate_size" if has_own_width else "intermediate_size"),
        context=config.size("max_position_embeddings"),
        eps=config.number("rms_norm_eps"),
        score_scale=config.number("query_pre_attn_scalar", head_size) ** -0.5,
        rope=rope,
        windows=_windows(config, family),
        window_rope=window_rope,
        experts=config.size(experts) if family.has_experts else 0,
        experts_used=config.size("num_experts_per_tok") if family.has_experts else 0,
        normalizes_experts=bool(config.get("norm_topk_prob", True)),
    ).checked(config)


def with_defaults(config: Settings, family: Family) -> Settings:
    return text_config(config).with_defaults(family.defaults)


def _refuse_unknown_keys(config: Settings, family: Family) -> None:
    config.choice("is_causal", [True], True)
    for key, value in config.values.items():
        is_neutral = not value or (value == 1 and value is not True and _FACTOR.search(key))
        if _ARITHMETIC.search(key) and not (is_neutral or key in _UNDERSTOOD | {*family.defaults}):
            raise config.refusal(
                f"{quoted(key)} is {quoted(value)}, and numbamm's {family.model_type} has no such"
                " setting"
            )


def _windows(config: Settings, family: Family) -> tuple[int | None, ...]:
    layers = config.size("num_hidden_layers", most=MAX_LAYERS)
    has_window = "sliding_window" in family.defaults and config.get("sliding_window")
    if not has_window or not config.get("use_sliding_window", True):
        return (None,) * layers
    if (kinds := config.get("layer_types")) is not None:
        is_list = isinstance(kinds, list) and len(kinds) == layers
        if not is_list or any(kind not in (_SLIDING, _FULL) for kind in kinds):
            raise config.refusal(
                f"layer_types must be {_SLIDING} or {_FULL} for each of {layers} layers,"
                f" got {quoted(kinds)}"
            )
        slides = [kind == _SLIDING for kind in kinds]
    elif "sliding_window_pattern" in family.defaults:
        period = config.size("sliding_window_pattern")
        slides = [(layer + 1) % period != 0 for layer in range(layers)]
    else:
        has_first = "max_window_layers" in family.defaults and config.get("max_window_layers")
        first = config.size("max_window_layers") if has_first else 0
        slides = [layer >= first for layer in range(layers)]
    return tuple(config.size("sliding_window") if flag else None for flag in slides)


def _ropes(config: Settings, family: Family, head_size: int) -> tuple[Rope, Rope]:
    """For the layers without a window, and with one."""
    # transformers 5 writes rope_parameters, where 4 wrote rope_scaling and rope_theta.
    given = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if "rope_local_base_freq" not in family.defaults:
        rope = _rope(config, given, "rope_theta", head_size)
        if (stated := config.section("rope_parameters").get("rope_theta", rope.base)) != rope.base:
            raise config.refusal(
                f"rope_scaling hides rope_parameters, whose rope_theta is {quoted(stated)}; move"
                " its keys into rope_parameters"
            )
        return rope, rope
    full = given.section(_FULL) if given.values.keys() & {_FULL, _SLIDING} else given
    return (
        _rope(config, full, "rope_theta", head_size),
        _rope(config, given.section(_SLIDING), "rope_local_base_freq", head_size),
    )


def _rope(config: Settings, given: Settings, base_key: str, head_size: int) -> Rope:
    kind = given.choice("rope_type", _ROPE_KEYS, given.get("type", "default"))
    for key, value in given.values.items():
        is_neutral = value is None or value == _ROPE_NEUTRAL.get(key)
        if not (is_neutral or key in _ROPE_SHARED or key in _ROPE_KEYS[kind]):
            raise config.refusal(f"RoPE's {quoted(key)} of {quoted(value)} is not supported")
    base = given.number("rope_theta", config.get(base_key))
    if kind == "default":
        return Rope(base)
    factor = given.number("factor")
    if kind == "linear":
        return Rope(base, factor)
    key = "original_max_position_embeddings"
    trained = given.size(key) if given.get(key) else config.size("max_position_embeddings")
    if kind == "yarn":
        return Rope(base, factor, trained)

    # Llama 3 slows the pairs that rotate less than `low` times in the trained context, keeps those
    # that rotate more than `high` times, and blends the rest.
    low, high = (given.number(f"{end}_freq_factor") for end in ("low", "high"))
    rotations = trained * Rope(base).frequencies(head_size) / math.tau
    kept = np.interp(rotations, [low, high], [0, 1])
    return Rope(base, divisors=tuple((1 / (kept + (1 - kept) / factor)).tolist()))
