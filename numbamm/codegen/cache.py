"""The disk cache of machine code.

A file is named by a hash of everything that its code depends on, so it can't be stale. It
appears by a rename and ends in a checksum, so races and crashes can't leave a bad one in use.
Numba's own cache misses edits to inlined functions, and its index can be corrupted by a race.
"""

import contextlib
import hashlib
import os
import sys
import uuid
from pathlib import Path

import llvmlite
import numba

_PACKAGE = Path(__file__).resolve().parent.parent
_CHECKSUM_BYTES = 32


def folder() -> Path | None:
    """Where the files go, or None if there is no such place."""
    if chosen := os.environ.get("NUMBAMM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR, "numbamm")
    import platformdirs  # `make gpu-check` names a folder, and runs where this is absent

    with contextlib.suppress(KeyError, OSError, RuntimeError):  # a user with no home
        default = platformdirs.user_cache_path("numbamm", appauthor=False)
        if default.is_absolute():
            return default
    return None


def is_writable() -> bool:
    home = folder()
    if home is None:
        return False
    nearest = next(path for path in (home, *home.absolute().parents) if os.path.exists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)


class Cache:
    """One backend's files. `target` is all that decides its code, other than names and sources."""

    def __init__(self, backend: str, suffix: str, target: object) -> None:
        self._parts = backend, "codegen", "formats"
        self._suffix, self._target = suffix, target
        self._sources = self._hash_sources()

    def read(self, name: str) -> bytes | None:
        path = self._path(name)
        if path is None:
            return None
        try:
            content = path.read_bytes()
        except OSError:
            return None
        code, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        return code if checksum == _checksum(path, code) else None

    def write(self, name: str, code: bytes) -> None:
        """Save code if that can be done; a process without a cache only starts more slowly."""
        path = self._path(name)
        if path is None or self._hash_sources() != self._sources:  # edited since their import
            return
        temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            temporary.write_bytes(code + _checksum(path, code))
            temporary.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                temporary.unlink()

    def _path(self, name: str) -> Path | None:
        home = folder()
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
            for path in paths:
                digest.update(hashlib.sha256(path.read_bytes()).digest())
        except OSError:
            return None
        return digest.hexdigest() if paths else None


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
