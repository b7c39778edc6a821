"""Which format `numbamm quantize` gives each tensor, and what it tells llama.cpp of that."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import FLOAT_DTYPES
from ...formats.table import FORMATS
from ...io.entries import Entry
from ...io.files import quoted
from ...ops.array import QuantizedArray
from ...ops.quantize import choose_layout
from ..tensors import EMBEDDING, HEAD
from .mixtures import FALLBACKS, MIXTURES, Traits, mixture_formats

KEEP = "keep"
FLOATS = {dtype.name: dtype for dtype in FLOAT_DTYPES}
_ALIASES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
_BIASES = "*.bias", "*_bias"  # those of experts have two axes
# Tensors of two or more axes that llama.cpp adds, convolves or routes with, rather than multiplies.
_FLOAT_IN_LLAMA_CPP = (
    *("*_norm.weight", "*ffn_gate_inp.weight", "*ffn_gate_tid2eid.weight", "*engram_gate.weight"),
    *("*ssm_conv1d*", "*shortconv.conv.weight", "*conv2d_spatial.weight", "*conv_dw*"),
    *("a.conv1d.*", "a.gen.wav.quant.*", "*a.rvq.codebook*", "*mm.a.code_embd*", "*.ssm_[ad]"),
    *("position_embd.weight", "token_types.weight", "*.position_embd*", "*attn_rel_b.weight"),
    *("*.rel_pos*", "*.patch_embd*", "*.patch_merger*", "*sam.pos_embd*", "*sam.ne[ct][k_]*"),
    *("*altup*", "*laurel*", "*per_layer_model_proj*", "*indexer.[kq]_proj.weight"),
    *("*time_mix_first.weight", "*time_mix_lerp_fused.weight", "*time_mix_[wvag][012].weight"),
    "*time_mix_decay_w[12].weight",
)
# llama.cpp's `general.file_type`. A K-quant is the smallest of the mixtures named after it.
_FILE_TYPES = {
    **{name: mixture.file_type for name, mixture in MIXTURES.items()},
    **{"float32": 0, "float16": 1, "bfloat16": 32, "mxfp4": 38, "nvfp4": 39},
    **{"q3_k": 11, "q4_k": 14, "q5_k": 16},
}
_TAKES_SCALE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_(in|out|alpha|beta)"
    r"|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps))\.weight"
)
_QUANTIZATION_VERSION = 2


class Choice(NamedTuple):
    format: str  # a quantized format, a float dtype, or KEEP
    reason: str = ""  # why it is not the format that was asked for


def is_llama_cpp_model(metadata: Mapping[str, Any]) -> bool:
    layers = metadata.get(f"{metadata.get('general.architecture')}.block_count")
    return isinstance(layers, int | np.integer)  # through safetensors, it has become text


def writable_formats(to_gguf: bool) -> list[str]:
    formats = [f.name for f in FORMATS.values() if f.can_quantize and (f.in_gguf or not to_gguf)]
    return [*formats, *_ALIASES.values(), KEEP]


class Recipe:
    """The command's options, checked."""

    def __init__(
        self,
        format: str,
        fallback: str | None,
        overrides: Sequence[str],
        options: Mapping[str, int | None],
        *,
        to_gguf: bool,
        pure: bool = False,
    ) -> None:
        self._to_gguf = to_gguf
        self.name = _ALIASES.get(format.lower(), format.lower())  # of a mixture or of a format
        is_mixture = to_gguf and self.name in MIXTURES
        self.mixture = self.name if is_mixture and not pure else None
        main = MIXTURES[self.name].format if is_mixture and self.name not in FORMATS else format
        self.format = self._known("--format", main)
        self._fallback = fallback and self._known("--fallback", fallback)
        self._overrides = [self._override(text) for text in overrides]
        self._options = {name: value for name, value in options.items() if value is not None}
        if self._options and self.format not in FORMATS:
            raise ValueError(f"--bits and --group-size are not for {self.format}")
        if self._options:
            try:
                choose_layout(self.format, **self._options)
            except ValueError as error:
                raise ValueError(str(error).removeprefix("quantize: ")) from None

    def options(self, format: str) -> dict[str, Any]:
        return self._options if format == self.format else {}

    def choose(
        self, entries: Mapping[str, Entry], metadata: Mapping[str, Any], has_importance: bool
    ) -> dict[str, Choice]:
        is_model = self._to_gguf and is_llama_cpp_model(metadata)
        if self.mixture and self.mixture not in FORMATS and not is_model:
            raise ValueError(
                f"--format: {self.mixture} is a mixture for a llama.cpp model; for bare tensors,"
                f" name a format, such as {self.format}"
            )
        overridden = self._overridden(entries, is_model)
        coded = {_layer(name) for name, entry in entries.items() if _is_codes(entry)} - {""}
        choices = {
            name: self._kept(name, entry, coded, is_model) for name, entry in entries.items()
        }
        columns = {name: entries[name].shape[-1] for name in entries if choices[name] is None}
        wanted, mixture = dict.fromkeys(columns, self.format), is_model and self.mixture
        if mixture:
            traits = Traits.of(metadata, has_head=HEAD in entries)
            wanted = mixture_formats(mixture, columns, traits, has_importance)
        wanted |= overridden
        for name, format in wanted.items():
            if is_model and format == "nvfp4" and not _TAKES_SCALE.fullmatch(name):
                choices[name] = Choice("q8_0", "llama.cpp reads no nvfp4 scale for them")
        return {
            name: choice or self._fitted(wanted[name], entries[name], bool(mixture))
            for name, choice in choices.items()
        }

    def is_done(self, entry: Entry, format: str) -> bool:
        """Whether a tensor has this format already, with its bits and any chosen group size."""
        if entry.format != format or format not in FORMATS or FORMATS[format].in_gguf:
            return entry.format == format
        have, want = entry(), choose_layout(format, **self.options(format))
        assert isinstance(have, QuantizedArray)
        group_size = self.options(format).get("group_size", have.group_size)
        return (have.bits, have.group_size) == (want.bits, group_size)

    def gguf_metadata(
        self, metadata: Mapping[str, Any], written: Mapping[str, Entry]
    ) -> dict[str, Any]:
        """The model's metadata, brought up to date with its new tensors."""
        weights: Counter[str] = Counter()
        for entry in written.values():
            weights[entry.format] += math.prod(entry.shape)
        main = self.format if self.format in weights or not weights else weights.most_common()[0][0]
        if (self.mixture or self.name != self.format) and is_llama_cpp_model(metadata):
            main = self.name
        updated = dict(metadata)
        if main in _FILE_TYPES:
            updated["general.file_type"] = np.uint32(_FILE_TYPES[main])
        elif self.format != KEEP:  # without it, llama.cpp goes by the tensors
            updated.pop("general.file_type", None)
        if any(entry.dtype is None for entry in written.values()):
            updated["general.quantization_version"] = np.uint32(_QUANTIZATION_VERSION)
        return updated

    def _overridden(self, names: Collection[str], is_model: bool) -> dict[str, str]:
        formats: dict[str, str] = {}
        for pattern, format in reversed(self._overrides):  # so that the first match wins
            matching = [name for name in names if _matches(name, pattern)]
            if not matching and is_model and pattern == HEAD and EMBEDDING in names:
                matching = [EMBEDDING]  # which serves as the head
            if not matching:
                raise ValueError(f"--override: no tensor matches {quoted(pattern)}")
            formats |= dict.fromkeys(matching, format)
        return formats

    def _kept(
        self, name: str, entry: Entry, coded: Collection[str], is_model: bool
    ) -> Choice | None:
        is_vector = math.prod(entry.shape[:-1]) == 1 if is_model else len(entry.shape) < 2
        if is_vector or 0 in entry.shape or _is_codes(entry):
            return Choice(KEEP)
        reason = self._reason_to_keep(name, entry, coded, is_model)
        return Choice(KEEP, reason) if reason else None

    def _fitted(self, wanted: str, entry: Entry, is_mixture: bool) -> Choice:
        columns = entry.shape[-1]
        if self._fits(wanted, columns) or (not self._to_gguf and self.is_done(entry, wanted)):
            return Choice(wanted)
        usual = [FALLBACKS.get(wanted, wanted), "float16"] if is_mixture else ["q8_0"]
        fallbacks = [self._fallback] if self._fallback else usual
        for fallback in fallbacks:
            if self._fits(fallback, columns):
                return Choice(fallback, f"{wanted} does not fit K = {columns}")
        tried = " or ".join(dict.fromkeys([wanted, *fallbacks]))
        return Choice(KEEP, f"K = {columns} does not fit {tried}")

    def _reason_to_keep(
        self, name: str, entry: Entry, coded: Collection[str], is_model: bool
    ) -> str:
        if any(name == pattern for pattern, _ in self._overrides):
            return ""
        if entry.dtype is not None and _layer(name) in coded:
            return "they may be the scales of codes that no config explains"
        if any(fnmatchcase(name, pattern) for pattern in _BIASES):
            return "they are biases"
        is_float = any(fnmatchcase(name, pattern) for pattern in _FLOAT_IN_LLAMA_CPP)
        if (self._to_gguf and is_float) or (is_model and not name.endswith("weight")):
            return "llama.cpp leaves these unquantized"
        return ""

    def _fits(self, name: str, columns: int) -> bool:
        if name not in FORMATS:
            return True
        format, group = FORMATS[name], self.options(name).get("group_size", 0)
        return not columns % (format.block_size if format.in_gguf or group < 1 else group)

    def _override(self, text: str) -> tuple[str, str]:
        pattern, _, format = text.rpartition("=")
        if not pattern:
            raise ValueError(f"--override takes PATTERN=FORMAT, got {quoted(text)}")
        return pattern, self._known("--override", format)

    def _known(self, option: str, given: str) -> str:
        name = _ALIASES.get(given.lower(), given.lower())
        allowed = writable_formats(self._to_gguf)
        if name not in allowed:
            container = "GGUF" if self._to_gguf else "safetensors"
            reason = ""
            if name in FORMATS:
                can_make = FORMATS[name].can_quantize
                reason = ", only to .safetensors" if can_make else ", as it is only ever read"
            elif name in MIXTURES:
                reason = ", as it is a mixture, for --format and a .gguf file"
            if self._to_gguf and option == "--format":
                allowed += [mixture for mixture in MIXTURES if mixture not in allowed]
            raise ValueError(
                f"{option}: can't write {quoted(given)} to {container}{reason}; the formats are"
                f" {', '.join(allowed)}"
            )
        return name


def _is_codes(entry: Entry) -> bool:
    """Whether this is a plain matrix of integers or of small floats."""
    return len(entry.shape) > 1 and entry.dtype is not None and entry.dtype not in FLOAT_DTYPES


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
