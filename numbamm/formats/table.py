"""The table of formats, which drives dispatch, tests, benchmarks, the CLI and the docs."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from . import ggml, grids
from .families import FAMILIES, variant
from .layout import Layout

LAYOUTS: Mapping[str, Layout] = {layout.name: layout for layout in ggml.LAYOUTS + grids.LAYOUTS}

# LAYOUTS has GGUF's formats. A family's name stands for its usual variant.
_NAMED = {**LAYOUTS, **{name: variant(name) for name in FAMILIES}}


@dataclass(frozen=True)
class Format:
    """The public description of a format: a block of `block_size` weights takes `block_bytes`.

    Where a format has variants, the sizes are those of its usual one.
    """

    name: str
    summary: str
    block_size: int
    block_bytes: int
    in_gguf: bool
    can_quantize: bool

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size


class _AnyCase(dict[str, Format]):
    def __missing__(self, name: str) -> Format:
        if name not in self:
            raise KeyError(name)
        return self[name.lower()]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and super().__contains__(name.lower())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


FORMATS: Mapping[str, Format] = MappingProxyType(
    _AnyCase(
        {
            name: Format(
                name, f.summary, f.block_size, f.block_bytes, f.ggml_type is not None, f.encodable
            )
            for name, f in _NAMED.items()
        }
    )
)


def find_layout(call: str, name: object) -> Layout:
    """The layout of the format that a user named, in any case."""
    if not isinstance(name, str):
        raise TypeError(f"{call}: format must be a name such as 'q4_k', got {type(name).__name__}")
    if name not in FORMATS:
        raise ValueError(f"{call}: unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    return _NAMED[name.lower()]
