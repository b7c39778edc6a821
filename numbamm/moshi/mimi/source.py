"""Finding Mimi's weights and config, alone or among a language model's files."""

import posixpath

from ...io.choice import choose
from ...io.entries import Contents
from ...io.files import quoted
from ...io.folder import Source
from ...io.loading import read_stored
from ...io.settings import Settings
from ..companions import codec_pattern, named_file
from .config import Config, kyutai_config, transformers_config


def has_mimi(source: Source) -> bool:
    """Whether a language model's files hold a codec, or name one."""
    settings = source.settings("config.json")
    return bool(settings and settings.get("mimi_name")) or any(map(codec_pattern, source.names()))


def open_mimi(source: Source, name: str | None) -> tuple[Contents, Config]:
    folder = posixpath.dirname(name or "")
    settings = source.settings(posixpath.join(folder, "config.json"))
    config = _config(source, folder, settings)  # first, so that what we refuse isn't downloaded
    if name is None:
        source, name = _find_weights(source, settings)
    return read_stored(source, name), config


def _config(source: Source, folder: str, settings: Settings | None) -> Config:
    if settings is None:
        return Config()
    if settings.get("mimi_config_name") is not None:
        source, name = _required(source, folder, settings, "mimi_config_name")
        settings = source.settings(name) or settings
    if settings.get("model_type") == "mimi":
        return transformers_config(settings)
    return kyutai_config(settings) if "seanet" in settings.values else Config()


def _find_weights(source: Source, settings: Settings | None) -> tuple[Source, str]:
    if settings is not None and settings.get("mimi_name") is not None:
        return _required(source, "", settings, "mimi_name")
    patterns = filter(None, map(codec_pattern, sorted(source.names())))
    return source, choose(source, next(patterns, None))


def _required(source: Source, folder: str, settings: Settings, key: str) -> tuple[Source, str]:
    source, name = named_file(source, folder, settings, key)
    if not source.has(name):
        raise source.missing(f"the config's {key}, {quoted(name)}, is not in {source.label}")
    return source, name
