"""A language model as it lies in its files. Only headers and configs are read."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ..io.checkpoint import Checkpoint, entries_of
from ..io.entries import Entry
from ..io.files import quoted
from ..io.folder import Source
from ..io.loading import read_model
from ..io.reader import TensorReader
from ..io.settings import Settings
from .config import describe_config, text_config, with_defaults
from .description import Description
from .encoders import TableEncoder
from .metadata import describe_metadata, plain_settings
from .tensors import EMBEDDING, ROPE_DIVISORS, checked_tensors, from_transformers
from .tokenizer import Tokenizer
from .tokenizer_files import TOKENIZER_FILES, TokenizerFiles
from .vocabulary import Rules, Vocabulary, read_vocabulary


@dataclass(frozen=True)
class StoredModel:
    path: Path  # of the weights
    description: Description
    tensors: dict[str, Entry]  # by GGUF's names, in the order of their use
    interleaved: bool  # RoPE pairs neighbouring rows of Q and K; if not, the halves of a head
    has_tokenizer: bool
    tokenizer: Callable[[], Tokenizer]
    gguf_vocabulary: Callable[[], tuple[Vocabulary, Rules]]


def open_model(source: Source, name: str) -> StoredModel:
    """The model whose weights are in the file `name`, as `locate` gives the two."""
    # The config comes first, so that a model that we refuse is never downloaded.
    config = find_config(source, name)
    if config is not None:
        return _from_folder(source, name, config)
    checkpoint = read_model(source, name)
    if "general.architecture" not in checkpoint.metadata:
        raise Settings(source.fetch(name), {}).refusal(
            "a language model needs a config.json beside it, or GGUF's general.architecture"
        )
    return _from_gguf(source.fetch(name), checkpoint)


def find_config(source: Source, name: str) -> Settings | None:
    is_safetensors = name.lower().endswith((".safetensors", ".json"))
    return source.settings(_sibling(name, "config.json")) if is_safetensors else None


def _sibling(name: str, wanted: str) -> str:
    return posixpath.join(posixpath.dirname(name), wanted)


def _beside(source: Source, name: str, wanted: str) -> Path | None:
    sibling = _sibling(name, wanted)
    return source.fetch(sibling) if source.has(sibling) else None


def _from_folder(source: Source, name: str, given: Settings) -> StoredModel:
    description = describe_config(given)
    config = with_defaults(given, description.family)
    stored = entries_of(read_model(source, name))
    tensors = from_transformers(description, stored, config)

    @cache
    def files() -> TokenizerFiles:
        # Beside a vision model, the special tokens may be named at either level.
        both = Settings(given.path, {**text_config(given).values, **given.values})
        return TokenizerFiles(partial(_beside, source, name), both, description.vocabulary)

    return StoredModel(
        source.fetch(name),
        description,
        tensors,
        interleaved=False,
        has_tokenizer=any(source.has(_sibling(name, file)) for file in TOKENIZER_FILES),
        tokenizer=lambda: Tokenizer(files().vocabulary, files().encoder()),
        gguf_vocabulary=lambda: (files().vocabulary, files().gguf_rules()),
    )


def _from_gguf(path: Path, checkpoint: Checkpoint) -> StoredModel:
    metadata, tensors = plain_settings(path, checkpoint.metadata), entries_of(checkpoint)
    divisors = tensors.pop(ROPE_DIVISORS)() if ROPE_DIVISORS in tensors else None
    rows = tensors[EMBEDDING].shape[:1] if EMBEDDING in tensors else ()
    description = describe_metadata(metadata, sum(rows), divisors)

    def vocabulary() -> tuple[Vocabulary, Rules]:
        found, rules = read_vocabulary(metadata)
        if len(found.pieces) != description.vocabulary:
            raise metadata.refusal(
                f"there are {len(found.pieces)} tokens, and {quoted(EMBEDDING)} has"
                f" {description.vocabulary} rows"
            )
        return found, rules

    def tokenizer() -> Tokenizer:
        found, rules = vocabulary()
        return Tokenizer(found, TableEncoder(found, rules))

    tensors = checked_tensors(description, TensorReader(path, tensors))
    interleaved = description.family.interleaved_in_gguf
    has_tokenizer = str(metadata.get("tokenizer.ggml.model", "none")) not in ("none", "no_vocab")
    return StoredModel(
        path, description, tensors, interleaved, has_tokenizer, tokenizer, vocabulary
    )
