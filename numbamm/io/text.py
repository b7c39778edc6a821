"""Text files, as editors on any system save them."""

import codecs
import os
from pathlib import Path

from .files import quoted


def read_text(name: str | Path) -> str:
    """A text file in UTF-8, or in UTF-16 with a byte order mark, with Unix's line ends."""
    data = Path(os.path.expanduser(name)).read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{quoted(name)} is not UTF-8 text, at byte {error.start}") from None
