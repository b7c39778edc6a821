"""`QuantizedArray`, and the way back to floats."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NoReturn, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._checks import check_type, integer
from ..device.choice import device_for, on_host
from ..device.protocol import Device
from ..formats.layout import Layout
from ..formats.matrix import Quantized
from ..formats.scaled import Scaled, unscaled
from ..formats.storage import Storage
from ..formats.table import find_layout
from .arguments import as_array, as_real_array, float_dtype
from .indexing import select_rows


class QuantizedArray:
    """An immutable array of weights of shape (..., N, K), quantized in blocks along K.

    Get one from `quantize`, `load` or `QuantizedArray.from_blocks`. `x @ q.T`, `g @ q` and `q @ v`
    multiply by it, and `np.asarray(q)` dequantizes it. Any axis but K can be indexed; as in NumPy,
    a run of neighbouring rows shares the memory of the whole.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> q = nmm.quantize(np.ones((3, 64), np.float32), "q4_0")
    >>> q, q.nbytes
    (QuantizedArray(shape=(3, 64), format='q4_0'), 108)
    >>> np.ones(64, np.float32) @ q[1:].T
    array([64., 64.], dtype=float32)
    """

    __module__ = "numbamm"
    __slots__ = (
        "__weakref__",
        "_device_id",
        "_experts",
        "_first_row",
        "_header",
        "_last_product",
        "_matrix",
        "_shape",
        "_storage",
    )
    __array_ufunc__ = None  # or NumPy would dequantize the whole array for `x @ q`
    _is_quantized = True
    _storage: Storage  # or a GPU's own kind, which has all but `panels`
    _device_id: int | None
    _first_row: int
    _header: NDArray[np.int64] | None  # as `@njit` code holds it
    _shape: tuple[int, ...]
    _matrix: Quantized  # all of its rows, as devices take them
    _last_product: tuple[object, Callable[[Any], NDArray[Any]]] | None  # `qmatmul` keeps it
    _experts: Any  # the CPU's stack of its matrices, which `gather_qmatmul` keeps

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a QuantizedArray with quantize, load or QuantizedArray.from_blocks")

    @classmethod
    def _over(cls, storage: Any, shape: tuple[int, ...], first_row: int = 0) -> "QuantizedArray":
        array = object.__new__(cls)
        array._storage, array._shape, array._first_row = storage, shape, first_row
        array._matrix = Quantized(storage, first_row, math.prod(shape[:-1]), shape[-1])
        array._last_product = array._header = array._experts = None
        array._device_id = None if isinstance(storage, Storage) else storage.device_id
        return array

    @classmethod
    def from_blocks(
        cls,
        blocks: ArrayLike,
        format: str,
        *,
        shape: Sequence[int] | None = None,
        scale: ArrayLike | None = None,
    ) -> "QuantizedArray":
        """Make an array from GGUF's bytes.

        Parameters
        ----------
        blocks : uint8 array of shape (..., N, bytes per row)
            It is copied, unless it lies in a read-only `np.memmap`, which is read on first use.
        format : str
            A name in `FORMATS`, of a format that GGUF has.
        shape : sequence of int, optional
            The logical shape, if the rows were padded to whole blocks.
        scale : float, or array that broadcasts to (..., N, 1), optional
            Multiplies the weights, as the tensor `LAYER.scale` does in a GGUF file.
        """
        layout = find_layout("from_blocks", format)
        _require_gguf("from_blocks", layout)
        array = cls._of_blocks("from_blocks", layout, blocks, shape)
        return array if scale is None else array._with_scale(scale, "from_blocks")

    @classmethod
    def _of_blocks(
        cls,
        call: str,
        layout: Layout,
        blocks: ArrayLike,
        shape: Sequence[int] | None,
        group_size: int | None = None,
        order: NDArray[np.intp] | None = None,
    ) -> "QuantizedArray":
        data = as_array(call, "blocks", blocks)
        if data.dtype != np.uint8:
            raise TypeError(f"{call}: blocks must be uint8, got {data.dtype}")
        if data.ndim == 0 or data.shape[-1] % layout.block_bytes:
            raise ValueError(
                f"{call}: a row of {layout.name} is a multiple of {layout.block_bytes} bytes,"
                f" got shape {data.shape}"
            )
        *leading, row_bytes = data.shape
        count = row_bytes // layout.block_bytes
        padded = (*leading, count * layout.block_size)
        if shape is not None and not isinstance(shape, Sequence | np.ndarray):
            raise TypeError(f"{call}: shape must be a sequence, got {type(shape).__name__}")
        sizes = tuple(integer(call, "shape", n) for n in (padded if shape is None else shape))
        fits = sizes and sizes[-1] >= 0 and layout.blocks_in(sizes[-1]) == count
        if not fits or sizes[:-1] != padded[:-1]:
            raise ValueError(
                f"{call}: the blocks hold shape {padded}, of which only the last block of each"
                f" row may be padding, got shape {sizes}"
            )
        rows = data.reshape(math.prod(leading), row_bytes)
        return cls._over(Storage.from_blocks(layout, rows, group_size, order), sizes)

    def _with_scale(self, scale: ArrayLike, call: str = "load") -> "QuantizedArray":
        """An array that has just been made of a GGUF format's blocks, times `scale`."""
        values, shape = as_real_array(call, "scale", scale), (*self._shape[:-1], 1)
        try:
            by_row = np.broadcast_to(values, shape).astype(np.float32).reshape(-1)
        except ValueError:
            raise ValueError(
                f"{call}: scale must broadcast to {shape}, got {values.shape}"
            ) from None
        if not self.size or (by_row == 1).all():
            return self
        return self._over(self._storage.times(by_row), self._shape)

    @staticmethod
    def _restore(description: dict[str, Any], parts: dict[str, NDArray[Any]]) -> "QuantizedArray":
        """Pickles name this method, so it stays for ever."""
        from .stored import put_together  # that module needs this one

        return put_together(description, parts)

    @overload
    def to_blocks(self, *, return_scale: Literal[False] = False) -> NDArray[np.uint8]: ...

    @overload
    def to_blocks(
        self, *, return_scale: Literal[True]
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]: ...

    def to_blocks(self, *, return_scale: bool = False) -> Any:
        """A copy in GGUF's bytes, of shape (..., N, bytes per row), with K padded.

        With `return_scale`, also the float32 scale that multiplies them, as `from_blocks` takes
        it. Its shape is (..., 1, 1), or (..., N, 1) if the rows of a matrix differ in it.

        Raises ValueError for a format that GGUF lacks, or if a scale other than 1 would be lost.
        """
        layout = self._storage.layout
        _require_gguf("to_blocks", unscaled(layout))
        blocks, scale = self._blocks(), np.ones((*self._shape[:-1], 1), np.float32)
        if isinstance(layout, Scaled):
            blocks, scale = layout.detach(blocks)
        if return_scale:
            is_by_matrix = self.ndim > 1 and (scale == scale[..., :1, :]).all()
            return blocks, scale[..., :1, :].copy() if is_by_matrix else scale
        if (scale != 1).any():
            raise ValueError(
                f"to_blocks: these {layout.name} blocks are not the weights without their scale;"
                " write blocks, scale = q.to_blocks(return_scale=True)"
            )
        return blocks

    def _blocks(self) -> NDArray[np.uint8]:
        data = self._storage.blocks(np.arange(self._rows) + self._first_row)
        return data.reshape(*self._shape[:-1], data.shape[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def format(self) -> str:
        """The format's name, in lower case."""
        return self._storage.layout.name

    @property
    def bits(self) -> int:
        """The width of a weight's code. The scales come on top."""
        return self._storage.layout.bits

    @property
    def group_size(self) -> int:
        """How many neighbouring weights of a row share a scale; K if they all do."""
        return self._storage.group_size

    @property
    def nbytes(self) -> int:
        """The size of the blocks, padding included."""
        layout = unscaled(self._storage.layout)
        return self._rows * layout.blocks_in(self._shape[-1]) * layout.block_bytes

    @property
    def T(self) -> "Transposed":
        """The right-hand side of `x @ q.T`."""
        return Transposed(self)

    def __len__(self) -> int:
        return self._shape[0]

    def __iter__(self) -> Iterator["QuantizedArray"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> "QuantizedArray":
        chosen = select_rows(self._shape, key)
        shape, rows = (*chosen.shape, self._shape[-1]), chosen.reshape(-1) + self._first_row
        if rows.size and (np.diff(rows) == 1).all():
            return self._over(self._storage, shape, int(rows[0]))
        return self._over(self._storage.take(rows), shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a QuantizedArray can't be viewed as floats without a copy")
        floats: NDArray[Any] = on_host(dequantize(self))
        return floats.astype(np.float32 if dtype is None else dtype, copy=False)

    def __matmul__(self, v: ArrayLike) -> Any:
        from .matmul import matmul  # that module needs this one

        return matmul(self, v)

    def __rmatmul__(self, g: ArrayLike) -> Any:
        from .matmul import matmul  # that module needs this one

        return matmul(g, self)

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("a QuantizedArray can't be compared; compare dequantize(q), or use `is`")

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        # Lasting names and documented bytes only, so that pickles outlive any change inside.
        if self._storage.layout.ggml_type is None:
            from .stored import take_apart  # that module needs this one

            return QuantizedArray._restore, take_apart(self)
        restore = functools.partial(QuantizedArray.from_blocks, shape=self._shape)
        return restore, (self.to_blocks(), self.format)

    def __copy__(self) -> "QuantizedArray":
        return self

    def __deepcopy__(self, memo: Any) -> "QuantizedArray":
        return self

    def __repr__(self) -> str:
        place = "" if self._device_id is None else f", gpu={self._device_id}"
        return f"QuantizedArray(shape={self._shape}, format={self.format!r}{place})"

    @property
    def _rows(self) -> int:
        return self._matrix.rows

    def _to(self, device: Device) -> "QuantizedArray":
        if self._device_id is not None or device.id is None:
            return self
        with device:
            storage, first_row, _, _ = device.matrix(self._matrix)
        return self._over(storage, self._shape, first_row)


class Transposed:
    """`q.T`, which exists to be multiplied by."""

    __slots__ = ("T",)
    __array_ufunc__ = None
    __eq__, __hash__ = QuantizedArray.__eq__, object.__hash__
    _is_quantized = True

    def __init__(self, array: QuantizedArray) -> None:
        self.T = array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.T.shape[::-1]

    def __rmatmul__(self, x: ArrayLike) -> NDArray[Any]:
        from .qmatmul import qmatmul  # that module needs this one

        return qmatmul(x, self.T)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("q.T is for x @ q.T; for its values, write dequantize(q).T")

    def __repr__(self) -> str:
        return f"{self.T!r}.T"


def dequantize(q: QuantizedArray, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """The weights that a quantized array stands for.

    Parameters
    ----------
    q : QuantizedArray
    dtype : float16, bfloat16, float32 or float64
        GGUF's formats give exactly ggml's float32 values. Other dtypes are converted from float32.

    Returns
    -------
    ndarray of shape `q.shape`
        A CuPy array if `q` is on a GPU.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> nmm.dequantize(nmm.quantize([[-8.0, 0.0, 3.0]], "q4_0"))
    array([[-8.,  0.,  3.]], dtype=float32)
    """
    check_type("dequantize", "q", q, QuantizedArray)
    chosen = float_dtype("dequantize", dtype)
    with device_for("dequantize", resident=q) as device:
        out = np.empty(q.shape, chosen) if q._device_id is None else device.empty(q.shape, chosen)
        if out.size:
            device.dequantize(q._matrix, chosen)(out)
        floats: NDArray[Any] = device.deliver(out, out)
        return floats


def _require_gguf(call: str, layout: Layout) -> None:
    if layout.ggml_type is None:
        raise ValueError(
            f"{call}: GGUF has no {layout.name} blocks; save such an array to safetensors, or"
            " quantize it again in a format whose `in_gguf` is true"
        )
