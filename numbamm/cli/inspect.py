"""List a model's tensors, formats, bits per weight and metadata, from its headers alone."""

import argparse
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..io.checkpoint import Checkpoint
from ..io.entries import Entry, entries_of
from ..io.files import printable
from ..io.loading import locate, read_stored
from ..io.saving import as_plain
from .shared import add_model, print_table

_SHOWN_ITEMS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "FILE")
    parser.add_argument("--json", action="store_true", help="print JSON, with nothing shortened")


def run(arguments: argparse.Namespace) -> None:
    source, first_file = locate(arguments.model, arguments.filename, arguments.revision)
    # A maker's layers stay in their pieces, which need no converting and no known dialect.
    model = Checkpoint(read_stored(source, first_file, source.fetch(first_file)))
    entries = entries_of(model)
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
        metadata = {key: as_plain(value) for key, value in model.metadata.items()}
        print(json.dumps(report | {"metadata": metadata}, indent=2))
        return
    for key, value in model.metadata.items():
        print(f"{printable(key)} = {printable(_shortened(value))}")
    if model.metadata:
        print()
    _print_tensors(report["tensors"])
    print()
    _print_totals([*report["formats"].items(), ("total", report["total"])])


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
