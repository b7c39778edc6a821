"""Quantize a model to GGUF or safetensors, a tensor at a time, and report its size and error."""

import argparse
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from ..io.atomic import check_output
from ..io.entries import Tensor
from ..io.files import as_path, printable, quoted
from ..io.importance import write_imatrix
from ..io.saving import is_gguf
from ..io.text import read_text
from ..llm.calibration.layers import Calibration
from ..llm.calibration.text import DEFAULT_TOKENS, windows_of, write_windows
from ..llm.conversion.mixtures import MIXTURES
from ..llm.conversion.plan import Conversion
from ..llm.conversion.recipe import Recipe, writable_formats
from ..llm.conversion.step import Step
from ..llm.stored import StoredModel
from .report import Report, print_notes
from .shared import add_model, add_threads, print_table, selectors, set_threads

_PATH = functools.partial(as_path, "quantize")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "IN")
    parser.add_argument(
        "output", metavar="OUT", type=_PATH, help="a .gguf or .safetensors file; may be IN"
    )
    parser.add_argument(
        "--format",
        required=True,
        help="one of llama.cpp's mixtures, for a model in a .gguf file:"
        f" {', '.join(MIXTURES)}; or a format for every matrix:"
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
        type=_PATH,
        help="an imatrix from llama.cpp, or a .safetensors or .npz file of vectors by tensor name",
    )
    statistics.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        metavar="TEXT",
        type=_PATH,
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
        "--save-imatrix",
        metavar="FILE",
        type=_PATH,
        help="write what --calibrate saw as llama.cpp's imatrix",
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
    with threadpool_limits(arguments.threads, "blas"):  # calibration's sums are NumPy's
        _quantize(arguments)


def _quantize(arguments: argparse.Namespace) -> None:
    target, imatrix, tokens = arguments.output, arguments.save_imatrix, arguments.calibration_tokens
    if not arguments.calibrate and (imatrix or tokens is not None):
        raise ValueError("--calibration-tokens and --save-imatrix need --calibrate")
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
        **selectors(arguments),
        bare=arguments.bare,
        importance=arguments.importance,
        calibrate=bool(arguments.calibrate),
    )
    if arguments.dry_run:
        _print_plan(conversion)
        return

    texts = [arguments.calibrate] if isinstance(arguments.calibrate, Path) else []
    check_output(target, texts)
    if imatrix:
        if imatrix.resolve() == target.resolve():
            raise ValueError(f"{quoted(imatrix)} can't be written twice; choose another name")
        check_output(imatrix, [*conversion.inputs, *texts])
    calibration = None
    if model := conversion.model:
        windows = _windows(model, DEFAULT_TOKENS if tokens is None else tokens, *texts)
        calibration = Calibration(model, conversion.steps, windows)
    report = Report()
    weights = sum(math.prod(entry.shape) for entry in conversion.sources.values())
    with _progress("Quantizing", weights, "weights") as bar:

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


def _windows(model: StoredModel, tokens: int, text: Path | None = None) -> NDArray[np.int64]:
    if text:
        return windows_of(model, read_text(text), tokens)
    with _progress("Sampling text", tokens, "tokens") as bar:
        return write_windows(model, tokens, bar.update)


def _progress(label: str, total: int, unit: str) -> Any:
    return tqdm(
        desc=label, total=total, unit=f" {unit}", unit_scale=True, leave=False, disable=None
    )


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
