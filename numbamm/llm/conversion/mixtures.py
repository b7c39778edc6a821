"""llama.cpp's named mixtures of formats, such as Q4_K_M: the type that each tensor takes."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...formats.table import FORMATS


class Mixture(NamedTuple):
    file_type: int  # llama.cpp's `general.file_type`
    format: str  # of the tensors that no rule is about


MIXTURES = {
    "q8_0": Mixture(7, "q8_0"),
    "q6_k": Mixture(18, "q6_k"),
    "q5_1": Mixture(9, "q5_1"),
    "q5_k_m": Mixture(17, "q5_k"),
    "q5_k_s": Mixture(16, "q5_k"),
    "q5_0": Mixture(8, "q5_0"),
    "q4_1": Mixture(3, "q4_1"),
    "q4_k_m": Mixture(15, "q4_k"),
    "q4_k_s": Mixture(14, "q4_k"),
    "q4_0": Mixture(2, "q4_0"),
    "iq4_nl": Mixture(25, "iq4_nl"),
    "iq4_xs": Mixture(30, "iq4_xs"),
    "mxfp4_moe": Mixture(38, "mxfp4"),
    "q3_k_l": Mixture(13, "q3_k"),
    "q3_k_m": Mixture(12, "q3_k"),
    "q3_k_s": Mixture(11, "q3_k"),
    "iq3_m": Mixture(27, "iq3_s"),
    "iq3_s": Mixture(26, "iq3_s"),
    "iq3_xs": Mixture(22, "iq3_s"),
    "iq3_xxs": Mixture(23, "iq3_xxs"),
    "q2_k": Mixture(10, "q2_k"),
    "q2_k_s": Mixture(21, "q2_k"),
    "iq2_m": Mixture(29, "iq2_s"),
    "iq2_s": Mixture(28, "iq2_xs"),
    "iq2_xs": Mixture(20, "iq2_xs"),
    "iq2_xxs": Mixture(19, "iq2_xxs"),
    "q2_0": Mixture(41, "q2_0"),
    "tq2_0": Mixture(37, "tq2_0"),
    "iq1_m": Mixture(31, "iq1_m"),
    "tq1_0": Mixture(36, "tq1_0"),
    "iq1_s": Mixture(24, "iq1_s"),
    "q1_0": Mixture(40, "q1_0"),
}
# For rows that are not whole blocks. What fits neither is float16.
FALLBACKS = {
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s"), "iq4_nl"),
    **dict.fromkeys(("iq3_xxs", "iq3_s", "iq4_xs"), "iq4_nl"),
    **dict.fromkeys(("q2_0", "q2_k", "q3_k", "tq1_0", "tq2_0"), "q4_0"),
    **{"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"},
}
# The mixtures of under 3 bits share their rules. Each has a format for its sensitive tensors.
_STEP_UP = {
    **dict.fromkeys(("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs"), "q2_k"),
    **dict.fromkeys(("iq2_s", "iq2_m"), "iq3_s"),
}
_ROLE = re.compile(
    r"^(per_layer_)?(?P<embedding>token_embd)\.weight|^(?P<head>output)\.weight"
    r"|(?P<value>attn_(v|qkv|qkv_gate|kv_b))\.weight|(?P<key>attn_k)\.weight"
    r"|(?P<query>attn_q)\.weight|(?P<output>attn_output)\.weight"
    r"|(?P<up>ffn_up)|(?P<gate>ffn_gate)|(?P<down>ffn_down)"
)


class Traits(NamedTuple):
    """What the rules ask of a model."""

    layers: int
    grouped: bool  # four query heads or more share a key and a value
    experts: int
    is_70b: bool
    has_head: bool  # of its own; if not, the embedding serves as one

    @classmethod
    def of(cls, metadata: Mapping[str, Any], has_head: bool) -> "Traits":
        arch = metadata.get("general.architecture")

        def count(key: str, default: int) -> int:
            """The first layer's, where each has its own."""
            first = np.ravel(metadata.get(f"{arch}.{key}", default))[:1]
            return int(first[0]) if first.size and first.dtype.kind in "iu" else default

        layers, heads = count("block_count", 0), count("attention.head_count", 0)
        kv_heads, experts = count("attention.head_count_kv", heads), count("expert_count", 0)
        is_large = arch in ("qwen2", "deci", "olmo") or (arch == "llama" and heads != kv_heads)
        is_70b = layers == 80 and is_large and experts != 8
        return cls(layers, 0 < 4 * kv_heads <= heads, experts, is_70b, has_head)


class _Place(NamedTuple):
    """Which a tensor is of those with its role."""

    number: int
    among: int

    def is_early(self, fraction: int = 8) -> bool:
        return self.number < self.among // fraction

    def is_inner(self) -> bool:
        return not self.is_early() and self.number < 7 * self.among // 8

    def is_favoured(self) -> bool:
        """The first and last eighths, and every third between."""
        return not self.is_inner() or (self.number - self.among // 8) % 3 == 2


def needs_importance(mixture: str) -> bool:
    """Without importances these ruin a model, so llama-quantize refuses them too."""
    return mixture.startswith(("iq1", "iq2", "iq3_x")) or mixture == "q2_k_s"


def mixture_formats(
    mixture: str, columns: Mapping[str, int], model: Traits, has_importance: bool
) -> dict[str, str]:
    """A format for each tensor that is to be quantized, given with its K, before any fallback."""
    roles = {name: _role(name, model) for name in sorted(columns, key=lambda n: (_layer(n), n))}
    values = sum(role == "value" for role in roles.values())
    seen: Counter[str] = Counter()
    formats = {}
    for name, role in roles.items():
        by_layer = model.experts > 1 and role != "value" and mixture not in _STEP_UP
        among = values if role == "value" else model.layers
        place = _Place(_layer(name) if by_layer else seen[role], among)
        seen[role] += 1
        if role == "head":
            formats[name] = _head(mixture, columns[name])
        elif mixture == "mxfp4_moe":
            formats[name] = "mxfp4" if "exps." in name else "q8_0"
        else:
            rules = _smallest if mixture in _STEP_UP else _usual
            chosen = rules(mixture, role, place, model, has_importance)
            formats[name] = chosen or MIXTURES[mixture].format
    return formats


def _role(name: str, model: Traits) -> str:
    match = _ROLE.search(name)
    role = next((role for role, text in match.groupdict().items() if text), "") if match else ""
    return "head" if role == "embedding" and not model.has_head else role


def _layer(name: str) -> int:
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else -1


def _head(mixture: str, columns: int) -> str:
    if mixture in ("q8_0", "mxfp4_moe") or columns % FORMATS[MIXTURES[mixture].format].block_size:
        return "q8_0"
    return "q5_k" if mixture in _STEP_UP or mixture == "iq3_xxs" else "q6_k"


def _smallest(mixture: str, role: str, place: _Place, model: Traits, _: bool) -> str | None:
    better = _STEP_UP[mixture]
    match role:
        case "embedding":
            return better
        case "value":
            return "q4_k" if model.grouped or model.experts >= 4 else better
        case "key" if model.experts == 8:
            return "q4_k"
        case "down" if place.is_early():
            return better
        case "output" if model.experts == 8:
            return "q5_k"
        case "output" if mixture not in ("iq2_xxs", "iq2_xs"):
            return "iq2_xxs" if mixture.startswith("iq1") else better
    return None


def _usual(
    mixture: str, role: str, place: _Place, model: Traits, has_importance: bool
) -> str | None:
    rules: Mapping[str, str | None] = {}
    match role:
        case "embedding":
            rules = {"iq3_xxs": "iq3_s", "tq1_0": "q4_k", "tq2_0": "q4_k", "q2_0": "q4_k"}
        case "value" | "key" if model.experts == 8:
            return "q8_0"
        case "value":
            chosen = _value_rules(place, model, has_importance).get(mixture)
            is_narrow = (chosen or MIXTURES[mixture].format) in ("q3_k", "q4_k")
            return "q5_k" if model.is_70b and is_narrow else chosen
        case "key" | "query":
            rules = {"iq3_xs": "iq3_xxs", "iq3_xxs": "iq2_s"}
        case "output" if model.experts == 8:
            raised = "q2_k q3_k_s q3_k_m q4_k_s q4_k_m iq3_xxs iq3_xs iq3_s iq3_m iq4_nl iq4_xs"
            rules = dict.fromkeys(raised.split(), "q5_k")
        case "output":
            rules = {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}
            rules |= {"iq3_xxs": "iq3_s", "iq3_m": "q4_k"}
        case "down":
            rules = _down_rules(place, model, has_importance)
        case "gate" | "up" if place.is_inner():
            rules = {"iq3_xs": "iq3_xxs"}
    return rules.get(mixture)


def _value_rules(place: _Place, model: Traits, has_importance: bool) -> dict[str, str]:
    rules = {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k", "iq3_m": "q4_k"}
    if not has_importance:
        rules["iq3_xxs"] = "iq3_s"
    if model.grouped:
        rules |= dict.fromkeys(("q2_k", "q2_k_s", "iq3_xxs", "iq3_xs", "iq3_s"), "q4_k")
        rules |= {"iq4_nl": "q5_k", "iq4_xs": "q5_k"}
    if place.number < 2:
        rules["q3_k_m"] = "q5_k"
    if place.number < 4:
        rules["q4_k_s"] = "q5_k"
    if place.is_favoured():
        rules |= {"q4_k_m": "q6_k", "q5_k_m": "q6_k"}
    return rules


def _down_rules(place: _Place, model: Traits, has_importance: bool) -> dict[str, str]:
    rules = {"q2_k": "q3_k", "q3_k_m": "q5_k" if place.is_early(16) else "q4_k", "q3_k_l": "q5_k"}
    if not has_importance:
        rules["iq3_xxs"] = "q4_k" if place.is_early() else "q3_k"
    if place.is_early():
        rules |= {"q2_k_s": "q4_k", "iq3_m": "q4_k", "q4_k_s": "q5_k"}
        rules |= {"q4_0": "q4_1", "q5_0": "q5_1"} if has_importance else {}
        rules |= {} if has_importance else {"iq4_nl": "q5_k", "iq4_xs": "q5_k"}
    if place.is_favoured():
        rules |= {"q4_k_m": "q6_k", "q5_k_m": "q6_k"}
        rules |= {"iq3_m": "q4_k"} if model.experts == 8 else {}
    return rules
