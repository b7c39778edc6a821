"""Getting all of an MP3 file out of libsndfile.

It stops at the length that the first frame states, which is too soon for files joined end to end.
If none is stated it guesses one from that frame's bit rate, unless it is reading a pipe.
"""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

FRAME_SAMPLES = 1152
# The start of a Layer III frame, and the same again no more than a frame later.
_FRAME = re.compile(rb"(\xff[\xe2\xe3\xf2\xf3\xfa\xfb]).{22,1439}?\1", re.DOTALL)
_STATED_LENGTH = re.compile(rb".{13,38}(Xing|Info)", re.DOTALL)
_SEARCHED_BYTES = 4096
_ID3V1_BYTES, _ID3V2_HEADER_BYTES, _APE_HEADER_BYTES = 128, 10, 32
_APE_IS_HEADER = 1 << 29  # the same 32 bytes also end a tag


def mp3_parts(path: Path) -> Iterator[int]:
    """A descriptor for each part, which must be decoded and closed before the next is asked for."""
    with path.open("rb", buffering=0) as file:
        while start := _seek_frame(file):
            if not _STATED_LENGTH.match(start):
                yield _piped(path, file.tell())
                return
            yield os.dup(file.fileno())  # so `file` moves on with the decoder


def _seek_frame(file: BinaryIO) -> bytes | None:
    """Go past tags and padding to the next frame, if there is one, and give its first bytes."""
    offset = file.tell()
    while size := _skipped_bytes(data := file.read(_SEARCHED_BYTES)):
        offset = file.seek(offset + size)
    if not (frame := _FRAME.search(data)):
        return None
    file.seek(offset + frame.start())
    return data[frame.start() :]


def _skipped_bytes(data: bytes) -> int:
    """The size of the tag or the padding that `data` starts with."""
    if data.startswith(b"TAG"):
        return _ID3V1_BYTES
    if data.startswith(b"ID3"):
        return _ID3V2_HEADER_BYTES + sum(byte << 7 * at for at, byte in enumerate(data[9:5:-1]))
    if data.startswith(b"APETAGEX"):
        is_header = int.from_bytes(data[20:24], "little") & _APE_IS_HEADER
        return _APE_HEADER_BYTES + (int.from_bytes(data[12:16], "little") if is_header else 0)
    return len(data) - len(data.lstrip(b"\0"))


def _piped(path: Path, offset: int) -> int:
    def feed() -> None:
        # Writing fails when the decoder is closed early.
        with contextlib.suppress(OSError), open(writer, "wb") as pipe, file:
            shutil.copyfileobj(file, pipe)

    file = path.open("rb")
    file.seek(offset)
    reader, writer = os.pipe()
    threading.Thread(target=feed, daemon=True).start()
    return reader
