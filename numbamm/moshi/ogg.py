"""Getting all of an Ogg file out of libsndfile, which stops at the end of the first stream.

Files joined end to end, and recordings of a radio station, are a chain of such streams.
"""

import itertools
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

_PAGE = b"OggS\0"
_HEADER_BYTES = 27  # the last is the number of segments, whose sizes follow in a byte each
_FLAGS, _BEGINS_STREAM = 5, 2
_STEP_BYTES = 1 << 20


def link_starts(path: Path) -> list[int]:
    """Where each link of the chain begins. Streams that begin together are one link."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        starts, was_first, page = [], False, data.find(_PAGE)
        while 0 <= page <= len(data) - _HEADER_BYTES:
            is_first = bool(data[page + _FLAGS] & _BEGINS_STREAM)
            if is_first and not was_first:
                starts.append(page)
            table = page + _HEADER_BYTES
            end = table + data[table - 1] + sum(data[table : table + data[table - 1]])
            is_whole = data[end : end + len(_PAGE)] == _PAGE  # a recording may break off mid-page
            was_first, page = is_first, end if is_whole else data.find(_PAGE, table)
    return starts


def ogg_parts(path: Path, starts: Sequence[int]) -> Iterator[int]:
    """A descriptor of a copy of each link, for the caller to close."""
    with path.open("rb") as file:
        for start, stop in itertools.pairwise([*starts, path.stat().st_size]):
            with tempfile.TemporaryFile() as link:
                for offset in range(file.seek(start), stop, _STEP_BYTES):
                    link.write(file.read(min(_STEP_BYTES, stop - offset)))
                link.flush()
                os.lseek(link.fileno(), 0, os.SEEK_SET)
                yield os.dup(link.fileno())
