"""Text to tokens and back, by SentencePiece."""

from .._errors import FormatError


class Tokenizer:
    def __init__(self, model: bytes) -> None:
        from sentencepiece import SentencePieceProcessor  # slow to import, and seldom needed

        self._pieces = SentencePieceProcessor()
        try:
            self._pieces.load_from_serialized_proto(model)
        except RuntimeError:
            raise FormatError("the model's tokenizer is not a SentencePiece model") from None

    def encode(self, text: str) -> list[int]:
        return list(self._pieces.encode(text.encode()))  # which refuses a lone surrogate

    def spelling(self, token: int) -> bytes:
        """UTF-8, perhaps only part of a character."""
        if token >= len(self._pieces):
            raise FormatError(f"the model's tokenizer has no token {token}; is it the right one?")
        if self._pieces.is_control(token):
            return b""
        piece: str = self._pieces.id_to_piece(token)
        if self._pieces.is_byte(token):
            return bytes.fromhex(piece[len("<0x") : -1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
