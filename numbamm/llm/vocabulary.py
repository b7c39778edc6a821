"""A tokenizer's tables in GGUF's terms, from a GGUF's metadata and back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..io.files import quoted
from ..io.settings import Settings

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece spells a space
# GPT-2's alphabet: a printable byte stands for itself, and the others follow from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + place) for place, byte in enumerate(sorted({*range(0x100)} - _PRINTABLE))
}
# Many files name only one of their end tokens, so these are known by their spelling too.
_END_SPELLINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "</s>"),
}
# Some models forget to mark their roles' tokens as special. The second bar is a fullwidth one.
LOOKS_SPECIAL = re.compile(r"<([|\uff5c]).*\1>|<unused\d+>|<(start|end)_of_turn>")
_END_KEYS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))


class Kind(IntEnum):
    """A token's type, with GGUF's and SentencePiece's numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class PreTokenizer(NamedTuple):
    """How a byte-level tokenizer cuts text into words: by each pattern in turn."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges say
    adds_bos: bool = False  # unless the file says otherwise


DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By llama.cpp's names, of which the first is the one that we write.
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2": PreTokenizer((GPT2_WORDS,)),
        "smollm starcoder refact": PreTokenizer((DIGIT, GPT2_WORDS)),
        "llama-bpe llama3 llama-v3": PreTokenizer((_LLAMA3_WORDS,), True, True),
        "smaug-bpe dbrx": PreTokenizer((_LLAMA3_WORDS,)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_LLAMA3_WORDS.replace("{1,3}", ""),)),
        "tekken pixtral": PreTokenizer((_TEKKEN_WORDS,), True, True),
    }.items()
    for name in names.split()
}


class BytePairs(NamedTuple):
    """How a byte-level tokenizer forms tokens."""

    pre_tokenizer: str  # a name in PRE_TOKENIZERS
    merges: Sequence[str]  # in order of rank, each two pieces with a space between


Rules = BytePairs | NDArray[np.float32]  # the latter are SentencePiece's scores


@dataclass(frozen=True)
class Vocabulary:
    pieces: Sequence[str]
    kinds: NDArray[np.int32]
    is_byte_level: bool  # pieces spell bytes as GPT-2 does; if not, they are SentencePiece's
    bos: int | None
    ends: tuple[int, ...]  # those that the files name, the template's `eos_token` first
    adds_bos: bool
    adds_space: bool  # before the text
    chat_template: str | None

    def of_kind(self, *kinds: Kind) -> list[int]:
        tokens: list[int] = np.flatnonzero(np.isin(self.kinds, kinds)).tolist()
        return tokens

    def end_tokens(self) -> frozenset[int]:
        added = self.of_kind(Kind.CONTROL, Kind.USER_DEFINED)
        is_html = "<eos>" in (self.pieces[token] for token in added)  # Gemma's </s> closes a tag
        spellings = _END_SPELLINGS - {"</s>"} if is_html else _END_SPELLINGS
        return frozenset([*self.ends, *(t for t in added if self.pieces[t] in spellings)])


def read_vocabulary(metadata: Settings) -> tuple[Vocabulary, Rules]:
    is_byte_level = metadata.choice("tokenizer.ggml.model", ("gpt2", "llama")) == "gpt2"
    pieces = _strings(metadata, "tokenizer.ggml.tokens")
    kinds = _numbers(metadata, "tokenizer.ggml.token_type", len(pieces), Kind.NORMAL)
    rules: Rules
    if is_byte_level:
        name = metadata.choice("tokenizer.ggml.pre", PRE_TOKENIZERS)
        rules = BytePairs(name, _strings(metadata, "tokenizer.ggml.merges"))
    else:
        rules = _numbers(metadata, "tokenizer.ggml.scores", len(pieces), 0).astype(np.float32)
    for key in "add_eos_token", "remove_extra_whitespaces":
        metadata.choice(f"tokenizer.ggml.{key}", [False], False)

    def token(key: str, default: int | None = None) -> int | None:
        value = metadata.get(key, None if is_byte_level else default)
        if value is not None and not (type(value) is int and 0 <= value < len(pieces)):
            raise metadata.refusal(f"{key} must be below {len(pieces)}, got {quoted(value)}")
        return value

    bos = token("tokenizer.ggml.bos_token_id", 1)
    ends = token(_END_KEYS[0], 2), *map(token, _END_KEYS[1:])
    template = metadata.get("tokenizer.chat_template")
    template = template if isinstance(template, str) else None
    kinds = _with_roles_marked(pieces, kinds, {bos, *ends}, template or "")
    usually_adds_bos = not is_byte_level or PRE_TOKENIZERS[name].adds_bos
    vocabulary = Vocabulary(
        pieces=pieces,
        kinds=kinds,
        is_byte_level=is_byte_level,
        bos=bos,
        ends=tuple(end for end in ends if end is not None),
        adds_bos=bos is not None
        and bool(metadata.get("tokenizer.ggml.add_bos_token", usually_adds_bos)),
        adds_space=not is_byte_level
        and bool(metadata.get("tokenizer.ggml.add_space_prefix", True)),
        chat_template=template,
    )
    return vocabulary, rules


def vocabulary_metadata(vocabulary: Vocabulary, rules: Rules) -> dict[str, Any]:
    keys: dict[str, Any] = {"tokens": list(vocabulary.pieces), "token_type": vocabulary.kinds}
    if isinstance(rules, BytePairs):
        keys |= {"model": "gpt2", "pre": rules.pre_tokenizer, "merges": list(rules.merges)}
    else:
        keys |= {"model": "llama", "pre": "default", "scores": rules}
        keys["add_space_prefix"] = vocabulary.adds_space
    keys["add_bos_token"] = vocabulary.adds_bos
    if vocabulary.bos is not None:
        keys["bos_token_id"] = vocabulary.bos
    if unknown := vocabulary.of_kind(Kind.UNKNOWN):
        keys["unknown_token_id"] = unknown[0]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    # There are three keys for them, so those that are known by their spelling come last.
    others = sorted(vocabulary.ends[1:], key=lambda end: vocabulary.pieces[end] in _END_SPELLINGS)
    metadata |= dict(zip(_END_KEYS, [*vocabulary.ends[:1], *others], strict=False))
    if vocabulary.chat_template is not None:
        metadata["tokenizer.chat_template"] = vocabulary.chat_template
    return metadata


def _with_roles_marked(
    pieces: Sequence[str], kinds: NDArray[Any], named: set[int | None], template: str
) -> NDArray[np.int32]:
    """Added tokens, and ordinary ones in angle brackets, are special if they are used as such."""
    marked = kinds.astype(np.int32)
    added = np.flatnonzero(kinds == Kind.USER_DEFINED).tolist()
    bracketed = [
        t for t, piece in enumerate(pieces) if piece[:1] == "<" and kinds[t] == Kind.NORMAL
    ]
    used = [*added, *(t for t in bracketed if t in named or pieces[t] in template)]
    marked[[t for t in used if t in named or LOOKS_SPECIAL.fullmatch(pieces[t])]] = Kind.CONTROL
    return marked


def _strings(metadata: Settings, key: str) -> list[str]:
    values = metadata.get(key)
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values[:1]):
        raise metadata.refusal(f"{key} must be a list of strings, got {type(values).__name__}")
    return values


def _numbers(metadata: Settings, key: str, count: int, default: int) -> NDArray[Any]:
    values = metadata.get(key, np.full(count, default))
    if not isinstance(values, np.ndarray) or values.shape != (count,):
        raise metadata.refusal(f"{key} must have a number for each of the {count} tokens")
    return values
