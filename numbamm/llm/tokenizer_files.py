"""The tokenizer of a Hugging Face folder: tokenizer.json or tokenizer.model, and their configs."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..io.files import printable, quoted, refusal
from ..io.settings import Settings
from ..io.text import read_text
from .encoders import Encoder, TableEncoder, pipeline_encoder
from .vocabulary import (
    DIGIT,
    GPT2_WORDS,
    LOOKS_SPECIAL,
    PRE_TOKENIZERS,
    SPACE,
    BytePairs,
    Kind,
    Rules,
    Vocabulary,
)

TOKENIZER_FILES = "tokenizer.json", "tokenizer.model"
Finder = Callable[[str], Path | None]  # a file of the model, by its name
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


class TokenizerFiles:
    """`size` is the model's vocabulary, which may be padded beyond the tokenizer's."""

    def __init__(self, find: Finder, config: Settings, size: int) -> None:
        self._find, self._config, self._size = find, config, size
        self._settings = self._json("tokenizer_config.json")
        self._pieces = [f"[PAD{token}]" for token in range(size)]
        self._kinds = np.full(size, Kind.UNUSED, np.int32)
        self._scores = np.zeros(size, np.float32)
        self._pipeline: Any = None
        if path := find("tokenizer.json"):
            self.vocabulary = self._read_pipeline(path)
        elif path := find("tokenizer.model"):
            self.vocabulary = self._read_sentencepiece(path)
        else:
            raise config.refusal("the model has no tokenizer.json or tokenizer.model beside it")
        self._path = path

    def encoder(self) -> Encoder:
        if self._pipeline is None:
            return TableEncoder(self.vocabulary, self._scores)
        return pipeline_encoder(self._pipeline, self.vocabulary)

    def gguf_rules(self) -> Rules:
        """The same tokenizer in the terms that GGUF has."""
        if self._pipeline is None:
            return self._scores
        stored = dict(Settings.read(self._path).values)
        model = stored["model"]
        if model.get("type", "BPE") != "BPE":
            raise refusal(self._path, f"GGUF has no tokenizer of type {quoted(model['type'])}")
        pairs = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
        if not self.vocabulary.is_byte_level:
            return self._scores_of(pairs, model["vocab"])
        # llama.cpp leaves out NFC, which changes only text that is not in that form already.
        steps = [s for s in _steps(stored, "normalizer", "normalizers") if s["type"] != "NFC"]
        steps += _steps(stored, "pre_tokenizer", "pretokenizers")
        patterns = tuple(pattern for step in steps for pattern in _patterns(step))
        names = [name for name, known in PRE_TOKENIZERS.items() if known.patterns == patterns]
        if not names:
            raise refusal(
                self._path, f"no pre-tokenizer of GGUF's is known to be {quoted(patterns)}"
            )
        whole_words = bool(model.get("ignore_merges"))
        name = min(names, key=lambda name: PRE_TOKENIZERS[name].whole_words != whole_words)
        return BytePairs(name, [" ".join(pair) for pair in pairs])

    def _scores_of(self, pairs: list[list[str]], tokens: dict[str, int]) -> NDArray[np.float32]:
        """SentencePiece merges first whatever gives the piece with the highest score."""
        scores = np.full(self._size, -len(pairs), np.float32)
        for rank in reversed(range(len(pairs))):
            if (token := tokens["".join(pairs[rank])]) < self._size:
                scores[token] = -rank
        return scores

    def _read_pipeline(self, path: Path) -> Vocabulary:
        from tokenizers import Tokenizer

        try:
            self._pipeline = pipeline = Tokenizer.from_str(read_text(path))
        except Exception as error:  # it raises no narrower class
            raise refusal(path, f"not a tokenizer: {printable(error)}") from None
        pipeline.no_truncation()
        pipeline.no_padding()
        decoder = json.loads(pipeline.decoder.__getstate__()) if pipeline.decoder else None
        steps = {step["type"] for step in _steps({"decoder": decoder}, "decoder", "decoders")}
        if not steps & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise refusal(path, f"the decoder {quoted(sorted(steps))} is not supported")
        is_byte_level = "ByteLevel" in steps

        pieces = {t: p for p, t in pipeline.get_vocab(False).items() if t < self._size}
        for token, piece in pieces.items():
            self._pieces[token] = piece
        self._kinds[list(pieces)] = Kind.NORMAL
        for token, added in pipeline.get_added_tokens_decoder().items():
            self._add(token, added.content, added.special)
        if not is_byte_level:
            self._kinds[[t for t, p in pieces.items() if _BYTE_PIECE.fullmatch(p)]] = Kind.BYTE
            unknown = pipeline.token_to_id(getattr(pipeline.model, "unk_token", None) or "")
            if unknown in pieces:
                self._kinds[unknown] = Kind.UNKNOWN

        framed, bare = pipeline.encode("a"), pipeline.encode("a", add_special_tokens=False)
        adds_space = not is_byte_level and "".join(bare.tokens).startswith(SPACE)
        first = framed.ids[0] if framed.special_tokens_mask[:1] == [1] else None
        return self._vocabulary(is_byte_level, adds_space, first is not None, first)

    def _read_sentencepiece(self, path: Path) -> Vocabulary:
        from sentencepiece import SentencePieceProcessor

        try:
            model = SentencePieceProcessor(model_proto=path.read_bytes())
        except RuntimeError:
            raise refusal(path, "not a SentencePiece model") from None
        tokens = list(range(min(len(model), self._size)))
        self._pieces[: len(tokens)] = model.id_to_piece(tokens)
        self._scores[tokens], self._kinds[tokens] = model.get_score(tokens), Kind.NORMAL
        for piece, token in self._json("added_tokens.json").values.items():  # the older place
            if type(token) is int and token >= 0:
                self._add(token, piece, is_special=False)
        added = self._settings.section("added_tokens_decoder")
        for key in filter(str.isdecimal, added.values):
            entry = added.section(key)
            self._add(int(key), str(entry.get("content")), bool(entry.get("special")))
        for kind in Kind.CONTROL, Kind.UNKNOWN, Kind.BYTE:
            self._kinds[np.flatnonzero(getattr(model, f"is_{kind.name.lower()}")(tokens))] = kind
        adds_space = "".join(model.encode("a", out_type=str)).startswith(SPACE)
        return self._vocabulary(False, adds_space, self._settings.get("add_bos_token", True), None)

    def _add(self, token: int, piece: str, is_special: bool) -> None:
        if token < self._size:
            is_special = is_special or bool(LOOKS_SPECIAL.fullmatch(piece))
            self._pieces[token] = piece if is_special else piece.replace(SPACE, " ")
            self._kinds[token] = Kind.CONTROL if is_special else Kind.USER_DEFINED

    def _vocabulary(
        self, is_byte_level: bool, adds_space: bool, adds_bos: bool, first: int | None
    ) -> Vocabulary:
        """`first` is the token that the tokenizer was seen to put before a text."""
        starts = [first] if first is not None and first < self._size else self._named("bos")
        return Vocabulary(
            pieces=self._pieces,
            kinds=self._kinds,
            is_byte_level=is_byte_level,
            bos=starts[0] if starts else None,
            ends=tuple(self._named("eos")),
            adds_bos=bool(adds_bos and starts),
            adds_space=adds_space,
            chat_template=self._chat_template(),
        )

    def _named(self, role: str) -> list[int]:
        """The tokens that any config gives a role, the tokenizer's own first."""
        piece = self._settings.get(f"{role}_token")
        piece = piece.get("content") if isinstance(piece, dict) else piece
        tokens = [self._pieces.index(piece)] if piece in self._pieces else []
        for config in self._json("generation_config.json"), self._config:
            ids = config.get(f"{role}_token_id", [])
            tokens += ids if isinstance(ids, list) else [ids]
        return [*dict.fromkeys(t for t in tokens if type(t) is int and 0 <= t < self._size)]

    def _chat_template(self) -> str | None:
        if path := self._find("chat_template.jinja"):
            return read_text(path)
        template = self._settings.get("chat_template")
        template = template or self._json("chat_template.json").get("chat_template")
        if isinstance(template, list):  # several, by name
            named = (t for t in template if isinstance(t, dict) and t.get("name") == "default")
            template = next(named, {}).get("template")
        return template if isinstance(template, str) else None

    def _json(self, name: str) -> Settings:
        path = self._find(name)
        return Settings.read(path) if path else Settings(self._config.path, {})


def _steps(stored: dict[str, Any], stage: str, members: str) -> list[dict[str, Any]]:
    """The steps of one stage of a pipeline, which may be none, one or a sequence."""
    step = stored.get(stage)
    if step is None:
        return []
    return list(step[members]) if step["type"] == "Sequence" else [step]


def _patterns(step: dict[str, Any]) -> list[str]:
    """The patterns that a step cuts by. One that does anything else stands for itself."""
    match step:
        case {
            "type": "Split",
            "pattern": {"Regex": regex},
            "behavior": "Isolated",
            "invert": False,
        }:
            return [regex]
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2_WORDS] if step.get("use_regex", True) else []
    return [json.dumps(step)]
