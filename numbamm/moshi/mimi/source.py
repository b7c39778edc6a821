"""Finding Mimi's weights and config, alone or among a language model's files."""

import os
import posixpath
from fnmatch import fnmatchcase
from pathlib import Path

from ...io.checkpoint import Checkpoint
from ...io.choice import choose
from ...io.dialects.settings import Settings
from ...io.files import quoted
from ...io.folder import Source
from ...io.loading import open_source, read_stored
from ..companions import named_file, read_config
from .config import Config, kyutai_config, transformers_config

_KYUTAI_NAMES = "tokenizer-*.safetensors", "mimi*.safetensors"


def open_mimi(
    where: str | os.PathLike[str], filename: str | None, revision: str | None
) -> tuple[Path, Checkpoint, Config]:
    if not isinstance(where, str | os.PathLike):
        raise TypeError(f"Mimi.load: expected a path or a hub id, got {type(where).__name__}")
    for keyword, value in ("filename", filename), ("revision", revision):
        if not isinstance(value, str | None):
            raise TypeError(f"Mimi.load: {keyword} must be a str, got {type(value).__name__}")
    source, name = open_source(where, revision)
    if filename is not None:
        if name is not None:
            raise ValueError(
                f"Mimi.load: filename is for a folder or a hub id, got {quoted(where)}"
            )
        name = choose(source, filename)
    folder = posixpath.dirname(name or "")
    settings = read_config(source, posixpath.join(folder, "config.json"))
    config = _config(source, folder, settings)  # first, so that what we refuse isn't downloaded
    if name is None:
        source, name = _find_weights(source, settings)
    path = source.fetch(name)
    return path, Checkpoint(read_stored(source, name, path)), config


def _config(source: Source, folder: str, settings: Settings | None) -> Config:
    if settings is None:
        return Config()
    if settings.get("mimi_config_name") is not None:
        source, name = _required(source, folder, settings, "mimi_config_name")
        settings = read_config(source, name) or settings
    if settings.get("model_type") == "mimi":
        return transformers_config(settings)
    return kyutai_config(settings) if "seanet" in settings.values else Config()


def _find_weights(source: Source, settings: Settings | None) -> tuple[Source, str]:
    if settings is not None and settings.get("mimi_name") is not None:
        return _required(source, "", settings, "mimi_name")
    for pattern in _KYUTAI_NAMES:
        if any(fnmatchcase(name, pattern) for name in source.names()):
            return source, choose(source, pattern)
    return source, choose(source, None)


def _required(source: Source, folder: str, settings: Settings, key: str) -> tuple[Source, str]:
    source, name = named_file(source, folder, settings, key)
    if not source.has(name):
        raise source.missing(f"the config's {key}, {quoted(name)}, is not in {source.label}")
    return source, name
