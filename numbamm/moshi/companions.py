"""The files that come with a model: its config, and those that the config names."""

import os
import posixpath
import re
from fnmatch import fnmatchcase

from ..io.choice import choose
from ..io.dialects.settings import Settings
from ..io.files import quoted, read_json
from ..io.folder import Source, stays_inside
from ..io.loading import open_source

_HUB_FILE = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)/(.+)", re.ASCII)
_CODEC_NAMES = "tokenizer-*.safetensors", "mimi*.safetensors"


def open_files(
    call: str, where: str | os.PathLike[str], filename: str | None, revision: str | None
) -> tuple[Source, str | None]:
    """Where a model's files are and, if the arguments choose them, the name of its weights."""
    if not isinstance(where, str | os.PathLike):
        raise TypeError(f"{call}: expected a path or a hub id, got {type(where).__name__}")
    for keyword, value in ("filename", filename), ("revision", revision):
        if not isinstance(value, str | None):
            raise TypeError(f"{call}: {keyword} must be a str, got {type(value).__name__}")
    source, name = open_source(where, revision)
    if name is not None and filename is not None:
        raise ValueError(f"{call}: filename is for a folder or a hub id, got {quoted(where)}")
    return source, name if filename is None else choose(source, filename)


def codec_pattern(name: str) -> str | None:
    """Which of Kyutai's names for a codec this is, if any."""
    return next((pattern for pattern in _CODEC_NAMES if fnmatchcase(name, pattern)), None)


def read_config(source: Source, name: str) -> Settings | None:
    if not source.has(name):
        return None
    path = source.fetch(name)
    return Settings(path, read_json(path))


def named_file(source: Source, folder: str, config: Settings, key: str) -> tuple[Source, str]:
    """A file that the config in `folder` names: one beside it, or one of another repository."""
    given = config.get(key)
    hub = _HUB_FILE.fullmatch(given) if isinstance(given, str) else None
    name = hub[2] if hub else given
    if not isinstance(name, str) or not stays_inside(name) or "://" in name:
        raise config.refusal(f"{key} must be a file of the model or an hf:// path: {quoted(given)}")
    beside = posixpath.join(folder, name)
    if hub and not source.has(beside):
        return open_source(hub[1], "main")[0], name
    return source, beside
