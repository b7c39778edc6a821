"""Which format `numbamm quantize` gives each tensor, and what it tells llama.cpp of that."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from ..formats.table import FORMATS
from ..io.entries import Entry
from ..io.files import quoted
from ..ops.arguments import FLOAT_DTYPES
from ..ops.array import QuantizedArray
from ..ops.quantize import quantize

KEEP = "keep"
FLOATS = {dtype.name: dtype for dtype in FLOAT_DTYPES}
_ALIASES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
_BIASES = "*.bias", "*_bias"  # those of experts have two axes
# Tensors of two or more axes that llama.cpp adds, convolves or routes with, rather than multiplies.
_FLOAT_IN_LLAMA_CPP = (
    *("*_norm.weight", "*.ffn_gate_inp*", "*conv*", "*.ssm_[ad]", "*attn_rel_b*"),
    *("*position_embd*", "*patch_embd*", "*.rel_pos*", "token_types.weight"),
    *("*altup*", "*laurel*", "per_layer_model_proj*"),
    *("*.time_mix_first*", "*.time_mix_lerp*", "*.time_mix_*[012].weight"),
)
# llama.cpp's `general.file_type`. A K-quant is the smallest of the mixtures named after it.
_FILE_TYPES = {
    **{"float32": 0, "float16": 1, "bfloat16": 32},
    **{"q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q1_0": 40, "q2_0": 41},
    **{"q2_k": 10, "q3_k": 11, "q4_k": 14, "q5_k": 16, "q6_k": 18},
    **{"iq4_nl": 25, "iq4_xs": 30, "tq1_0": 36, "tq2_0": 37, "mxfp4": 38, "nvfp4": 39},
}
_QUANTIZATION_VERSION = 2


class Choice(NamedTuple):
    format: str  # a quantized format, a float dtype, or KEEP
    reason: str = ""  # why it is not the format that was asked for


class Recipe:
    """The command's options, checked."""

    def __init__(
        self,
        format: str,
        fallback: str,
        overrides: Sequence[str],
        options: Mapping[str, int | None],
        to_gguf: bool,
    ) -> None:
        self._to_gguf = to_gguf
        self.format = self._known("--format", format)
        self._fallback = self._known("--fallback", fallback)
        self._overrides = [self._override(text) for text in overrides]
        self._options = {name: value for name, value in options.items() if value is not None}
        if self._options and self.format not in FORMATS:
            raise ValueError(f"--bits and --group-size are not for {self.format}")
        if self._options:  # let `quantize` judge them, before any work is done
            try:
                self._example(self.format)
            except ValueError as error:
                raise ValueError(str(error).removeprefix("quantize: ")) from None

    def options(self, format: str) -> dict[str, Any]:
        return self._options if format == self.format else {}

    def choose(self, entries: Mapping[str, Entry]) -> dict[str, Choice]:
        for pattern, _ in self._overrides:
            if not any(_matches(name, pattern) for name in entries):
                raise ValueError(f"--override: no tensor matches {quoted(pattern)}")
        coded = {_layer(name) for name, entry in entries.items() if _is_codes(entry)} - {""}
        return {name: self._choice(name, entry, coded) for name, entry in entries.items()}

    def is_done(self, entry: Entry, format: str) -> bool:
        """Whether a tensor has this format already, with its bits and any chosen group size."""
        if entry.format != format or format not in FORMATS or FORMATS[format].in_gguf:
            return entry.format == format
        have, want = entry(), self._example(format)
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
        updated = dict(metadata)
        if main in _FILE_TYPES:
            updated["general.file_type"] = np.uint32(_FILE_TYPES[main])
        elif self.format != KEEP:  # without it, llama.cpp goes by the tensors
            updated.pop("general.file_type", None)
        if any(entry.dtype is None for entry in written.values()):
            updated["general.quantization_version"] = np.uint32(_QUANTIZATION_VERSION)
        return updated

    def _example(self, format: str) -> QuantizedArray:
        return quantize(np.empty((0, 0)), format, **self.options(format))

    def _choice(self, name: str, entry: Entry, coded: Collection[str]) -> Choice:
        if len(entry.shape) < 2 or 0 in entry.shape or _is_codes(entry):
            return Choice(KEEP)
        if reason := self._reason_to_keep(name, entry, coded):
            return Choice(KEEP, reason)
        matching = (format for pattern, format in self._overrides if _matches(name, pattern))
        wanted, columns = next(matching, self.format), entry.shape[-1]
        if self._fits(wanted, columns) or (not self._to_gguf and self.is_done(entry, wanted)):
            return Choice(wanted)
        if self._fits(self._fallback, columns):
            return Choice(self._fallback, f"{wanted} does not fit K = {columns}")
        tried = " or ".join(dict.fromkeys([wanted, self._fallback]))
        return Choice(KEEP, f"K = {columns} does not fit {tried}")

    def _reason_to_keep(self, name: str, entry: Entry, coded: Collection[str]) -> str:
        if any(name == pattern for pattern, _ in self._overrides):
            return ""
        if entry.dtype is not None and _layer(name) in coded:
            return "they may be the scales of codes that no config explains"
        if any(fnmatchcase(name, pattern) for pattern in _BIASES):
            return "they are biases"
        if self._to_gguf and any(fnmatchcase(name, pattern) for pattern in _FLOAT_IN_LLAMA_CPP):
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
        formats = [
            format.name
            for format in FORMATS.values()
            if format.can_quantize and (format.in_gguf or not self._to_gguf)
        ]
        allowed = [*formats, *_ALIASES.values(), KEEP]
        if name not in allowed:
            container = "GGUF" if self._to_gguf else "safetensors"
            reason = ""
            if name in FORMATS:
                can_make = FORMATS[name].can_quantize
                reason = ", only to .safetensors" if can_make else ", as it is only ever read"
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
