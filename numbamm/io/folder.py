"""Where a model's files come from, and the local case of that."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from .files import printable, quoted, refusal
from .settings import Settings


class Source(ABC):
    """Files, named by their relative paths with forward slashes."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.shards: list[Path] = []  # all that `fetch_shards` has given

    @abstractmethod
    def names(self) -> list[str]:
        """The files to choose from."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def fetch(self, name: str) -> Path:
        """The local path of a file."""

    def missing(self, problem: str) -> OSError:
        """The error to raise for a file that is not here."""
        return FileNotFoundError(f"load: {problem}")

    def fetch_shards(self, listed_by: str, names: Sequence[str]) -> list[Path]:
        """The local paths of files that another file names, once all are known to exist."""
        for name in names:
            if not self.has(name):
                raise self.missing(
                    f"{quoted(listed_by)} needs {quoted(name)}, which is not in {self.label}"
                )
        paths = [self.fetch(name) for name in names]
        self.shards += paths
        return paths

    def settings(self, name: str) -> Settings | None:
        """A JSON file, if it is here."""
        return Settings.read(self.fetch(name)) if self.has(name) else None


def stays_inside(name: str) -> bool:
    """Whether a relative path stays within its folder, by the rules of any system."""
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


class Folder(Source):
    """A local folder."""

    def __init__(self, root: Path) -> None:
        super().__init__(printable(root))
        self.root = root

    def names(self) -> list[str]:
        # Repositories keep each quantization in a subfolder. Going deeper could walk a whole disk.
        paths = [*self.root.glob("*"), *self.root.glob("[!.]*/*")]
        return [name for p in paths if self.has(name := p.relative_to(self.root).as_posix())]

    def has(self, name: str) -> bool:
        return os.path.isfile(self.root / name)  # Path.is_file raises for some bad names

    def fetch(self, name: str) -> Path:
        return self.root / name

    def fetch_shards(self, listed_by: str, names: Sequence[str]) -> list[Path]:
        first, paths = self.root / listed_by, super().fetch_shards(listed_by, names)
        # If the first file is itself a link, the model's folder is also where that leads.
        folders = self.root.resolve(), first.resolve().parent
        for name in names:
            target = (self.root / name).resolve()
            if not any(map(target.is_relative_to, folders)) and not is_hub_blob(target):
                raise refusal(first, f"the shard {quoted(name)} links out of the model's folder")
        return paths


def is_hub_blob(path: Path) -> bool:
    """The hub cache links each file to `blobs` in its repository, or at the top of the cache."""
    return any(
        folder.name == "blobs"
        and ((folder.parent / "snapshots").is_dir() or any(folder.parent.glob("models--*")))
        for folder in path.parents
    )
