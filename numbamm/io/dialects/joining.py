"""Putting each quantized layer in the place of its tensors, and refusing what is left over."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...ops.array import QuantizedArray
from ..checkpoint import Checkpoint
from ..entries import Contents, Entry, Joined
from ..files import printable, quoted, refusal, refusing
from .layers import Layer, Rule
from .unclaimed import Unclaimed, listed

WAY_OUT = "load(..., stored=True) gives the tensors as they are stored"
_log = logging.getLogger("numbamm")


class _Claim(NamedTuple):
    rule: Rule
    stem: str
    pieces: list[str]


def join_layers(stored: Contents, rules: Sequence[Rule], has_config: bool = False) -> Checkpoint:
    """Put each quantized layer where the first of its tensors was.

    A layer with a tensor that no rule claims raises when it is looked up, and so do bare codes.
    """
    claims = _claims(stored, rules)
    owners = {piece: name for name, claim in claims.items() for piece in claim.pieces}
    names = dict.fromkeys(owners.get(name, name) for name in stored.tensors)
    rest = {name: entry for name, entry in stored.tensors.items() if name not in owners}
    unclaimed = Unclaimed(rest, names, has_config)
    own = () if has_config else stored.verbatim  # a config says that the file is a checkpoint
    tensors: dict[str, Entry | Joined] = {}
    refusals: dict[str, str] = {}
    for name in names:
        if claim := claims.get(name):
            read = partial(_read, stored, unclaimed, name, claim)
            tensors[name] = Joined(read, [stored.tensors[piece] for piece in claim.pieces])
        elif name not in own and (reason := unclaimed.why_not_weights(name)):
            tensors[name] = refused(stored, name, reason)
            error = refusal(stored.path, _not_understood(name, reason))
            refusals.setdefault(f"{name.rpartition('.')[0]}.weight", str(error))
        else:
            tensors[name] = rest[name]
    if refusals and not has_config:
        _log.warning(
            "%s: no config beside it explains its quantized layers, which can't be looked up",
            printable(stored.path),
        )
    return Checkpoint(tensors, stored.metadata, refusals=refusals)


def refused(stored: Contents, name: str, reason: str) -> Entry:
    """An entry that is still listed, and raises when it is made."""
    make = refusing(stored.path, _not_understood(name, reason))
    return replace(stored.tensors[name], make=make, supported=False)


def _not_understood(name: str, reason: str) -> str:
    return f"{quoted(name)} is not understood: {reason}; {WAY_OUT}"


def _claims(stored: Contents, rules: Sequence[Rule]) -> dict[str, _Claim]:
    """By the name of each layer, that of the first rule to apply."""
    claims: dict[str, _Claim] = {}
    taken: set[str] = set()
    for rule in rules:
        suffixes = dict.fromkeys([rule.marker, *rule.parts, *rule.notes])
        for marked in [name for name in stored.tensors if name.endswith(rule.marker)]:
            layer = Layer(marked.removesuffix(rule.marker), stored)
            name = layer.stem + rule.suffix
            pieces = [layer.stem + suffix for suffix in suffixes if layer.has(suffix)]
            if name in claims or not taken.isdisjoint(pieces) or not rule.applies(layer):
                continue
            if name in stored.tensors and name not in pieces:
                raise layer.refusal(f"{quoted(name)} is in the file too")
            claims[name] = _Claim(rule, layer.stem, pieces)
            taken.update(pieces)
    return claims


def _read(stored: Contents, unclaimed: Unclaimed, name: str, claim: _Claim) -> QuantizedArray:
    rule, stem, pieces = claim
    layer, unknown = Layer(stem, stored), unclaimed.in_layer(name, pieces)
    if not unknown:
        array = rule.read(layer)
        unknown = [stem + s for s in rule.parts if layer.has(s) and s not in layer.used]
        if not unknown:
            return array
    raise layer.refusal(f"{listed(unknown)} may change its weights, in ways unknown; {WAY_OUT}")
