"""Print the versions, the instruction set, the threads and the kernel cache."""

import argparse

from ..ops.config import show_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> None:
    show_config()
