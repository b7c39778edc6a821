"""Text to tokens, by the `tokenizers` and `sentencepiece` packages.

An encoder gives each special token that the text spells, unless `BREAK` stands within the spelling.
It adds no token of its own. The packages are imported on first use, as a model needs only one.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError
from ..io.files import printable
from .vocabulary import PRE_TOKENIZERS, BytePairs, Kind, Rules, Vocabulary

if TYPE_CHECKING:
    import tokenizers

Encoder = Callable[[str], list[int]]
BREAK = "\ufdd0\ufdef"  # two of the noncharacters that Unicode leaves to programs
ADDED = Kind.CONTROL, Kind.USER_DEFINED, Kind.UNKNOWN  # found in the text before all else


def encoder_for(vocabulary: Vocabulary, rules: Rules) -> Encoder:
    try:
        if isinstance(rules, BytePairs):
            return pipeline_encoder(_byte_pairs(vocabulary, rules), vocabulary)
        return _sentencepiece(vocabulary, rules)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # `tokenizers` raises no narrower class
        raise FormatError(f"load: the model's tokenizer is damaged: {printable(error)}") from None


def pipeline_encoder(pipeline: "tokenizers.Tokenizer", vocabulary: Vocabulary) -> Encoder:
    """This takes the pipeline over."""
    from tokenizers import AddedToken, normalizers

    # Special tokens are found before the text is normalised, which is when BREAK goes.
    known = pipeline.get_added_tokens_decoder()
    unknown = [
        AddedToken(vocabulary.pieces[token], normalized=False)
        for token in vocabulary.of_kind(*ADDED)
        if token not in known
        or (known[token].normalized and vocabulary.kinds[token] == Kind.CONTROL)
    ]
    pipeline.add_tokens(unknown)
    steps = [normalizers.Replace(BREAK, ""), pipeline.normalizer]
    pipeline.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    pipeline.no_truncation()
    pipeline.no_padding()
    return lambda text: pipeline.encode(text, add_special_tokens=False).ids


def _byte_pairs(vocabulary: Vocabulary, rules: BytePairs) -> "tokenizers.Tokenizer":
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    patterns, whole_words, _ = PRE_TOKENIZERS[rules.pre_tokenizer]
    tokens = dict(zip(vocabulary.pieces, range(len(vocabulary.pieces)), strict=True))
    merges: Any = [tuple(merge.split(" ")) for merge in rules.merges]
    pipeline = Tokenizer(models.BPE(tokens, merges, ignore_merges=whole_words))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return pipeline


def _sentencepiece(vocabulary: Vocabulary, scores: NDArray[np.float32]) -> Encoder:
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(model_proto=b"".join(_model_proto(vocabulary, scores)))
    added = {vocabulary.pieces[token]: token for token in vocabulary.of_kind(*ADDED)}
    longest_first = sorted(filter(None, added), key=len, reverse=True)
    splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
    prefix = " " * vocabulary.adds_space

    def encode(text: str) -> list[int]:
        tokens = []
        for place, part in enumerate(splitter.split(text)):
            if place % 2:
                tokens.append(added[part])
            elif part:
                tokens += processor.encode(prefix + part.replace(BREAK, ""))
        if len(scores) in tokens:
            raise ValueError("encode: the model's tokenizer has no token for a part of this text")
        return tokens

    return encode


def _model_proto(vocabulary: Vocabulary, scores: NDArray[np.float32]) -> Iterator[bytes]:
    """SentencePiece's ModelProto, which is too simple to need the protobuf package."""
    has_bytes = len(vocabulary.of_kind(Kind.BYTE)) == 256
    merged = {Kind.NORMAL, Kind.BYTE} if has_bytes else {Kind.NORMAL}
    unknown = [*vocabulary.of_kind(Kind.UNKNOWN), len(scores)][0]  # there must be one
    seen = set()
    rows = zip(
        [*vocabulary.pieces, ""],
        [*scores.tolist(), 0],
        [*vocabulary.kinds.tolist(), 0],
        strict=True,
    )
    for token, (piece, score, kind) in enumerate(rows):
        if kind not in merged or not piece or piece in seen or "\0" in piece:
            # It holds the token's place, under a name that is unique and is never matched.
            piece, kind = f"{BREAK}{token}", Kind.UNKNOWN if token == unknown else Kind.CONTROL
        seen.add(piece)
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
