"""Text to tokens, by the `tokenizers` and `sentencepiece` packages.

An encoder gives each special token that the text spells, unless `BREAK` stands within the spelling.
It adds no token of its own. The packages are imported on first use, as a model needs only one.
"""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from ..io.files import printable
from .vocabulary import BYTE_LETTERS, PRE_TOKENIZERS, SPACE, BytePairs, Kind, Rules, Vocabulary

if TYPE_CHECKING:
    import tokenizers

Encoder = Callable[[str], list[int]]
BREAK = "\ufdd0\ufdef"  # two of the noncharacters that Unicode leaves to programs
ADDED = Kind.CONTROL, Kind.USER_DEFINED, Kind.UNKNOWN  # found in the text before all else
_SHORT_TEXT, _FEW_CALLS = 1000, 4


class TableEncoder:
    """An encoder made from a GGUF's tables.

    With all of Llama 3's tokens that takes longer than loading its weights. So each of the first
    few short texts gets an encoder of just the tokens that it spells, which gives the same result.
    """

    def __init__(self, vocabulary: Vocabulary, rules: Rules) -> None:
        self._vocabulary, self._rules, self._calls = vocabulary, rules, 0

    def __call__(self, text: str) -> list[int]:
        if not text:
            return []
        self._calls += 1 if len(text) <= _SHORT_TEXT else _FEW_CALLS + 1
        encoder = self._whole if self._calls > _FEW_CALLS else self._with(self._spelled_in(text))
        return encoder(text)

    @cached_property
    def _whole(self) -> Encoder:
        return self._with(range(len(self._vocabulary.pieces)))

    def _spelled_in(self, text: str) -> list[int]:
        text, pieces = text.replace(BREAK, ""), self._vocabulary.pieces
        if self._vocabulary.is_byte_level:
            spelled = "".join(BYTE_LETTERS[byte] for byte in text.encode())
            found = [token for token, piece in enumerate(pieces) if piece in spelled]
        else:  # a space may be put before any part
            spelled = text.replace(" ", SPACE)
            found = [t for t, piece in enumerate(pieces) if piece.removeprefix(SPACE) in spelled]
        return sorted({*found, *self._vocabulary.of_kind(*ADDED, Kind.BYTE)})

    def _with(self, tokens: Sequence[int]) -> Encoder:
        vocabulary, rules = self._vocabulary, self._rules
        try:
            if isinstance(rules, BytePairs):
                return pipeline_encoder(_byte_pairs(vocabulary, rules, tokens), vocabulary)
            return _sentencepiece(vocabulary, rules, tokens)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # `tokenizers` raises no narrower class
            raise FormatError(f"the model's tokenizer is damaged: {printable(error)}") from None


def pipeline_encoder(pipeline: "tokenizers.Tokenizer", vocabulary: Vocabulary) -> Encoder:
    """This takes the pipeline over."""
    from tokenizers import AddedToken, normalizers

    # Special tokens are found before the text is normalised, which is when BREAK goes.
    known = pipeline.get_added_tokens_decoder()
    unknown = [
        AddedToken(vocabulary.pieces[token], normalized=False)
        for token in vocabulary.of_kind(*ADDED)
        if token not in known
        or (known[token].normalized and vocabulary.kinds[token] != Kind.USER_DEFINED)
    ]
    pipeline.add_tokens(unknown)
    steps = [normalizers.Replace(BREAK, ""), pipeline.normalizer]
    pipeline.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    pipeline.no_truncation()
    pipeline.no_padding()
    return lambda text: pipeline.encode(text, add_special_tokens=False).ids


def _byte_pairs(
    vocabulary: Vocabulary, rules: BytePairs, tokens: Sequence[int]
) -> "tokenizers.Tokenizer":
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    patterns, whole_words, _ = PRE_TOKENIZERS[rules.pre_tokenizer]
    ids = {vocabulary.pieces[token]: token for token in tokens}
    pairs = [merge.split(" ") for merge in rules.merges if merge.replace(" ", "") in ids]
    merges = [(left, right) for left, right in pairs if left in ids and right in ids]
    pipeline = Tokenizer(models.BPE(ids, merges, ignore_merges=whole_words))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return pipeline


def _sentencepiece(
    vocabulary: Vocabulary, scores: NDArray[np.float32], tokens: Sequence[int]
) -> Encoder:
    from sentencepiece import SentencePieceProcessor

    has_bytes = len(vocabulary.of_kind(Kind.BYTE)) == 256
    merged = np.isin(vocabulary.kinds, [Kind.NORMAL, Kind.BYTE] if has_bytes else [Kind.NORMAL])
    usable = (token for token in tokens if merged[token])
    ids = {piece: t for t in usable if (piece := vocabulary.pieces[t]) and "\0" not in piece}
    kinds, values = vocabulary.kinds.tolist(), scores.tolist()
    rows = [(piece, values[token], kinds[token]) for piece, token in ids.items()]
    proto = b"".join(_model_proto([*rows, (BREAK, 0, Kind.UNKNOWN)], has_bytes))
    processor = SentencePieceProcessor(model_proto=proto)
    by_place = [*ids.values(), *vocabulary.of_kind(Kind.UNKNOWN), -1]
    added = {vocabulary.pieces[token]: token for token in vocabulary.of_kind(*ADDED)}
    longest_first = sorted(filter(None, added), key=len, reverse=True)
    splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
    prefix = " " * vocabulary.adds_space

    def encode(text: str) -> list[int]:
        found = []
        for place, part in enumerate(splitter.split(text)):
            if place % 2:
                found.append(added[part])
            elif part:
                found += [by_place[n] for n in processor.encode(prefix + part.replace(BREAK, ""))]
        if -1 in found:
            raise ValueError("encode: the model's tokenizer has no token for a part of this text")
        return found

    return encode


def _model_proto(rows: Sequence[tuple[str, float, int]], has_bytes: bool) -> Iterator[bytes]:
    """SentencePiece's ModelProto, which is too simple to need the protobuf package."""
    for piece, score, kind in rows:
        spelling = _field(1, piece.encode("utf-8", "surrogateescape"))
        yield _field(1, spelling + struct.pack("<BfBB", 2 << 3 | 5, score, 3 << 3, kind))
    yield _field(2, _flag(3, 2) + _flag(35, has_bytes))  # trainer: model_type BPE, byte_fallback
    yield _field(3, _flag(3, 0) + _flag(4, 0))  # normalizer: no dummy prefix, and spaces are kept


def _field(number: int, data: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _flag(number: int, value: int) -> bytes:
    return _varint(number << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
