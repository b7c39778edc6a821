"""The files that come with a model: its config, and those that the config names."""

import posixpath
import re
from fnmatch import fnmatchcase

from ..io.files import quoted
from ..io.folder import Source, stays_inside
from ..io.loading import open_source
from ..io.settings import Settings

_HUB_FILE = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)/(.+)", re.ASCII)
_CODEC_NAMES = "tokenizer-*.safetensors", "mimi*.safetensors"


def codec_pattern(name: str) -> str | None:
    """Which of Kyutai's names for a codec this is, if any."""
    return next((pattern for pattern in _CODEC_NAMES if fnmatchcase(name, pattern)), None)


def named_file(source: Source, folder: str, config: Settings, key: str) -> tuple[Source, str]:
    """A file that the config in `folder` names: one beside it, or one of another repository."""
    given = config.get(key)
    hub = _HUB_FILE.fullmatch(given) if isinstance(given, str) else None
    name = hub[2] if hub else given
    if not isinstance(name, str) or not stays_inside(name) or "://" in name:
        raise config.refusal(f"{key} must be a file of the model or an hf:// path: {quoted(given)}")
    beside = posixpath.join(folder, name)
    if hub and not source.has(beside):
        return open_source("load", hub[1], None, "main")[0], name
    return source, beside
