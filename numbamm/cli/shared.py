"""What the commands that open a model share."""

import argparse
import codecs
import os
from collections.abc import Sequence
from pathlib import Path

from ..io.files import quoted
from ..ops.threads import set_num_threads

DEFAULT_FORMATS = "q4_0", "q4_k", "q6_k", "q8_0"


def add_model(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("model", metavar=metavar, help="a file, a folder or a hub id")
    add_selectors(parser)


def add_selectors(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--filename", help="which model of a folder or a repository")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each core")


def set_threads(arguments: argparse.Namespace) -> None:
    if arguments.threads is not None:
        set_num_threads(arguments.threads)


def read_text(name: str) -> str:
    """A text file in UTF-8, or in UTF-16 with a byte order mark, with Unix's line ends."""
    data = Path(os.path.expanduser(name)).read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{quoted(name)} is not UTF-8 text, at byte {error.start}") from None


def print_table(rows: Sequence[Sequence[str]], text_columns: int) -> None:
    """The first columns are aligned to the left, and the numbers after them to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(width) if place < text_columns else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        print("  ".join(cells).rstrip())
