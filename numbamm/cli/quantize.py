"""Quantize a model to GGUF or safetensors, a tensor at a time, and report its size and error."""

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ..formats.table import FORMATS
from ..io.atomic import check_output
from ..io.checkpoint import Tensor
from ..io.entries import Entry, entries_of
from ..io.files import quoted, release_pages
from ..io.gguf_writer import write_gguf
from ..io.importance import Importance
from ..io.loading import load
from ..io.orientation import transposed_weights
from ..io.safetensors_writer import write_safetensors
from ..io.saving import as_text, is_gguf
from ..ops.quantize import quantize
from .recipe import FLOATS, KEEP, Recipe
from .report import Report
from .shared import add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "IN")
    parser.add_argument("output", metavar="OUT", help="a .gguf or .safetensors file; may be IN")
    parser.add_argument("--format", required=True, help="the matrices' format, such as q4_k")
    parser.add_argument("--bits", type=int, help="for a --format that offers a choice")
    parser.add_argument("--group-size", type=int, help="for a --format that offers a choice")
    parser.add_argument(
        "--fallback",
        default="q8_0",
        metavar="FORMAT",
        help="for rows that are not whole blocks of their format (default: %(default)s)",
    )
    parser.add_argument(
        "--override",
        action="append",
        default=[],
        metavar="PATTERN=FORMAT",
        help="such as '*.attn_v.*=q6_k', 'output.weight=float16' or 'blk.0.*=keep'; repeatable,"
        " and the first match wins",
    )
    parser.add_argument(
        "--importance",
        "--imatrix",
        metavar="FILE",
        help="an imatrix from llama.cpp, or a .safetensors or .npz file of vectors by tensor name",
    )


def run(arguments: argparse.Namespace) -> None:
    target = Path(os.path.expanduser(arguments.output))
    to_gguf = is_gguf(target)
    options = {"bits": arguments.bits, "group_size": arguments.group_size}
    recipe = Recipe(arguments.format, arguments.fallback, arguments.override, options, to_gguf)
    model = load(arguments.model, filename=arguments.filename, revision=arguments.revision)
    importance = [] if arguments.importance is None else [os.path.expanduser(arguments.importance)]
    check_output(target, [*model._shards, *importance])
    sources = entries_of(model)
    for entry in sources.values():
        if not entry.supported:
            entry()  # raises now, and not after an hour's work

    report = Report()
    conversions = _conversions(recipe, sources, report)
    _mark_transposed(sources, conversions, report)
    if arguments.importance is not None:
        _attach_importance(arguments.importance, conversions, report)
    weights = sum(math.prod(entry.shape) for entry in sources.values())
    with tqdm(total=weights, unit=" weights", unit_scale=True, leave=False, disable=None) as bar:

        def produce(name: str) -> Tensor:
            release_pages()  # those of the tensor before, which has been written by now
            source = result = sources[name]()
            if name in conversions:
                source = np.asarray(source)
                result = conversions[name].apply(source)
            report.add(name, sources[name], source, result)
            bar.update(source.size)
            return result

        planned = {
            name: conversions[name].entry(partial(produce, name))
            if name in conversions
            else replace(entry, make=partial(produce, name))
            for name, entry in sources.items()
        }
        if to_gguf:
            write_gguf(target, planned, recipe.gguf_metadata(model.metadata, planned))
        else:
            write_safetensors(target, planned, as_text(model.metadata))
    report.print(target)
    if to_gguf and "general.architecture" not in model.metadata:
        print("This file holds quantized tensors. It is not a llama.cpp model, as IN was not one.")


@dataclass
class _Conversion:
    name: str
    shape: tuple[int, ...]
    format: str
    options: dict[str, Any]
    importance: Importance | None = None
    is_transposed: bool = False  # stored as (K, N), so that its blocks run along the outputs

    def entry(self, make: Callable[[], Tensor]) -> Entry:
        return Entry(make, self.format, self.shape, dtype=FLOATS.get(self.format))

    def apply(self, weights: NDArray[Any]) -> Tensor:
        if self.format in FLOATS:
            with np.errstate(over="ignore", invalid="ignore"):
                result = weights.astype(FLOATS[self.format])
                if (np.isinf(result) & ~np.isinf(weights)).any():
                    raise ValueError(f"{quoted(self.name)} is too large for {self.format}")
            return result
        importance = self.importance.for_tensor(self.name, self.shape) if self.importance else None
        try:
            return quantize(weights, self.format, importance=importance, **self.options)
        except ValueError as error:
            raise ValueError(f"{quoted(self.name)}: {error}") from None


def _conversions(
    recipe: Recipe, sources: dict[str, Entry], report: Report
) -> dict[str, _Conversion]:
    """The tensors that change. The rest are copied."""
    conversions = {}
    for name, (format, reason) in recipe.choose(sources).items():
        source, options = sources[name], recipe.options(format)
        if reason:
            report.note(f"{'Unchanged' if format == KEEP else format}, because {reason}", name)
        if format != KEEP and not recipe.is_done(source, format):
            conversions[name] = _Conversion(name, source.shape, format, options)
            if source.dtype is None and format in FORMATS:
                report.note(f"Quantized again, so the error adds to that of {source.format}", name)
    return conversions


def _mark_transposed(
    sources: dict[str, Entry], conversions: dict[str, _Conversion], report: Report
) -> None:
    """They keep their shape, since the model's code expects it."""
    transposed = transposed_weights({name: entry.shape for name, entry in sources.items()})
    for name, step in conversions.items():
        if name in transposed and step.format in FORMATS:
            step.is_transposed = True
            report.note("Stored as (K, N) and left that way, so their product is x @ q", name)


def _attach_importance(file: str, conversions: dict[str, _Conversion], report: Report) -> None:
    importance = Importance(Path(os.path.expanduser(file)))
    quantized = [step for step in conversions.values() if step.format in FORMATS]
    if not any(step.name in importance for step in quantized):
        example = f", such as {quoted(quantized[-1].name)}" if quantized else ""
        raise ValueError(f"--importance: {quoted(file)} names no tensor to be quantized{example}")
    for step in quantized:
        if step.is_transposed:  # a square one would take the vector, along the wrong axis
            report.note("Their importance is by row, so all columns count alike", step.name)
        elif step.name in importance:
            importance.for_tensor(step.name, step.shape)  # a bad vector stops us before the work
            step.importance = importance
        else:
            report.note("Not in the importance file, so all columns count alike", step.name)
