"""Text to tokens and back."""

import codecs
import re
from collections.abc import Iterable

from .encoders import BREAK, Encoder
from .vocabulary import BYTE_LETTERS, SPACE, Kind, Vocabulary

_BYTE_OF = {letter: bytes([byte]) for byte, letter in BYTE_LETTERS.items()}
_SPECIAL = Kind.CONTROL, Kind.UNKNOWN


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, encoder: Encoder) -> None:
        self.vocabulary, self._encoder = vocabulary, encoder
        self.end_tokens = vocabulary.end_tokens()
        self.start = [vocabulary.bos] if vocabulary.adds_bos and vocabulary.bos is not None else []

    def encode(self, text: str) -> list[int]:
        """The text's own tokens, special ones included, without `start`."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"encode: the text has a lone surrogate, {text[error.start]!a}, so it isn't Unicode"
            ) from None
        tokens = self._encoder(text)
        if (largest := max(tokens, default=0)) >= len(self.vocabulary.pieces):
            raise ValueError(f"encode: the tokenizer gives token {largest}, which the model lacks")
        return tokens

    def escape(self, text: str) -> str:
        """Text that `encode` finds no special token in, whatever comes to follow it."""
        pieces = self.vocabulary.pieces
        special = [pieces[token] for token in self.vocabulary.of_kind(*_SPECIAL) if pieces[token]]
        initials = "".join(map(re.escape, {spelling[0] for spelling in special}))
        spellings, longest = tuple(special), max(map(len, special), default=0)
        end = len(text.rstrip())  # a template may trim it

        def broken(initial: re.Match[str]) -> str:
            rest = text[initial.start() : min(initial.start() + longest, end)]
            is_cut_off = len(rest) < longest and any(s.startswith(rest) for s in spellings)
            return initial[0] + BREAK * (is_cut_off or text.startswith(spellings, initial.start()))

        return re.sub(f"[{initials}]", broken, text) if special else text

    def spelling(self, token: int, special: bool) -> bytes:
        """UTF-8, perhaps only part of a character."""
        piece, kind = self.vocabulary.pieces[token], int(self.vocabulary.kinds[token])
        if kind == Kind.UNUSED or (kind in _SPECIAL and not special):
            return b""
        if kind == Kind.BYTE:
            return bytes.fromhex(piece.removeprefix("<0x").removesuffix(">"))
        if kind == Kind.NORMAL and self.vocabulary.is_byte_level:
            return b"".join(_BYTE_OF.get(letter) or letter.encode() for letter in piece)
        return (piece.replace(SPACE, " ") if kind == Kind.NORMAL else piece).encode(
            "utf-8", "surrogateescape"
        )


class TextStream:
    """Tokens to text as they come. The bytes of an unfinished character are held back."""

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool, special: bool = False) -> None:
        self._tokenizer, self._special = tokenizer, special
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = starts_text and tokenizer.vocabulary.adds_space

    def add(self, tokens: Iterable[int]) -> str:
        data = b"".join(self._tokenizer.spelling(token, self._special) for token in tokens)
        if data and self._drops_space:  # the one that encoding puts before a text
            data, self._drops_space = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def finish(self) -> str:
        """U+FFFD if the last character is unfinished."""
        return self._decoder.decode(b"", final=True)
