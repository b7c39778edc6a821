"""Putting each quantized layer in the place of its tensors, and refusing what is left over."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from ..._errors import FormatError
from ...ops.array import QuantizedArray
from ..checkpoint import Contents, Tensor
from ..entries import Entry, Joined, entry_of
from ..files import printable, quoted, refusal
from .layers import Layer, Rule
from .unclaimed import Unclaimed, listed

WAY_OUT = "load(..., stored=True) gives the tensors as they are stored"
_log = logging.getLogger("numbamm")


class _UnlistedError(FormatError, KeyError):
    """For `<layer>.weight`, where the layer's codes are refused under another name."""

    __str__ = FormatError.__str__


class _Tensors(dict[str, Callable[[], Tensor]]):
    refusals: dict[str, str]  # by the name that the layer would have had

    def __missing__(self, name: str) -> NoReturn:
        raise _UnlistedError(self.refusals[name]) if name in self.refusals else KeyError(name)


def join_layers(
    path: Path, stored: Contents, rules: Sequence[Rule], has_config: bool = False
) -> Contents:
    """Put each quantized layer where the first of its tensors was.

    A layer with a tensor that no rule claims raises when it is looked up, and so do bare codes.
    """
    claims = _claims(path, stored, rules)
    owners = {piece: name for name, (_, _, pieces) in claims.items() for piece in pieces}
    names = dict.fromkeys(owners.get(name, name) for name in stored.tensors)
    rest = {name: entry_of(make) for name, make in stored.tensors.items() if name not in owners}
    unclaimed, tensors = Unclaimed(rest, names, has_config), _Tensors()
    tensors.refusals = {}
    own = () if has_config else stored.verbatim  # a config says that the file is a checkpoint
    for name in names:
        if name in claims:
            rule, stem, pieces = claims[name]
            read = partial(
                _read, rule, path, stem, stored, partial(unclaimed.in_layer, name, pieces)
            )
            tensors[name] = Joined(read, [stored.tensors[piece] for piece in pieces])
        elif name not in own and (reason := unclaimed.why_not_weights(name)):
            tensors[name] = refused(path, name, rest[name], reason)
            message = _message(path, name, reason)
            tensors.refusals.setdefault(f"{name.rpartition('.')[0]}.weight", message)
        else:
            tensors[name] = rest[name]
    if tensors.refusals and not has_config:
        _log.warning(
            "%s: no config beside it explains its quantized layers, which can't be looked up",
            printable(path),
        )
    return Contents(tensors, stored.metadata)


def refused(path: Path, name: str, entry: Entry, reason: str) -> Entry:
    """An entry that is still listed, and raises when it is made."""
    return replace(entry, make=partial(_refuse, _message(path, name, reason)), supported=False)


def _message(path: Path, name: str, reason: str) -> str:
    return str(refusal(path, f"{quoted(name)} is not understood: {reason}; {WAY_OUT}"))


def _claims(
    path: Path, stored: Contents, rules: Sequence[Rule]
) -> dict[str, tuple[Rule, str, list[str]]]:
    """By the name of each layer: the first rule to apply, the stem, and the tensors it takes."""
    claims: dict[str, tuple[Rule, str, list[str]]] = {}
    taken: set[str] = set()
    for rule in rules:
        suffixes = dict.fromkeys([rule.marker, *rule.parts, *rule.notes])
        for marked in [name for name in stored.tensors if name.endswith(rule.marker)]:
            layer = Layer(path, marked.removesuffix(rule.marker), stored)
            name = layer.stem + rule.suffix
            pieces = [layer.stem + suffix for suffix in suffixes if layer.has(suffix)]
            if name in claims or not taken.isdisjoint(pieces) or not rule.applies(layer):
                continue
            if name in stored.tensors and name not in pieces:
                raise layer.refusal(f"{quoted(name)} is in the file too")
            claims[name] = rule, layer.stem, pieces
            taken.update(pieces)
    return claims


def _read(
    rule: Rule, path: Path, stem: str, stored: Contents, find_unclaimed: Callable[[], list[str]]
) -> QuantizedArray:
    layer, unclaimed = Layer(path, stem, stored), find_unclaimed()
    if not unclaimed:
        array = rule.read(layer)
        unclaimed = [stem + s for s in rule.parts if layer.has(s) and s not in layer.used]
        if not unclaimed:
            return array
    raise layer.refusal(f"{listed(unclaimed)} may change its weights, in ways unknown; {WAY_OUT}")


def _refuse(message: str) -> NoReturn:
    raise FormatError(message)
