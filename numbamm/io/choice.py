"""Which file of a folder or a repository is the model."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from posixpath import dirname

from .files import quoted
from .folder import Source, stays_inside
from .gguf import part_name
from .shards import INDEX_SUFFIX

SUFFIXES = (".gguf", ".safetensors", INDEX_SUFFIX)
_STANDARD_NAMES = ("model.safetensors", f"model{INDEX_SUFFIX}")
_MAX_LISTED = 40


def choose(source: Source, filename: str | None) -> str:
    """The name of the file to open first. It never guesses between models."""
    if filename is not None and not stays_inside(filename):
        raise ValueError(f"load: filename must be a path within the model, got {quoted(filename)}")
    for name in _STANDARD_NAMES if filename is None else (filename,):
        if source.has(name):
            return name
    files = [name for name in source.names() if _is_weights(name)]
    if not files:
        raise source.missing(f"{source.label} has no .safetensors or .gguf file")
    pattern = (filename or "*").lower()
    models = _models([name for name in files if fnmatchcase(name.lower(), pattern)])
    if not models:
        raise source.missing(
            f"nothing in {source.label} matches {quoted(filename)}; it has {_list(_models(files))}"
        )
    if len(models) > 1:
        raise ValueError(
            f"load: {source.label} has several models; choose one with filename= (or --filename),"
            f" by its name or a pattern: {_list(models)}"
        )
    return models[0]


def _is_weights(name: str) -> bool:
    is_hidden = any(part.startswith(".") for part in name.split("/"))  # macOS leaves ._* twins
    return name.lower().endswith(SUFFIXES) and stays_inside(name) and not is_hidden


def _models(files: Collection[str]) -> list[str]:
    """One name for each model: an index stands for the shards beside it, a part for the rest."""
    indexed = {dirname(name) for name in files if name.lower().endswith(INDEX_SUFFIX)}
    by_first_part: dict[str, str] = {}
    for name in sorted(files):
        if not (name.lower().endswith(".safetensors") and dirname(name) in indexed):
            by_first_part.setdefault(part_name(name, 0), name)
    return list(by_first_part.values())


def _list(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(quoted, names[:_MAX_LISTED])) + more
