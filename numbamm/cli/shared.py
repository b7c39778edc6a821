"""What the commands that open a model share."""

import argparse
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from ..ops.threads import set_num_threads

DEFAULT_FORMATS = "q4_0", "q4_k", "q6_k", "q8_0"


def add_commands(
    parser: argparse.ArgumentParser, dest: str, modules: Mapping[str, ModuleType]
) -> None:
    """Each is a module with `add_arguments` and `run`, and its docstring is its help."""
    commands = parser.add_subparsers(dest=dest, metavar=f"{{{','.join(modules)}}}", required=True)
    for name, module in modules.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )


def add_model(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("model", metavar=metavar, help="a file, a folder or a hub id")
    add_selectors(parser)


def add_selectors(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--filename", help="which model of a folder or a repository")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def selectors(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords with which any model is loaded."""
    return {"filename": arguments.filename, "revision": arguments.revision}


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="default: one for each core")


def set_threads(arguments: argparse.Namespace) -> None:
    if arguments.threads is not None:
        set_num_threads(arguments.threads)


def print_table(rows: Sequence[Sequence[str]], text_columns: int) -> None:
    """The first columns are aligned to the left, and the numbers after them to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(width) if place < text_columns else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        print("  ".join(cells).rstrip())
