"""The terms in which a format is described."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._integers import ceildiv
from .blocks import Block, NumpyBlocks, Reader, Word, interleave
from .recoding import Recoding


class Codebook(NamedTuple):
    """What an encoder needs of a format in which an index picks several weights from a grid.

    Each weight also has a flag. It is the sign, or it moves the value down by 1 instead of up.
    """

    levels: tuple[int, ...]
    points: Callable[[], NDArray[np.uint8]]  # places in `levels`, a row for each index
    unit: float  # `d` over the float16 that is stored
    high: Reader | None  # the indices' upper bits; their low bytes are the field `qs`
    # The bits to set for a block's flags and for its float16, all given as uint32.
    write: Callable[[Sequence[Any], Any], Iterator[tuple[Word, Any]]]
    even_signs: bool = False  # whether each eight weights must have an even number of flags
    shift_span: int = 0  # how many weights move together, or 0 if the flags are signs


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Layout:
    """A format: `weight = d * scale * value(code) - dmin * minimum`.

    `d` and `dmin` belong to a block, and `scale` and `minimum` to a group within it; any of them
    may be absent. The readers of codes, scales and minimums take a block and an index, and give
    four unsigned values in the bytes of one word.
    """

    name: str
    summary: str
    ggml_type: int | None = None
    parameters: Mapping[str, int | str] = field(default_factory=dict)  # of a format with variants
    encodable: bool = True

    recoding: Recoding | None = None  # from GGUF's bytes to those that `fields` describes
    fields: np.dtype[np.void]
    streams: Mapping[str, int] = field(default_factory=dict)  # fields that are `interleave`d first
    block_size: int  # 32, 64, 128 or 256
    group_size: int = 32  # 16 or 32, unless there is `by_column`

    bits: int
    codes: Reader
    codebook: Codebook | None = None  # if `codes` looks them up with `Block.entry`
    # A code's value is `levels[code]`, or `small_float(block, code)`, or else `code - zero`.
    levels: tuple[float, ...] | None = None  # at most 16
    small_float: Callable[[Block, Any], Any] | None = None
    zero: int = 0
    top_code: int | None = None  # if the bits can't all be set

    d: Callable[[Block], Any] | None = lambda block: block.number("d")
    scales: Reader | None = None  # counted from the start of `scale_range`
    scale_range: tuple[int, int] = (1, 1)
    float_scale: Reader | None = None  # instead of `scales`: one group's, as float32
    dmin: Callable[[Block], Any] | None = None
    minimums: Reader | None = None  # below 128
    # Instead of all these, for scales that integer sums can't follow: from a value to its weight.
    by_column: Callable[[Block, int, Any], Any] | None = None

    def __repr__(self) -> str:
        return " ".join([self.name, *(f"{key}={value}" for key, value in self.parameters.items())])

    @property
    def block_bytes(self) -> int:
        return self.fields.itemsize

    @property
    def groups(self) -> int:
        return self.block_size // self.group_size

    @property
    def scale_span(self) -> int:
        """How many weights share a scale."""
        has_groups = self.scales or self.float_scale or self.by_column
        return self.group_size if has_groups else self.block_size

    @property
    def from_grid(self) -> bool:
        return self.codebook is not None

    @property
    def needs_floats(self) -> bool:
        """Whether products must keep their activations in floats."""
        return bool(self.small_float or self.by_column)

    @property
    def value_range(self) -> tuple[float, float]:
        if self.levels:
            return min(self.levels), max(self.levels)
        return -self.zero, (self.top_code or (1 << self.bits) - 1) - self.zero

    def blocks_in(self, columns: int) -> int:
        """The blocks in a row of this many weights; the last may be padded."""
        return ceildiv(columns, self.block_size)

    @cached_property
    def group_order(self) -> list[int]:
        """The groups, with those whose codes share words next to each other."""
        if self.float_scale:  # float sums must keep one order
            return [*range(self.groups)]
        return sorted(range(self.groups), key=lambda group: self._words_of(group)[0])

    @cached_property
    def word_order(self) -> list[Word]:
        """Every element of every field: the numbers, then the rest as the groups need them."""
        names = self.fields.names or ()
        numbers = [(name, 0) for name in names if not self.fields[name].shape]
        needed = [word for group in self.group_order for word in self._words_of(group)]
        every = [(name, i) for name in names for i in range(sum(self.fields[name].shape))]
        return [*dict.fromkeys(numbers + needed + every)]

    def signed_scales(self, block: Block, index: int) -> Any:
        """Four groups' scales as the signed bytes of a word."""
        assert self.scales
        return (self.scales(block, index).view(np.int8) + self.scale_range[0]).view(np.uint32)

    def weights(self, block: Block, index: int) -> list[Any]:
        """Four columns as float32, by the same operations as ggml's, and so with its bits."""
        group = 4 * index // self.group_size
        scale, codes = self.scale_of(block, group), self.codes(block, index)
        values = [self.value_of(block, codes >> 8 * byte & 255) for byte in range(4)]
        if self.by_column:
            return [self.by_column(block, 4 * index + i, value) for i, value in enumerate(values)]
        columns = [scale * value for value in values]
        if not self.dmin:
            return columns
        offset = self.offset_of(block, group)
        return [column - offset for column in columns]

    def scale_of(self, block: Block, group: int) -> Any:
        """`d * scale`, as float32."""
        scale = self.d(block) if self.d else 1.0
        if self.scales:
            scale = scale * _byte_as_float(self.signed_scales(block, group // 4), group % 4)
        return scale * self.float_scale(block, group) if self.float_scale else scale

    def offset_of(self, block: Block, group: int) -> Any:
        """`dmin * minimum`, as float32."""
        assert self.dmin
        if not self.minimums:
            return self.dmin(block)
        return self.dmin(block) * _byte_as_float(self.minimums(block, group // 4), group % 4)

    def decode(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The plain NumPy decoder: bytes (rows, bytes per row) to weights (rows, padded K)."""
        if self.recoding:
            data = self.recoding.apply(data)
        records = data.copy().view(self.fields).reshape(-1)
        for name, width in self.streams.items():
            records[name] = interleave(records[name], width)
        block = NumpyBlocks(records)
        columns = [c for index in range(self.block_size // 4) for c in self.weights(block, index)]
        width = data.shape[1] // self.block_bytes * self.block_size
        return np.stack(columns, axis=1).reshape(len(data), width)

    def value_of(self, block: Block, code: Any) -> Any:
        """`value(code)`, as float32."""
        if self.levels:
            return block.take(np.array(self.levels, np.float32), code)
        if self.small_float:
            return self.small_float(block, code)
        return (code.view(np.int32) - self.zero).astype(np.float32)

    def _words_of(self, group: int) -> list[Word]:
        block, count = NumpyBlocks(np.zeros(1, self.fields)), self.group_size // 4
        for index in range(group * count, (group + 1) * count):
            self.codes(block, index)
        for reader, index in (
            (self.scales, group // 4),
            (self.minimums, group // 4),
            (self.float_scale, group),
        ):
            if reader:
                reader(block, index)
        return block.reads


def _byte_as_float(word: Any, place: int) -> Any:
    return (word.view(np.int32) << 24 - 8 * place >> 24).astype(np.float32)
