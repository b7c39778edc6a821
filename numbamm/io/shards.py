"""A safetensors model in several files, and the index that says which tensor is in which."""

import posixpath
import re
from pathlib import Path

from .entries import Contents
from .files import quoted, refusal
from .folder import Source, stays_inside
from .safetensors import read_safetensors
from .settings import Settings

INDEX_SUFFIX = ".safetensors.index.json"


def read_index(source: Source, name: str, path: Path) -> Contents:
    """The tensors that the index `name`, which is at `path`, lists."""
    file_of = _weight_map(name, path)
    listed = sorted(set(file_of.values()))
    # While any of the index's own shards is there, the rest may only be waiting for a download.
    newer = None if any(map(source.has, listed)) else _newer_shards(source, name)
    files = newer or listed
    shards = dict(zip(files, map(read_safetensors, source.fetch_shards(name, files)), strict=True))
    if newer:
        file_of = {tensor: file for file, shard in shards.items() for tensor in shard.tensors}
        if len(file_of) != sum(len(shard.tensors) for shard in shards.values()):
            raise refusal(path, "its shards are gone, and those beside it repeat a tensor")
    whole = Contents(path, {}, {})
    for tensor, file in file_of.items():
        if tensor not in shards[file].tensors:
            raise refusal(path, f"{quoted(tensor)} is not in its shard, {quoted(file)}")
        whole.tensors[tensor] = shards[file].tensors[tensor]
    for shard in shards.values():
        for key, value in shard.metadata.items():
            whole.metadata.setdefault(key, value)
    return whole


def _weight_map(name: str, path: Path) -> dict[str, str]:
    """Each tensor's file, as the source names it."""
    files = Settings.read(path).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise refusal(path, "an index needs a 'weight_map' from tensor names to file names")
    for file in dict.fromkeys(files.values()):
        if not stays_inside(file):
            raise refusal(path, f"the shard {quoted(file)} is not a path within the model's folder")
    folder = posixpath.dirname(name)
    return {key: posixpath.normpath(posixpath.join(folder, file)) for key, file in files.items()}


def _newer_shards(source: Source, name: str) -> list[str] | None:
    """The one whole set of shards beside an index that a converter copied from its input."""
    stem = re.escape(posixpath.normpath(name).removesuffix(INDEX_SUFFIX))
    pattern = re.compile(stem + r"-(\d{5})-of-(\d{5,6})\.safetensors", re.ASCII)
    sets: dict[int, dict[int, str]] = {}
    for match in filter(None, map(pattern.fullmatch, source.names())):
        sets.setdefault(int(match[2]), {})[int(match[1])] = match[0]
    whole = [
        sorted(files.values())
        for count, files in sets.items()
        if (len(files), min(files), max(files)) == (count, 1, count)
    ]
    return whole[0] if len(whole) == 1 else None
