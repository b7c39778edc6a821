"""The disk cache of machine code.

A file is named by a hash of everything that its code depends on, so it can't be stale. It
appears by a rename and ends in a checksum, so races and crashes can't leave a bad one in use.
Numba's own cache misses edits to inlined functions, and its index can be corrupted by a race.
"""

import atexit
import contextlib
import hashlib
import os
import re
import shutil
import stat
import sys
import time
import uuid
from pathlib import Path

import llvmlite
import numba

_PACKAGE = Path(__file__).resolve().parent.parent
_CHECKSUM_BYTES = 32
_DAY = 24 * 3600
_UNUSED_DAYS = 30
_MODE = 0o755  # for folders: kernels are no secret, but only their owner may add any
_SYSTEM_FOLDER = Path("/var/cache/numbamm")
_used: set[Path] = set()  # the files that this process has read or written


def folder() -> Path | None:
    """Where the files go, or None if there is no such place."""
    if chosen := _chosen_folder():
        return chosen
    import platformdirs  # `make gpu-check` names a folder, and runs where this is absent

    with contextlib.suppress(KeyError, OSError, RuntimeError):  # a user with no home
        default = platformdirs.user_cache_path("numbamm", appauthor=False)
        if default.is_absolute():
            return default
    return None


def is_writable() -> bool:
    home = folder()
    return home is not None and _can_write(home)


def share() -> Path | None:
    """As root, copy the kernels in use to where every user looks for them, and say where.

    A folder that the environment names needs no copy, since other users can name it too.
    """
    system = _system_folder()
    if system is None or os.geteuid() or not _can_write(system):
        return None
    system.mkdir(_MODE, parents=True, exist_ok=True)
    system.chmod(_MODE)
    for path in _used.copy():
        if path.parent != system and path.exists():
            Path(shutil.copyfile(path, system / path.name)).chmod(_MODE & 0o666)
    return system


class Cache:
    """One backend's files. `target` is all that decides its code, other than names and sources."""

    def __init__(self, backend: str, suffix: str, target: object) -> None:
        self._parts = backend, "codegen", "formats"
        self._folder_to_prune: Path | None = None
        self._suffix, self._target = suffix, target
        self._sources = self._hash_sources()
        atexit.register(self.prune)  # by then, all that this process needs is marked as used

    def read(self, name: str) -> bytes | None:
        path, system = self._path(name), _system_folder()
        if path is None:
            return None
        self._folder_to_prune = path.parent
        return _read(path) or (_read(system / path.name) if system else None)

    def write(self, name: str, code: bytes) -> None:
        """Save code if that can be done; a process without a cache only starts more slowly."""
        path = self._path(name)
        if path is None or self._hash_sources() != self._sources:  # edited since their import
            return
        temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
        try:
            path.parent.mkdir(_MODE, parents=True, exist_ok=True)
            with open(temporary, "xb", opener=lambda p, f: os.open(p, f, _MODE & 0o666)) as file:
                file.write(code + _checksum(path, code))
            temporary.replace(path)
            _used.add(path)
        except OSError:
            pass
        finally:
            with contextlib.suppress(OSError):
                temporary.unlink()

    def prune(self) -> None:
        """Delete the kernels that nobody has used for a month, and no file of any other kind."""
        if self._folder_to_prune is None:
            return
        ours = re.compile(rf"\w*[0-9a-f]{{32}}{re.escape(self._suffix)}(\.[0-9a-f]{{32}}\.tmp)?")
        oldest = time.time() - _UNUSED_DAYS * _DAY
        with contextlib.suppress(OSError), os.scandir(self._folder_to_prune) as files:
            for file in files:
                with contextlib.suppress(OSError):
                    if ours.fullmatch(file.name) and file.stat().st_mtime < oldest:
                        os.unlink(file)

    def _path(self, name: str) -> Path | None:
        home = folder() or _system_folder()
        if home is None or self._sources is None:
            return None
        tools = sys.version_info[:2], numba.__version__, llvmlite.__version__
        key = hashlib.sha256(repr((name, self._sources, tools, self._target)).encode())
        readable = "".join(letter if letter.isalnum() else "_" for letter in name)[:80]
        return home / f"{readable}{key.hexdigest()[:32]}{self._suffix}"

    def _hash_sources(self) -> str | None:
        """A hash of all that a kernel can inline; None where the package isn't plain files."""
        digest = hashlib.sha256()
        try:
            paths = sorted(path for part in self._parts for path in (_PACKAGE / part).rglob("*.py"))
            for path in *paths, _PACKAGE / "_integers.py":
                digest.update(hashlib.sha256(path.read_bytes()).digest())
        except OSError:
            return None
        return digest.hexdigest() if paths else None


def _can_write(home: Path) -> bool:
    nearest = next(path for path in (home, *home.absolute().parents) if os.path.exists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)


def _chosen_folder() -> Path | None:
    if chosen := os.environ.get("NUMBAMM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(numba.config.CACHE_DIR, "numbamm") if numba.config.CACHE_DIR else None


def _system_folder() -> Path | None:
    return _SYSTEM_FOLDER if os.name == "posix" and not _chosen_folder() else None


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            status, content = os.fstat(file.fileno()), file.read()
        if _may_be_planted(path, status):
            return None
    except OSError:
        return None
    code, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if checksum != _checksum(path, code):
        return None
    if status.st_mtime < time.time() - _DAY:  # a file's time is that of its last use
        with contextlib.suppress(OSError):
            os.utime(path)
    _used.add(path)
    return code


def _may_be_planted(path: Path, status: os.stat_result) -> bool:
    """Whether this is a stranger's file in a folder that anyone can write to, such as /tmp."""
    is_strangers = os.name == "posix" and status.st_uid not in (0, os.geteuid())
    return is_strangers and bool(path.parent.stat().st_mode & stat.S_IWOTH)


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
