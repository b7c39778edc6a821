"""Run Kyutai's speech models on files, or serve them live."""

import argparse

from . import codec, serve, transcribe
from . import run as run_model

_COMMANDS = {"run": run_model, "transcribe": transcribe, "serve": serve, "codec": codec}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(
        dest="moshi_command", metavar=f"{{{','.join(_COMMANDS)}}}", required=True
    )
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )


def run(arguments: argparse.Namespace) -> None:
    try:
        _COMMANDS[arguments.moshi_command].run(arguments)
    except ImportError as error:  # the message says what to install
        raise OSError(str(error)) from error
