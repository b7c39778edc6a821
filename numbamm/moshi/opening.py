"""Finding a language model's config, weights and tokenizer among its files."""

import os
import posixpath
import re
from collections.abc import Callable
from functools import partial

import numpy as np

from ..io.choice import choose
from ..io.dialects.settings import Settings
from ..io.files import quoted, read_json, refusal
from ..io.folder import Source, stays_inside
from ..io.loading import open_source, read_stored
from .architecture import MOSHI_7B, Architecture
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
_HUB_FILE = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)/(.+)", re.ASCII)


def open_model(
    where: str | os.PathLike[str], filename: str | None, revision: str | None
) -> StoredModel:
    source, name = open_source(where, revision)
    if name is not None and filename is not None:
        raise ValueError(f"MoshiLm.load: filename is for a folder or a hub id, got {quoted(where)}")
    if filename is not None:
        name = choose(source, filename)
    beside = partial(posixpath.join, posixpath.dirname(name or ""))
    home, config = source, None
    if name is None:
        config = _read_config(source, "config.json")
        if config:
            Architecture(config)  # so that a model that we refuse is never downloaded
        home, name = _find_weights(source, config)
    path = home.fetch(name)
    contents = read_stored(home, name, path)
    if KEY in contents.metadata:
        config = saved_config(path, contents.metadata[KEY])
    config = config or _read_config(source, beside("config.json"))
    architecture = Architecture(config or Settings(path, MOSHI_7B))
    entries = read_layout(path, contents, architecture)
    if tokenizer := entries.pop(TOKENIZER, None):
        read_tokenizer = lambda: np.asarray(tokenizer()).tobytes()  # noqa: E731
    else:
        read_tokenizer = partial(_read_tokenizer, source, beside, architecture.config)
    hint = "" if config else "; with no config.json beside it, it is taken for Moshi 7B"
    return StoredModel(path, architecture, entries, read_tokenizer, hint)


def _read_config(source: Source, name: str) -> Settings | None:
    if not source.has(name):
        return None
    path = source.fetch(name)
    return Settings(path, read_json(path))


def _find_weights(source: Source, config: Settings | None) -> tuple[Source, str]:
    if config and config.get("moshi_name") is not None:
        home, name = _named_file(source, config, "moshi_name", str)
        if home.has(name):
            return home, name
    usual = [name for name in _USUAL_WEIGHTS if source.has(name)]
    others = [
        name
        for name in source.names()
        if name.endswith((".safetensors", ".gguf"))
        and not name.startswith(("mimi", "tokenizer", "."))
    ]
    found = usual or others
    return source, found[0] if len(found) == 1 else choose(source, None)


def _named_file(
    source: Source, config: Settings, key: str, beside: Callable[[str], str]
) -> tuple[Source, str]:
    """A file that the config names: its own, or one of another repository."""
    given = config.get(key)
    hub = _HUB_FILE.fullmatch(given) if isinstance(given, str) else None
    name = hub[2] if hub else given
    if not isinstance(name, str) or not stays_inside(name) or "://" in name:
        raise config.refusal(f"{key} must be a file of the model or an hf:// path: {quoted(given)}")
    if hub and not source.has(beside(name)):
        return open_source(hub[1], "main")[0], name
    return source, beside(name)


def _read_tokenizer(source: Source, beside: Callable[[str], str], config: Settings) -> bytes:
    name = beside(_USUAL_TOKENIZER)
    if config.get("tokenizer_name") is not None:
        source, name = _named_file(source, config, "tokenizer_name", beside)
    if not source.has(name):
        raise source.missing(f"the tokenizer {quoted(name)} is not in {source.label}")
    path = source.fetch(name)
    if path.stat().st_size > _MAX_TOKENIZER_BYTES:
        raise refusal(path, f"a tokenizer may have {_MAX_TOKENIZER_BYTES} bytes at most")
    return path.read_bytes()
