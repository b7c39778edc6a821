"""The files that come with a model: its config, and those that the config names."""

import posixpath
import re

from ..io.dialects.settings import Settings
from ..io.files import quoted, read_json
from ..io.folder import Source, stays_inside
from ..io.loading import open_source

_HUB_FILE = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)/(.+)", re.ASCII)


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
