"""Finding quantized layers among a file's tensors, and reading their parts with suspicion."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._errors import FormatError
from ...ops.array import QuantizedArray
from ..checkpoint import Contents, Tensor
from ..entries import Joined
from ..files import printable, quoted, refusal

FLOATS = np.float16, ml_dtypes.bfloat16, np.float32
INTEGERS = np.int32, np.int64
WORDS = np.int32, np.uint32
E4M3 = (ml_dtypes.float8_e4m3fn,)
E8M0 = np.uint8, ml_dtypes.float8_e8m0fnu
_TELLTALES = ".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv"
_log = logging.getLogger("numbamm")


class Layer:
    """The tensors whose names start with `stem`."""

    def __init__(self, path: Path, stem: str, tensors: Mapping[str, Callable[[], Tensor]]) -> None:
        self.stem, self._path, self._tensors = stem, path, tensors

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self._tensors

    def holds_codes(self, suffix: str) -> bool:
        """Whether a tensor exists and is not a weight as it stands."""
        tensor = self._tensors[self.stem + suffix]() if self.has(suffix) else None
        return isinstance(tensor, np.ndarray) and tensor.dtype not in (*FLOATS, np.float64)

    def array(
        self,
        suffix: str,
        dtypes: Collection[DTypeLike] | None = None,
        shape: Sequence[int | None] | None = None,
    ) -> NDArray[Any]:
        """A tensor that isn't empty. None, in or in place of `shape`, allows anything."""
        name = quoted(self.stem + suffix)
        if not self.has(suffix):
            raise self.refusal(f"{name} is missing")
        array = self._tensors[self.stem + suffix]()
        if not isinstance(array, np.ndarray) or not array.size:
            raise self.refusal(f"{name} must be a dense array that is not empty")
        if dtypes is not None and array.dtype not in dtypes:
            allowed = " or ".join(str(np.dtype(dtype)) for dtype in dtypes)
            raise self.refusal(f"{name} must be {allowed}, got {array.dtype}")
        if shape is not None and (
            array.ndim != len(shape)
            or any(n not in (None, m) for n, m in zip(shape, array.shape, strict=True))
        ):
            wanted = ", ".join("any" if n is None else str(n) for n in shape)
            raise self.refusal(f"{name} must have shape ({wanted}), got {array.shape}")
        return array

    def matrices(self, suffix: str, dtypes: Collection[DTypeLike]) -> NDArray[Any]:
        array = self.array(suffix, dtypes)
        if array.ndim < 2:
            raise self.refusal(f"{quoted(self.stem + suffix)} is not a matrix: {array.shape}")
        return array

    def number(self, suffix: str) -> Any:
        array = self.array(suffix, (*FLOATS, *INTEGERS, np.uint8, np.bool_))
        if array.size != 1:
            raise self.refusal(f"{quoted(self.stem + suffix)} must be one number: {array.shape}")
        return array.item()

    def shape(self, sizes: object) -> tuple[int, ...]:
        """The weight's shape, as the file records it."""
        if not (isinstance(sizes, list) and 2 <= len(sizes) <= 32 and all(map(is_positive, sizes))):
            raise self.refusal(f"its shape must be 2 to 32 positive sizes, got {printable(sizes)}")
        return tuple(sizes)

    def refusal(self, problem: str) -> FormatError:
        return refusal(self._path, f"the quantized layer {quoted(self.stem)}: {problem}")


class Rule(NamedTuple):
    """A tensor named `stem + marker` shows a layer, which replaces those of `parts` too."""

    marker: str
    parts: tuple[str, ...]
    read: Callable[[Layer], QuantizedArray]
    applies: Callable[[Layer], bool] = lambda layer: True
    suffix: str = ".weight"  # of the name that the layer gets


def is_positive(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 62


def join_layers(path: Path, contents: Contents, rules: Sequence[Rule]) -> Contents:
    """Put each quantized layer where the first of its tensors was."""
    tensors = contents.tensors
    owners: dict[str, tuple[str, Callable[[], Tensor]]] = {}
    for rule in rules:
        for marked in [name for name in tensors if name.endswith(rule.marker)]:
            layer = Layer(path, marked.removesuffix(rule.marker), tensors)
            if marked in owners or not rule.applies(layer):
                continue
            suffixes = {rule.marker, rule.suffix, *rule.parts}
            pieces = [tensors[layer.stem + suffix] for suffix in suffixes if layer.has(suffix)]
            owner = layer.stem + rule.suffix, Joined(partial(rule.read, layer), pieces)
            if rule.suffix not in rule.parts and layer.has(rule.suffix):
                raise layer.refusal(f"{quoted(owner[0])} is in the file too")
            for suffix in suffixes:
                if owners.setdefault(layer.stem + suffix, owner) is not owner:
                    raise layer.refusal("its tensors are in two dialects at once")
    joined = dict(owners.get(name, (name, make)) for name, make in tensors.items())
    if stray := next((name for name in joined if _looks_quantized(name, joined)), None):
        _log.warning(
            "%s: no config beside it explains %s, so such tensors are given as they are stored",
            printable(path),
            quoted(stray),
        )
    return Contents(joined, contents.metadata)


def _looks_quantized(name: str, tensors: Collection[str]) -> bool:
    if name.endswith(".scales"):  # too common a name to go by alone
        return name.removesuffix("scales") + "biases" in tensors
    return name.endswith(_TELLTALES)
