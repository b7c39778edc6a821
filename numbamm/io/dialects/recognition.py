"""Which maker's rules a model needs, by the configs beside its weights."""

import functools
import posixpath
import re
from collections.abc import Callable

from ..._errors import FormatError
from ..files import MAX_HEADER_BYTES, printable, quoted
from ..folder import Source
from ..settings import Settings
from . import awq, bitsandbytes, compressed_tensors, fp8, gptq, hqq, mlx, modelopt, small_floats
from .layers import Rule

# These layers describe themselves, so they are known without a config.
_ALWAYS = *bitsandbytes.RULES, *hqq.RULES, *small_floats.MXFP4_RULES
_METHODS: dict[str, Callable[[Settings], list[Rule]]] = {
    "afq": mlx.rules,
    "awq": awq.rules,
    "bitsandbytes": lambda config: [],
    "compressed-tensors": compressed_tensors.rules,
    "fbgemm_fp8": fp8.fbgemm_rules,
    "fp8": fp8.rules,
    "gptq": gptq.rules,
    "hqq": lambda config: [],
    "modelopt": modelopt.rules,
    "mxfp4": lambda config: [],
    "mxfp8": fp8.rules,
}
# Older configs name no method, but have a key that gives it away. The first to match counts.
_METHOD_BY_KEY = {
    "load_in_8bit": "bitsandbytes",
    "load_in_4bit": "bitsandbytes",
    "quant_algo": "modelopt",
    "zero_point": "awq",
    "desc_act": "gptq",
    "damp_percent": "gptq",
    "group_size": "afq",
}
_SYNONYMS = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "method": "quant_method",
}
# Most keys only record how a model was made, but one of these says that bytes have been moved.
_REARRANGES = re.compile(
    "hadamard|interleav|permut|rotat|preshuffl|shuffled|swizzl|transpos", re.IGNORECASE
)


def rules_for(source: Source, name: str) -> tuple[list[Rule], bool]:
    """The rules for the weights in the file `name`, and whether a config gave any of them.

    An unknown dialect is refused.
    """

    def beside(file: str) -> Settings | None:
        return _read(source, posixpath.join(posixpath.dirname(name), file))

    config, method = _find(beside)
    if config is None:
        return [*_ALWAYS], False
    for key in filter(_REARRANGES.search, config.values):
        value = config.get(key)
        names_a_layer = "." in key or (isinstance(value, dict) and "bits" in value)  # in MLX's
        if value and not names_a_layer:
            problem = "numbamm doesn't read rotated or rearranged weights"
            raise config.refusal(f"{printable(key)} is set, and {problem}")
    method = method or next((m for key, m in _METHOD_BY_KEY.items() if key in config.values), None)
    return [*_ALWAYS, *_METHODS[config.choice("quant_method", _METHODS, method)](config)], True


def _find(beside: Callable[[str], Settings | None]) -> tuple[Settings | None, str | None]:
    """What the quantization configs say together, and the method that their place implies."""
    found: list[tuple[Settings, str | None]] = []
    if model := beside("config.json"):
        # Prism's rotated models for MLX have an ordinary quantization config.
        model.forbid("hadamard_config", "rotated weights")
        if "hadamard" in str(model.get("model_type")):
            model.forbid("model_type", f"the rotated weights of {quoted(model.get('model_type'))}")
        # MLX leaves behind the configs of the model that it converted.
        own = model.get("quantization")
        if isinstance(own, dict) and "group_size" in own:
            return model.section("quantization"), None
        if config := _within(model):
            found.append((config, None))
    if config := beside("quantize_config.json"):
        found.append((config, "awq" if "zero_point" in config.values else "gptq"))
    if config := beside("quant_config.json"):
        found.append((config, "awq" if config.get("w_bit") else None))
    if (config := beside("hf_quant_config.json")) and _unwrapped(config).get("quant_algo"):
        found.append((config, "modelopt"))
    if not found:
        return None, None
    whole = functools.reduce(Settings.merged, (_unwrapped(config) for config, _ in found))
    return whole, next((method for _, method in found if method), None)


def _within(model: Settings) -> Settings | None:
    nested = [model.section("text_config")] if isinstance(model.get("text_config"), dict) else []
    for scope in model, *nested:
        for key in "quantization_config", "compression_config":
            if scope.get(key):
                return scope.section(key)
    return None


def _unwrapped(config: Settings) -> Settings:
    """With the usual name for each key, and the keys that ModelOpt nests brought to the top."""
    nested = config.get("quantization")
    values = dict(config.values) | (nested if isinstance(nested, dict) else {})
    renamed = {new: values[old] for old, new in _SYNONYMS.items() if old in values}
    return Settings(config.path, renamed | values)


def _read(source: Source, name: str) -> Settings | None:
    try:
        return source.settings(name)
    except FormatError:
        # Another program's config.json must not stand in the way of a plain file.
        path = source.fetch(name)
        if "quant" in path.name or path.stat().st_size > MAX_HEADER_BYTES:
            raise
        if b"quant" in path.read_bytes().replace(b"\0", b""):
            raise
        return None
