"""Finding a language model's config, weights and tokenizer among its files."""

import posixpath
from functools import partial

import numpy as np

from ..io.choice import choose
from ..io.dialects import rules_for
from ..io.entries import Entry
from ..io.files import quoted, refusal
from ..io.folder import Source
from ..io.loading import read_stored
from ..io.settings import Settings
from .architecture import Architecture
from .companions import codec_pattern, named_file
from .layouts import read_layout
from .stored import KEY, TOKENIZER, StoredModel, saved_config

_USUAL_WEIGHTS = (
    "model.safetensors",
    "model.q8.safetensors",
    "model.q4.safetensors",
    "model.q8.gguf",
)
_USUAL_TOKENIZER = "tokenizer_spm_32k_3.model"
_MAX_TOKENIZER_BYTES = 1 << 27


def open_model(source: Source, name: str | None) -> StoredModel:
    """The model whose weights are in the file `name`, or else the one that is found."""
    folder = posixpath.dirname(name or "")
    home, config = source, None
    if name is None:
        config = source.settings("config.json")
        if config:
            Architecture(config)  # so that a model that we refuse is never downloaded
        home, name = _find_weights(source, config)
    contents = read_stored(home, name)
    if KEY in contents.metadata:
        config = saved_config(contents)
    config = config or source.settings(posixpath.join(folder, "config.json"))
    architecture = Architecture(config or Settings(contents.path, {}))
    # A model of ours keeps its source's config, though its tensors are no longer in that dialect.
    has_dialect = KEY not in contents.metadata and architecture.config.get("quantization_config")
    dialect = rules_for(source, posixpath.join(folder, "config.json"))[0] if has_dialect else []
    entries = read_layout(contents, architecture, dialect)
    own = entries.pop(TOKENIZER, None)
    read_tokenizer = partial(_read_tokenizer, own, source, folder, architecture.config)
    hint = "" if config else "; with no config.json beside it, it is taken for Moshi 7B"
    return StoredModel(contents.path, architecture, entries, read_tokenizer, hint, home.shards)


def _find_weights(source: Source, config: Settings | None) -> tuple[Source, str]:
    if config and config.get("moshi_name") is not None:
        home, name = named_file(source, "", config, "moshi_name")
        if home.has(name):
            return home, name
    usual = [name for name in _USUAL_WEIGHTS if source.has(name)]
    others = [
        name
        for name in source.names()
        if name.endswith((".safetensors", ".gguf"))
        and not name.startswith(".")
        and not codec_pattern(name)
    ]
    found = usual or others
    if not found:
        raise source.missing(f"{source.label} has no language model in .safetensors or .gguf")
    return source, found[0] if len(found) == 1 else choose(source, None)


def _read_tokenizer(own: Entry | None, source: Source, folder: str, config: Settings) -> bytes:
    """The tensor that a saved model has for it, or else a file beside the weights."""
    if own:
        return np.asarray(own()).tobytes()
    name = posixpath.join(folder, _USUAL_TOKENIZER)
    if config.get("tokenizer_name") is not None:
        source, name = named_file(source, folder, config, "tokenizer_name")
    if not source.has(name):
        raise source.missing(f"the tokenizer {quoted(name)} is not in {source.label}")
    path = source.fetch(name)
    if path.stat().st_size > _MAX_TOKENIZER_BYTES:
        raise refusal(path, f"a tokenizer may have {_MAX_TOKENIZER_BYTES} bytes at most")
    return path.read_bytes()
