"""List a model's tensors, formats, bits per weight and metadata."""

import argparse
import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._errors import FormatError
from ..io.checkpoint import entries_of
from ..io.entries import Entry
from ..io.files import printable
from ..io.loading import locate, read_model, read_stored
from ..io.saving import as_plain
from .shared import add_model, print_table

_SHOWN_ITEMS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "FILE")
    parser.add_argument("--json", action="store_true", help="print JSON, with nothing shortened")
    parser.add_argument(
        "--stored", action="store_true", help="list a GPTQ layer, say, as its codes and scales"
    )


def run(arguments: argparse.Namespace) -> None:
    entries, metadata = _open(arguments)
    by_format: dict[str, list[Entry]] = {}
    for entry in entries.values():
        by_format.setdefault(entry.format, []).append(entry)
    report: dict[str, Any] = {
        "tensors": [
            {"name": name, "format": e.format, "shape": e.shape, "supported": e.supported}
            | _sizes([e])
            for name, e in entries.items()
        ],
        "formats": {name: _totals(group) for name, group in by_format.items()},
        "total": _totals(list(entries.values())),
    }
    if arguments.json:
        plain = {key: as_plain(value) for key, value in metadata.items()}
        print(json.dumps(report | {"metadata": plain}, indent=2))
        return
    for key, value in metadata.items():
        print(f"{printable(key)} = {printable(_shortened(value))}")
    if metadata:
        print()
    _print_tensors(report["tensors"])
    print()
    _print_totals([*report["formats"].items(), ("total", report["total"])])


def _open(arguments: argparse.Namespace) -> tuple[dict[str, Entry], Mapping[str, Any]]:
    """The model as `load` gives it or, if its dialect is refused, as it is stored."""
    source, name = locate(arguments.model, arguments.filename, arguments.revision)
    refusal = None
    if not arguments.stored:
        try:
            model = read_model(source, name)
            return entries_of(model), model.metadata
        except FormatError as error:
            refusal = printable(error)
    stored = read_stored(source, name)  # a damaged file stops here
    if refusal:
        print(f"Listing the tensors as they are stored, after: {refusal}", file=sys.stderr)
    return stored.tensors, stored.metadata


def _sizes(entries: Sequence[Entry]) -> dict[str, Any]:
    weights = sum(math.prod(entry.shape) for entry in entries)
    sizes = [entry.nbytes for entry in entries if entry.nbytes is not None]
    size = sum(sizes) if len(sizes) == len(entries) else None
    bits = 8 * size / weights if size is not None and weights else None
    return {"weights": weights, "bytes": size, "bits_per_weight": bits}


def _totals(entries: Sequence[Entry]) -> dict[str, Any]:
    return {"tensors": len(entries)} | _sizes(entries)


def _shortened(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, list | np.ndarray):
        return str(value)
    items = ", ".join(map(_shortened, value[:_SHOWN_ITEMS]))
    return f"[{items}, ... {len(value):,} in all]" if len(value) > _SHOWN_ITEMS else f"[{items}]"


def _print_tensors(tensors: list[dict[str, Any]]) -> None:
    rows = [["tensor", "format", "shape", "bytes", "bits"]]
    for tensor in tensors:
        format = printable(tensor["format"]) + ("" if tensor["supported"] else " (unsupported)")
        rows.append([printable(tensor["name"]), format, str(tensor["shape"]), *_cells(tensor)])
    print_table(rows, text_columns=3)


def _print_totals(totals: list[tuple[str, dict[str, Any]]]) -> None:
    rows = [["format", "tensors", "weights", "bytes", "bits"]]
    for name, total in totals:
        counts = f"{total['tensors']:,}", f"{total['weights']:,}"
        rows.append([printable(name), *counts, *_cells(total)])
    print_table(rows, text_columns=1)


def _cells(sizes: dict[str, Any]) -> list[str]:
    size, bits = sizes["bytes"], sizes["bits_per_weight"]
    return ["-" if size is None else f"{size:,}", "-" if bits is None else f"{bits:.2f}"]
