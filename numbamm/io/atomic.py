"""Replacing a file all at once, or not at all."""

import contextlib
import errno
import os
import re
import signal
import stat
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from .files import quoted
from .folder import is_hub_blob

_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")
_FATAL_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP", "SIGQUIT")]
_drafts: dict[Path, int] = {}  # the files being written, each with its writer's process id


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block succeeds.

    The old file is never written to, so maps of it stay valid.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        _check_not_cached(path, target)
        exists = _check_replaceable(target)
        with _removed_if_killed(draft):
            with draft.open("x+b") as file:
                if exists:
                    _copy_permissions(target, draft)
                yield file
                file.flush()
                _sync(file.fileno())
            os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    _sync_folder(target.parent)


def check_output(path: Path, inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Raise now what `replacing` would on opening, or if `path` is one of `inputs` by any name."""

    class RehearsalError(Exception):
        pass

    for source in inputs:
        if path.exists() and os.path.exists(source) and path.samefile(source):
            raise ValueError(
                f"writing {quoted(path)} would destroy a file of the input; choose another name"
            )
    with contextlib.suppress(RehearsalError), replacing(path):
        raise RehearsalError


def _check_not_cached(path: Path, target: Path) -> None:
    """A cache names a file by its content or its commit, and hands it to others unchecked."""
    in_snapshot = any(
        folder.name == "snapshots" and folder.parent.name.startswith("models--")
        for folder in target.parents
    )
    links_to_hash = target.name != path.name and _CONTENT_HASH.search(target.name)
    if is_hub_blob(target) or links_to_hash or (in_snapshot and target.exists()):
        raise ValueError(
            f"save: {quoted(path)} belongs to a cache of downloads, where other programs expect"
            " the original; save to another path"
        )


def _check_replaceable(target: Path) -> bool:
    """Whether there is an old file. A rename would go over things that writing must not."""
    if not target.exists():
        return False
    if target.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not target.is_file():
        raise ValueError(f"save: {quoted(target)} is a pipe or a device, not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    if os.name == "nt":
        try:
            os.rename(target, target)  # needs the same access as the rename that replaces it
        except PermissionError:
            raise OSError(
                errno.EACCES,
                "Windows can't replace a file that is loaded, or open in another program;"
                " drop its tensors first, or save to another path",
            ) from None
    return True


@contextlib.contextmanager
def _removed_if_killed(draft: Path) -> Iterator[None]:
    """Catch the signals that would end the process without unwinding, unless the program does."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    unhandled = [s for s in _FATAL_SIGNALS if signal.getsignal(s) == signal.SIG_DFL]
    caught = unhandled if in_main_thread else []
    try:
        _drafts[draft] = os.getpid()
        for number in caught:
            signal.signal(number, _remove_drafts_and_die)
        yield
    finally:
        for number in caught:
            if signal.getsignal(number) is _remove_drafts_and_die:
                signal.signal(number, signal.SIG_DFL)
        _drafts.pop(draft, None)


def _remove_drafts_and_die(number: int, frame: object) -> None:
    for draft, writer in _drafts.copy().items():
        if writer == os.getpid():  # a forked child inherits this handler
            with contextlib.suppress(OSError):
                draft.unlink()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # a container's first process survives its own signal


def _copy_permissions(old: Path, new: Path) -> None:
    """The group, owner, mode and access lists, each as far as the user and file system allow."""
    status = old.stat()
    if hasattr(os, "chown"):
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
    with contextlib.suppress(OSError):
        new.chmod(stat.S_IMODE(status.st_mode))
    if hasattr(os, "listxattr"):
        with contextlib.suppress(OSError):
            for name in os.listxattr(old):
                with contextlib.suppress(OSError):
                    os.setxattr(new, name, os.getxattr(old, name))


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    # On macOS, that leaves the data in the drive's cache. Other systems lack this request.
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined,unused-ignore]


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, on the systems that let us."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
