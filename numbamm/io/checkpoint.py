"""The mapping that `load` returns."""

import weakref
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from .._errors import FormatError
from .entries import Entry, Joined, Tensor


class _UnlistedError(FormatError, KeyError):
    """For `<layer>.weight`, where the layer's codes are refused under another name."""

    __str__ = FormatError.__str__


class Origin(NamedTuple):
    """What `save` needs to know of the checkpoint that a tensor came from."""

    names: frozenset[str]
    metadata: Mapping[str, Any]
    pieces: frozenset[str]  # the tensors whose dialect, if they have one, was not applied


_origins: dict[int, Origin] = {}  # by the id of each living tensor that a checkpoint has given


def origin_of(tensor: object) -> Origin | None:
    return _origins.get(id(tensor))


class Checkpoint(Mapping[str, Tensor]):
    """A model's tensors by name, each made when it is first asked for. Get one from `load`.

    A name always gives the same object, so a quantized tensor is repacked only once. Tensors
    outlive the checkpoint, and a file is closed when nothing refers to it any more.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm, safetensors.numpy, tempfile
    >>> with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    ...     safetensors.numpy.save_file({"w": np.eye(2)}, f"{folder}/model.safetensors")
    ...     tensors = nmm.load(folder)
    >>> list(tensors), tensors["w"] is tensors["w"]
    (['w'], True)
    """

    # Mapping's own comparison would read every tensor, only to fail on the arrays.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        makers: Mapping[str, Entry | Joined],
        metadata: dict[str, Any],
        *,
        pieces: frozenset[str] = frozenset(),
        refusals: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        self._makers, self._metadata = makers, metadata
        self._refusals = dict(refusals)  # by the name that the layer would have had
        self._made: dict[str, Tensor] = {}
        self._origin = Origin(frozenset(makers), metadata, pieces)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The file's metadata. GGUF's numbers are NumPy scalars and arrays of the stored type."""
        return MappingProxyType(self._metadata)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._made:
            if name not in self._makers and name in self._refusals:
                raise _UnlistedError(self._refusals[name])
            tensor = self._makers[name]()
            weakref.finalize(tensor, _origins.pop, id(tensor), None)
            _origins[id(tensor)] = self._origin
            self._made.setdefault(name, tensor)  # of racing threads, one wins
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} tensors>"


def entries_of(checkpoint: Checkpoint) -> dict[str, Entry]:
    """A checkpoint's tensors, without its cache."""
    makers = checkpoint._makers.items()
    return {name: make.entry() if isinstance(make, Joined) else make for name, make in makers}
