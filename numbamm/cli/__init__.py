"""The `numbamm` command."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .._errors import GpuUnavailableError
from .._version import __version__
from ..io.files import printable
from .shared import add_commands

_COMMANDS = "bench", "info", "inspect", "moshi", "perplexity", "precompile", "quantize", "run"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="numbamm", description="Fast, exact arithmetic for quantized models.")
    parser.add_argument("--version", action="version", version=f"numbamm {__version__}")
    words = sys.argv[1:] if argv is None else argv
    # Importing the other commands would delay a model's first token.
    names = [name for name in words[:1] if name in _COMMANDS] or _COMMANDS
    modules = {name: importlib.import_module(f".{name}", __package__) for name in names}
    add_commands(parser, "command", modules)
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may be beyond the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        modules[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (GpuUnavailableError, MemoryError, OSError, TypeError, ValueError) as error:
        print(
            f"numbamm {arguments.command}: {printable(error) or 'out of memory'}", file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
