"""Quantize a model to GGUF or safetensors, a tensor at a time, and report its size and error."""

import argparse
import math
import os
from pathlib import Path

from tqdm import tqdm

from ..io.atomic import check_output
from ..io.checkpoint import Tensor
from ..io.files import printable
from ..io.importance import write_imatrix
from ..io.saving import is_gguf
from ..io.text import read_text
from ..llm.calibration.layers import Calibration
from ..llm.calibration.text import DEFAULT_TOKENS, windows_of, write_windows
from ..llm.conversion.plan import Conversion
from ..llm.conversion.recipe import Recipe, writable_formats, writable_mixtures
from ..llm.conversion.step import Step
from .report import Report, print_notes
from .shared import add_model, add_threads, print_table, set_threads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "IN")
    parser.add_argument("output", metavar="OUT", help="a .gguf or .safetensors file; may be IN")
    parser.add_argument(
        "--format",
        required=True,
        help="one of llama.cpp's mixtures, for a model in a .gguf file:"
        f" {', '.join(writable_mixtures())}; or a format for every matrix:"
        f" {', '.join(writable_formats(to_gguf=False))}",
    )
    parser.add_argument("--pure", action="store_true", help="give every matrix --format, unmixed")
    parser.add_argument("--bits", type=int, help="for a --format that offers a choice")
    parser.add_argument("--group-size", type=int, help="for a --format that offers a choice")
    parser.add_argument(
        "--fallback",
        metavar="FORMAT",
        help="for rows that are not whole blocks of their format (default: llama.cpp's choice in a"
        " mixture, else q8_0)",
    )
    parser.add_argument(
        "--override",
        action="append",
        default=[],
        metavar="PATTERN=FORMAT",
        help="such as '*.attn_v.*=q6_k', 'output.weight=float16' or 'blk.0.*=keep'; repeatable,"
        " and the first match wins",
    )
    statistics = parser.add_mutually_exclusive_group()
    statistics.add_argument(
        "--importance",
        "--imatrix",
        metavar="FILE",
        help="an imatrix from llama.cpp, or a .safetensors or .npz file of vectors by tensor name",
    )
    statistics.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        metavar="TEXT",
        help="run the model on a text file, or else on text that it writes, and make up for each"
        " rounding error in the weights that follow",
    )
    parser.add_argument(
        "--calibration-tokens",
        type=int,
        metavar="N",
        help=f"the most tokens that --calibrate uses (default: {DEFAULT_TOKENS})",
    )
    parser.add_argument(
        "--save-imatrix", metavar="FILE", help="write what --calibrate saw as llama.cpp's imatrix"
    )
    parser.add_argument(
        "--bare",
        action="store_true",
        help="write the tensors under their own names, and not a model for llama.cpp",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print each tensor's format and the size, and stop"
    )
    add_threads(parser)


def run(arguments: argparse.Namespace) -> None:
    set_threads(arguments)
    if arguments.calibrate is None and (arguments.save_imatrix, arguments.calibration_tokens) != (
        None,
        None,
    ):
        raise ValueError("--calibration-tokens and --save-imatrix need --calibrate")
    target = Path(os.path.expanduser(arguments.output))
    recipe = Recipe(
        arguments.format,
        arguments.fallback,
        arguments.override,
        {"bits": arguments.bits, "group_size": arguments.group_size},
        to_gguf=is_gguf(target),
        pure=arguments.pure,
    )
    conversion = Conversion(
        arguments.model,
        target,
        recipe,
        filename=arguments.filename,
        revision=arguments.revision,
        bare=arguments.bare,
        importance=arguments.importance and Path(os.path.expanduser(arguments.importance)),
    )
    if arguments.dry_run:
        _print_plan(conversion)
        return

    imatrix = arguments.save_imatrix and Path(os.path.expanduser(arguments.save_imatrix))
    texts = [Path(arguments.calibrate).expanduser()] if isinstance(arguments.calibrate, str) else []
    check_output(target, texts)
    if imatrix:
        conversion.check_output(imatrix, *texts)
    calibration = None if arguments.calibrate is None else _calibration(conversion, arguments)
    report = Report()
    weights = sum(math.prod(entry.shape) for entry in conversion.sources.values())
    with tqdm(total=weights, unit=" weights", unit_scale=True, leave=False, disable=None) as bar:

        def observe(name: str, source: Tensor, result: Tensor) -> None:
            report.add(name, conversion.sources[name], source, result)
            bar.update(source.size)

        conversion.write(observe, calibration.apply if calibration else Step.apply)
    if calibration and imatrix:
        dataset = texts[0].name if texts else "self-written"
        write_imatrix(imatrix, calibration.finish(), printable(dataset), *calibration.windows.shape)
    report.print()
    print_notes(conversion.notes)
    print(f"\nWrote {printable(target)}: {target.stat().st_size / 1e6:,.1f} MB")
    _print_readers(conversion)


def _calibration(conversion: Conversion, arguments: argparse.Namespace) -> Calibration:
    model, given = conversion.model(), arguments.calibration_tokens
    tokens = DEFAULT_TOKENS if given is None else given
    if arguments.calibrate is True:
        with tqdm(desc="Writing", total=tokens, unit=" tokens", leave=False, disable=None) as bar:
            windows = write_windows(model, tokens, bar.update)
    else:
        windows = windows_of(model, read_text(arguments.calibrate), tokens)
    return Calibration(model, conversion.steps, windows)


def _print_plan(conversion: Conversion) -> None:
    rows, total = [["tensor", "format", "shape", "MB"]], 0
    for name, source in conversion.sources.items():
        step = conversion.steps.get(name)
        size = step.nbytes() if step else source().nbytes
        shape = " x ".join(map(str, source.shape))
        rows.append([printable(name), (step or source).format, shape, f"{size / 1e6:,.2f}"])
        total += size
    print_table(rows, text_columns=2)
    print_notes(conversion.notes)
    print(f"\nThe tensors would take {total / 1e6:,.1f} MB ({total:,} bytes). Nothing was written.")


def _print_readers(conversion: Conversion) -> None:
    if not is_gguf(conversion.target):
        if any(step.is_quantized for step in conversion.steps.values()):
            print(
                "Only numbamm reads these quantized tensors: `numbamm run`, with the model's config"
                " and tokenizer beside the file, and nmm.load. For llama.cpp, write a .gguf file."
            )
    elif "general.architecture" not in conversion.metadata:
        print("This file holds bare tensors. It is not a llama.cpp model.")
