"""Where a model's files come from, and the local case of that."""

import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Protocol

from .files import printable, quoted, refusal


class Source(Protocol):
    """Files, named by their relative paths with forward slashes."""

    label: str
    shards: list[Path]  # all that `fetch_shards` has given

    def names(self) -> list[str]:
        """The files to choose from."""

    def has(self, name: str) -> bool: ...

    def missing(self, problem: str) -> OSError:
        """The error to raise for a file that is not here."""

    def fetch(self, name: str) -> Path:
        """The local path of a file that the user chose."""

    def fetch_shards(self, listed_by: str, names: Sequence[str]) -> list[Path]:
        """The local paths of files that another file names, once all are known to exist."""


def stays_inside(name: str) -> bool:
    """Whether a relative path stays within its folder, by the rules of any system."""
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def require(source: Source, listed_by: str, names: Sequence[str]) -> None:
    for name in names:
        if not source.has(name):
            raise source.missing(
                f"{quoted(listed_by)} needs {quoted(name)}, which is not in {source.label}"
            )


class Folder:
    """A local folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.label = printable(root)
        self.shards: list[Path] = []

    def names(self) -> list[str]:
        # Repositories keep each quantization in a subfolder. Going deeper could walk a whole disk.
        paths = [*self.root.glob("*"), *self.root.glob("[!.]*/*")]
        return [name for p in paths if self.has(name := p.relative_to(self.root).as_posix())]

    def has(self, name: str) -> bool:
        return os.path.isfile(self.root / name)  # Path.is_file raises for some bad names

    def missing(self, problem: str) -> OSError:
        return FileNotFoundError(f"load: {problem}")

    def fetch(self, name: str) -> Path:
        return self.root / name

    def fetch_shards(self, listed_by: str, names: Sequence[str]) -> list[Path]:
        require(self, listed_by, names)
        first = self.root / listed_by
        # If the first file is itself a link, the model's folder is also where that leads.
        folders = self.root.resolve(), first.resolve().parent
        for name in names:
            target = (self.root / name).resolve()
            if not any(map(target.is_relative_to, folders)) and not is_hub_blob(target):
                raise refusal(first, f"the shard {quoted(name)} links out of the model's folder")
        paths = [self.root / name for name in names]
        self.shards += paths
        return paths


def is_hub_blob(path: Path) -> bool:
    """The hub cache links each file to `blobs` in its repository, or at the top of the cache."""
    return any(
        folder.name == "blobs"
        and ((folder.parent / "snapshots").is_dir() or any(folder.parent.glob("models--*")))
        for folder in path.parents
    )
