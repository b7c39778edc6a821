"""The closing report of `numbamm quantize`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..io.entries import Entry, Tensor
from ..io.files import printable
from .shared import print_table

_STEP_WEIGHTS = 1 << 18


class _Outcome(NamedTuple):
    name: str
    format: str
    weights: int
    old_bytes: int
    new_bytes: int
    noise: float  # the sum of squared errors
    signal: float  # the sum of squared weights; 0 for a tensor that was copied


class Report:
    def __init__(self) -> None:
        self._outcomes: list[_Outcome] = []

    def add(self, name: str, stored: Entry, source: Tensor, result: Tensor) -> None:
        sums = (0.0, 0.0) if result is source else _sums_of_squares(source, result)
        sizes = result.size, stored.nbytes or 0, result.nbytes
        self._outcomes.append(_Outcome(name, Entry.of(result).format, *sizes, *sums))

    def print(self) -> None:
        rows = [["format", "tensors", "weights", "MB before", "MB after", "bits", "error"]]
        for format in dict.fromkeys(outcome.format for outcome in self._outcomes):
            rows.append(_row(format, [o for o in self._outcomes if o.format == format]))
        print_table([*rows, _row("total", self._outcomes)], text_columns=1)
        if changed := [outcome for outcome in self._outcomes if outcome.noise]:
            worst = max(changed, key=lambda outcome: _error([outcome]))
            print(
                "\nError is the relative RMS error of the weights that changed. The largest is"
                f" {_error([worst]):.2%}, in {printable(worst.name)}."
            )


def print_notes(notes: Mapping[str, Sequence[str]]) -> None:
    """Each remark, with the tensors that it is about."""
    for remark, names in notes.items():
        print(f"\n{remark}:", *(f"  {line}" for line in _folded(names)), sep="\n")


def _sums_of_squares(source: Tensor, result: Tensor) -> tuple[float, float]:
    """Of the error and of the weights, in steps that keep the temporaries small."""
    noise = signal = 0.0
    step = max(1, _STEP_WEIGHTS * len(source) // source.size)
    for top in range(0, len(source), step):
        with np.errstate(all="ignore"):  # a float tensor may hold infinities, as masks do
            weights = np.array(source[top : top + step], np.float64).reshape(-1)
            errors = np.asarray(result[top : top + step], np.float64).reshape(-1) - weights
        if not (finite := np.isfinite(weights)).all():
            weights, errors = weights[finite], errors[finite]
        # Not `dot`: BLAS's threads would go on spinning while ours quantize.
        noise += float(np.einsum("i,i", errors, errors))
        signal += float(np.einsum("i,i", weights, weights))
    return noise, signal


def _error(outcomes: Sequence[_Outcome]) -> float:
    signal = sum(outcome.signal for outcome in outcomes)
    return math.sqrt(sum(outcome.noise for outcome in outcomes) / signal) if signal else 0.0


def _row(label: str, outcomes: Sequence[_Outcome]) -> list[str]:
    weights = sum(outcome.weights for outcome in outcomes)
    old, new = sum(o.old_bytes for o in outcomes), sum(o.new_bytes for o in outcomes)
    sizes = f"{old / 1e6:,.1f}", f"{new / 1e6:,.1f}", f"{8 * new / weights:.2f}" if weights else "-"
    return [label, f"{len(outcomes):,}", f"{weights:,}", *sizes, f"{_error(outcomes):.2%}"]


def _folded(names: Sequence[str]) -> list[str]:
    """One line for many names that differ only in a layer's number: blk.{0..29}.attn_q."""
    families: dict[tuple[str, str], list[str]] = {}
    for name in names:
        match = re.search(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])", name)
        key = (name[: match.start()], name[match.end() :]) if match else (name, "")
        families.setdefault(key, []).append(match[0] if match else "")
    lines = []
    for (head, tail), numbers in families.items():
        layers = sorted(int(number) for number in numbers if number)
        if len(layers) == len(numbers) > 3:
            is_run = layers[-1] - layers[0] == len(layers) - 1
            listed = f"{layers[0]}..{layers[-1]}" if is_run else ",".join(map(str, layers))
            numbers = [f"{{{listed}}}"]
        lines += [printable(head + number + tail) for number in numbers]
    return lines
