"""What the tensors' shapes don't tell, from either maker's config."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...device.protocol import MAX_CACHE_LENGTH
from ...io.settings import Settings

_MAX_SAMPLE_RATE = 384_000
# Settings that would change the maths, and the one value of each that is implemented.
_TRANSFORMERS_FIXED = {
    "audio_channels": 1,
    "hidden_act": "gelu",
    "num_residual_layers": 1,
    "pad_mode": "constant",
    "use_causal_conv": True,
    "use_conv_shortcut": False,
}
_SEANET_FIXED = {
    "activation": "ELU",
    "causal": True,
    "channels": 1,
    "final_activation": None,
    "n_residual_layers": 1,
    "norm": "none",
    "pad_mode": "constant",
    "true_skip": True,
}
_TRANSFORMER_FIXED = {
    "causal": True,
    "gating": "none",
    "kv_repeat": 1,
    "norm": "layer_norm",
    "positional_embedding": "rope",
}


class Config(NamedTuple):
    """The defaults are those of the published model, which Kyutai ships with no config."""

    sample_rate: int = 24000
    heads: int = 8
    context: int = 250
    rope_base: float = 10000.0
    eps: float = 1e-5


def transformers_config(settings: Settings) -> Config:
    _require(settings, _TRANSFORMERS_FIXED)
    if settings.get("trim_right_ratio", 1) != 1:
        settings.choice("trim_right_ratio", [1.0])
    settings.forbid("rope_scaling", "scaled RoPE")
    rope = settings.section("rope_parameters")
    _require(rope, {"rope_type": "default"})
    usual = Config()
    heads = _size(settings, "num_attention_heads", usual.heads)
    _require(settings, {"num_key_value_heads": heads})
    return Config(
        _size(settings, "sampling_rate", usual.sample_rate, _MAX_SAMPLE_RATE),
        heads,
        _size(settings, "sliding_window", usual.context),
        rope.number("rope_theta", settings.number("rope_theta", usual.rope_base)),
        settings.number("norm_eps", usual.eps),
    )


def kyutai_config(settings: Settings) -> Config:
    seanet, transformer = settings.section("seanet"), settings.section("transformer")
    _require(seanet, _SEANET_FIXED)
    seanet.forbid("activation_params", "an ELU with parameters")
    _require(transformer, _TRANSFORMER_FIXED)
    usual = Config()
    return Config(
        _size(settings, "sample_rate", usual.sample_rate, _MAX_SAMPLE_RATE),
        _size(transformer, "num_heads", usual.heads),
        _size(transformer, "context", usual.context),
        transformer.number("max_period", usual.rope_base),
    )


def _require(settings: Settings, fixed: Mapping[str, Any]) -> None:
    for key, value in fixed.items():
        settings.choice(key, [value], value)


def _size(settings: Settings, key: str, default: int, most: int = MAX_CACHE_LENGTH) -> int:
    """A null is refused: as a window, it would mean that there is none."""
    return settings.with_defaults({key: default}).size(key, most=most)
