"""Run Kyutai's speech models on files, or serve them live."""

import argparse

from ..shared import add_commands
from . import codec, serve, transcribe
from . import run as run_model

_COMMANDS = {"run": run_model, "transcribe": transcribe, "serve": serve, "codec": codec}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_commands(parser, "moshi_command", _COMMANDS)


def run(arguments: argparse.Namespace) -> None:
    try:
        _COMMANDS[arguments.moshi_command].run(arguments)
    except ImportError as error:  # the message says what to install
        raise OSError(str(error)) from error
