"""Transcribe audio or video files, or a pipe, to text, subtitles or JSON."""

import argparse
import contextlib
import io
import sys
from pathlib import Path
from typing import TextIO

from ..._checks import integer_within
from ...io.atomic import check_output
from ...io.files import printable, quoted
from ...moshi.audio import STANDARD_INPUT
from ...moshi.transcription import check_transcriber, transcribe_many
from ...moshi.transcripts import WRITERS, Text
from .model import add_model, load_codec, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", metavar="IN", nargs="+", help="audio or video of any kind, or - for a pipe")
    add("--output-format", choices=WRITERS, default="txt", help="default: %(default)s")
    add("--output-dir", help="default: standard output for one input, and . for several")
    add("--overwrite", action="store_true", help="replace transcripts that exist")
    add("--batch", type=int, default=8, help="inputs at once (default: %(default)s)")
    add_model(parser, "kyutai/stt-1b-en_fr")


def run(arguments: argparse.Namespace) -> None:
    inputs, targets = arguments.inputs, _targets(arguments)
    batch = integer_within("transcribe", "--batch", arguments.batch, 1, 256)
    lm, config = load_model(arguments)
    check_transcriber("transcribe", lm)
    events = transcribe_many(lm, load_codec(arguments, lm), inputs, batch, config)
    writers: dict[int, tuple[Text, TextIO]] = {}
    failures = []

    def writer(number: int) -> Text:
        if number not in writers:
            file = sys.stdout
            if targets:
                targets[number].parent.mkdir(parents=True, exist_ok=True)
                file = targets[number].open("w", encoding="utf-8")
            elif isinstance(file, io.TextIOWrapper) and not file.isatty():
                file.reconfigure(encoding="utf-8")
            writers[number] = WRITERS[arguments.output_format](file), file
        return writers[number][0]

    def finish(number: int) -> None:
        transcript, file = writers.pop(number)
        with file if targets else contextlib.nullcontext():
            transcript.finish()

    try:
        for number, event in events:
            if isinstance(event, Exception):
                failures.append(event)
            elif event is None:
                writer(number)  # silence has a transcript too
            else:
                writer(number).add(event)
                continue
            if number in writers:
                finish(number)
    finally:  # after Ctrl-C too, every file is whole
        for number in [*writers]:
            finish(number)
    for failure in failures[:-1]:
        print(f"numbamm moshi: {printable(failure)}", file=sys.stderr)
    if failures:
        raise failures[-1]


def _targets(arguments: argparse.Namespace) -> list[Path]:
    """Each input's transcript, or none for standard output. What is wrong shows before any work."""
    paths = [Path(name).expanduser() for name in arguments.inputs]
    if len(paths) == 1 and arguments.inputs != [STANDARD_INPUT]:
        paths[0].stat()
    if arguments.output_dir is None and len(paths) == 1:
        return []
    folder, seen = Path(arguments.output_dir or ".").expanduser(), set()
    stems = ["stdin" if str(path) == STANDARD_INPUT else path.stem for path in paths]
    targets = [folder / f"{stem}.{arguments.output_format}" for stem in stems]
    for target in targets:
        if target.name.casefold() in seen:
            raise ValueError(f"two inputs would both be written to {quoted(target)}")
        if target.exists() and not arguments.overwrite:
            raise FileExistsError(f"{quoted(target)} exists; pass --overwrite to replace it")
        if target.exists():
            check_output(target, paths)
        seen.add(target.name.casefold())
    return targets
