"""Reading a model's tensors by name, each checked against the shape that its place needs."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._arrays import FLOAT_DTYPES
from .._errors import FormatError
from ..formats.mapped import release_pages
from .entries import Entry, Tensor
from .files import quoted, refusal, shape_mismatch


class TensorReader:
    """In a shape, None is any size but 0, and no shape at all is any shape.

    `hint` ends every refusal. `stored_names` has what the file calls any renamed tensor.
    """

    def __init__(
        self,
        path: Path,
        entries: Mapping[str, Entry],
        hint: str = "",
        stored_names: Mapping[str, str] | None = None,
    ) -> None:
        self._path, self._entries, self._hint = path, entries, hint
        self._unread = {name: (stored_names or {}).get(name, name) for name in entries}

    def has(self, name: str) -> bool:
        return name in self._entries

    def entry(self, name: str, *shape: int | None) -> Entry:
        """A tensor's description. It now counts as read."""
        if not self.has(name):
            raise self.refusal(f"{quoted(name)} is missing")
        entry, name = self._entries[name], self._unread.pop(name, name)
        if not entry.supported:
            entry()  # raises
        if entry.dtype is not None and entry.dtype not in FLOAT_DTYPES:
            raise self.refusal(f"{quoted(name)} must hold floats, got {entry.dtype}")
        if shape and (problem := shape_mismatch(name, entry.shape, shape)):
            raise self.refusal(problem)
        return entry

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """Dense or quantized, as it is stored."""
        entry = self.entry(name, *shape)
        release_pages()  # those of earlier tensors, so that few are ever held twice
        return entry()

    def floats(self, name: str, *shape: int | None) -> NDArray[np.float32]:
        """A finite copy in float32."""
        with np.errstate(over="ignore"):
            values = np.array(self.tensor(name, *shape), np.float32)
        if not np.isfinite(values).all():
            raise self.refusal(f"{quoted(name)} holds NaN or infinity")
        return values

    def vector(self, name: str, width: int) -> NDArray[np.float32]:
        """It may be stored with leading axes of length 1."""
        ones = (1,) * (len(self.entry(name).shape) - 1)
        return self.floats(name, *ones, width).reshape(width)

    def skip(self, name: str) -> None:
        """For a tensor, if there is one, that changes no result."""
        self._unread.pop(name, None)

    def finish(self) -> None:
        """Refuse a tensor that nothing asked for: the model may not be the one that we run."""
        release_pages()
        for name in self._unread.values():
            raise self.refusal(f"{quoted(name)} has no place in the model")

    def refusal(self, problem: str) -> FormatError:
        return refusal(self._path, problem + self._hint)
