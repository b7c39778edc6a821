"""Which maker's rules a model needs, by the configs beside its weights."""

import posixpath
from collections.abc import Callable

from ..._errors import FormatError
from ..files import MAX_HEADER_BYTES, read_json
from ..folder import Source
from . import awq, bitsandbytes, compressed_tensors, gptq, hqq, mlx, small_floats
from .layers import Rule
from .settings import Settings

# These layers describe themselves, so they are known without a config.
_ALWAYS = *bitsandbytes.RULES, *hqq.RULES, *small_floats.MXFP4_RULES
_METHODS: dict[str, Callable[[Settings], list[Rule]]] = {
    "afq": mlx.rules,
    "awq": awq.rules,
    "bitsandbytes": lambda config: [],
    "compressed-tensors": compressed_tensors.rules,
    "fbgemm_fp8": small_floats.fp8_rules,
    "fp8": small_floats.fp8_rules,
    "gptq": gptq.rules,
    "hqq": lambda config: [],
    "modelopt": small_floats.modelopt_rules,
    "mxfp4": lambda config: [],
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


def rules_for(source: Source, name: str) -> list[Rule]:
    """The rules for the weights in the file `name`. An unknown dialect is refused."""

    def beside(file: str) -> Settings | None:
        return _read(source, posixpath.join(posixpath.dirname(name), file))

    config, method = _find(beside)
    if config is None:
        return [*_ALWAYS]
    method = method or next((m for key, m in _METHOD_BY_KEY.items() if key in config.values), None)
    return [*_ALWAYS, *_METHODS[config.choice("quant_method", _METHODS, method)](config)]


def _find(beside: Callable[[str], Settings | None]) -> tuple[Settings | None, str | None]:
    """The quantization config, and the method that its place implies."""
    if model := beside("config.json"):
        # MLX leaves behind the `quantization_config` of the model that it converted.
        own = model.get("quantization")
        if isinstance(own, dict) and "group_size" in own:
            return model.section("quantization"), None
        nested = (
            [model.section("text_config")] if isinstance(model.get("text_config"), dict) else []
        )
        for scope in model, *nested:
            for key in "quantization_config", "compression_config":
                if scope.get(key):
                    return scope.section(key), None
    if config := beside("quantize_config.json"):
        return config, "gptq"
    if config := beside("quant_config.json"):
        renamed = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size")}
        method = "awq" if renamed["bits"] else None
        return Settings(config.path, renamed | dict(config.values)), method
    if config := beside("hf_quant_config.json"):
        section = config.section("quantization")
        if section.get("quant_algo"):
            return section, "modelopt"
    return None, None


def _read(source: Source, name: str) -> Settings | None:
    if not source.has(name):
        return None
    path = source.fetch(name)
    try:
        return Settings(path, read_json(path))
    except FormatError:
        # Another program's config.json must not stand in the way of a plain file.
        if "quant" in path.name or path.stat().st_size > MAX_HEADER_BYTES:
            raise
        if b"quant" in path.read_bytes().replace(b"\0", b""):
            raise
        return None
