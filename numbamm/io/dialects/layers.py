"""A quantized layer's tensors, read with suspicion, and the rules that find such layers."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._errors import FormatError
from ...ops.array import QuantizedArray
from ..entries import Contents
from ..files import printable, quoted, refusal, shape_mismatch
from ..settings import is_positive

FLOATS = np.float16, ml_dtypes.bfloat16, np.float32
INTEGERS = np.int32, np.int64
WORDS = np.int32, np.uint32
E4M3 = (ml_dtypes.float8_e4m3fn,)
E8M0 = np.uint8, ml_dtypes.float8_e8m0fnu


class Layer:
    """The tensors whose names start with `stem`."""

    def __init__(self, stem: str, stored: Contents) -> None:
        self.stem, self.stored = stem, stored
        self.used: set[str] = set()  # the suffixes that have been read

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self.stored.tensors

    def dtype(self, suffix: str) -> np.dtype[Any] | None:
        """None for a tensor that is missing or not dense."""
        return self.stored.tensors[self.stem + suffix].dtype if self.has(suffix) else None

    def holds_codes(self, suffix: str) -> bool:
        """Whether a tensor exists and is not a weight as it stands."""
        dtype = self.dtype(suffix)
        return dtype is not None and dtype not in (*FLOATS, np.float64)

    def holds_matrices(self, suffix: str) -> bool:
        is_dense = self.dtype(suffix) is not None
        return is_dense and len(self.stored.tensors[self.stem + suffix].shape) > 1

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
        array = self.stored.tensors[self.stem + suffix]()
        self.used.add(suffix)
        if not isinstance(array, np.ndarray) or not array.size:
            raise self.refusal(f"{name} must be a dense array that is not empty")
        if dtypes is not None and array.dtype not in dtypes:
            allowed = " or ".join(str(np.dtype(dtype)) for dtype in dtypes)
            raise self.refusal(f"{name} must be {allowed}, got {array.dtype}")
        if shape and (problem := shape_mismatch(self.stem + suffix, array.shape, shape)):
            raise self.refusal(problem)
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
        return refusal(self.stored.path, f"the quantized layer {quoted(self.stem)}: {problem}")


class Rule(NamedTuple):
    """A tensor named `stem + marker` shows a layer, which replaces those of `parts` too."""

    marker: str
    parts: tuple[str, ...]  # `read` must use each of these that exists, or the layer is refused
    read: Callable[[Layer], QuantizedArray]
    applies: Callable[[Layer], bool] = lambda layer: True
    suffix: str = ".weight"  # of the name that the layer gets
    notes: tuple[str, ...] = ()  # parts that `read` may do without
