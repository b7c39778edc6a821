"""`KVCache`, and attention over it."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..cpu.transformer.attention import attend
from ..cpu.transformer.ring import MAX_HEAD_SIZE, MAX_LENGTH, Ring
from ..gpu.context import Context
from ..gpu.transformer.ring import Ring as DeviceRing
from ..ops.arguments import BFLOAT16, integer, native, real_number
from ..ops.operands import find_context
from ..ops.placement import refuse_in_recording
from . import on_gpu
from .functional import as_rows, narrowed, widened

_CHUNK = 64  # tokens that are stored at once
_DTYPES = [*map(np.dtype, (np.float16, BFLOAT16, np.int8, np.float32))]


class KVCache:
    """One layer's keys and values, in a ring that keeps the last `length` positions.

    It belongs to one thread at a time. `copy.deepcopy` forks it. If it is given its first
    tokens on a GPU, it moves there for good.

    Parameters
    ----------
    heads : int
        Of keys and values.
    head_size : int
    length : int
        Up to 262,144.
    dtype : float16, bfloat16, int8 or float32
        float16 saturates at 65504. int8 has a scale for each head and position.
    batch : int
        How many sequences advance together.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> cache = nmm.nn.KVCache(heads=2, head_size=64, length=100, dtype=np.int8)
    >>> x = np.ones((3, 2, 64), np.float32)
    >>> nmm.nn.attention(x, x, x, cache).shape, cache.position
    ((3, 2, 64), 3)
    """

    __module__ = "numbamm.nn"

    def __init__(
        self,
        heads: int,
        head_size: int,
        length: int,
        dtype: DTypeLike = np.float16,
        *,
        batch: int = 1,
    ) -> None:
        self._ring: Ring | DeviceRing = Ring(
            _size("KVCache", "batch", batch),
            _size("KVCache", "heads", heads),
            _size("KVCache", "head_size", head_size, MAX_HEAD_SIZE),
            cache_length("KVCache", "length", length),
            cache_dtype("KVCache", "dtype", dtype),
            _CHUNK,
        )
        self._position = np.zeros(1, np.int64)
        self._device_id: int | None = None

    @property
    def position(self) -> int:
        """How many tokens it has been given, which is the next one's offset for `rope`."""
        return self._position.item()

    @property
    def length(self) -> int:
        return self._ring.length

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._ring.dtype

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._ring.arrays)

    def reset(self) -> None:
        """Forget everything."""
        self._position[0] = 0

    def __repr__(self) -> str:
        return f"<KVCache of {self.length} positions in {self.dtype}, at {self.position}>"

    def __reduce__(self) -> Any:
        raise TypeError("a KVCache can't be pickled: its layout depends on the processor")

    def __deepcopy__(self, memo: Any) -> "KVCache":
        ring = self._ring
        copy = KVCache(ring.heads, ring.head_size, ring.length, ring.dtype, batch=ring.batch)
        if context := self._device_id is not None and find_context("KVCache", resident=self):
            on_gpu.copy_ring(context, self._ring_on(context), copy._ring_on(context))
        else:
            assert isinstance(ring, Ring)
            assert isinstance(copy._ring, Ring)
            for new, old in zip(copy._ring.arrays, ring.arrays, strict=True):
                np.copyto(new, old)
        copy._position[0] = self.position
        return copy

    def _ring_on(self, context: Context) -> DeviceRing:
        ring = self._ring
        if isinstance(ring, DeviceRing):
            return ring
        if self.position:
            raise ValueError(
                f"attention: this call is on a GPU, but the cache holds {self.position} positions"
                " on the host; reset it, or use another"
            )
        with context:
            sizes = ring.batch, ring.heads, ring.head_size, ring.length
            self._ring = DeviceRing(context, *sizes, ring.dtype, _CHUNK)
        self._device_id = context.device.id
        return self._ring


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cache: KVCache | None = None,
    *,
    scale: float | None = None,
) -> NDArray[Any]:
    """Causal attention: each token sees itself and those before it.

    A token's result has the same bits at any thread count, however tokens are cut into calls.

    Parameters
    ----------
    q : array of shape (..., tokens, heads, D)
        float32, float16 or bfloat16.
    k, v : arrays of shape (..., tokens, kv_heads, D)
        `kv_heads` divides `heads`, and neighbouring query heads share one.
    cache : KVCache, optional
        `k` and `v` are added to it, and each token sees the last `cache.length` positions.
    scale : float, optional
        Multiplies the scores. The default is `D ** -0.5`.

    Returns
    -------
    ndarray with `q`'s shape and dtype

    Examples
    --------
    >>> import numpy as np, numbamm as nmm
    >>> v = np.float32([2, 4, 9]).reshape(3, 1, 1)
    >>> nmm.nn.attention(0 * v, v, v).ravel()  # equal scores give a running mean
    array([2., 3., 5.], dtype=float32)
    """
    queries = as_rows("attention", "q", q, "tokens", "heads", "D")
    keys = as_rows("attention", "k", k, "tokens", "kv_heads", "D")
    values = as_rows("attention", "v", v, "tokens", "kv_heads", "D")
    *leading, tokens, heads, size = queries.shape
    batch, shared = math.prod(leading), keys.shape[-2]
    if not keys.shape == values.shape == (*leading, tokens, shared, size) or (
        heads % shared if shared else heads
    ):
        raise ValueError(
            f"attention: k and v must have q's shape, {queries.shape}, but for heads, of which"
            f" they may have a divisor; got {keys.shape} and {values.shape}"
        )
    factor = max(size, 1) ** -0.5 if scale is None else real_number("attention", "scale", scale)
    if not 1e-30 <= factor <= 1e30:
        raise ValueError(f"attention: scale must be from 1e-30 to 1e30, got {factor}")
    if cache is not None and not isinstance(cache, KVCache):
        raise TypeError(f"attention: cache must be a KVCache or None, got {type(cache).__name__}")
    context = find_context("attention", q, k, v, resident=cache)
    if context and cache is not None:
        refuse_in_recording("advance a KVCache: every replay would be at one position")
    if cache is None:
        if not queries.size:
            return (
                on_gpu.empty(context, queries)
                if context
                else np.empty(queries.shape, native(queries.dtype))
            )
        _size("attention", "D", size, MAX_HEAD_SIZE)
        length = cache_length("attention", "tokens", tokens)
        cache = KVCache(shared, size, length, np.float32, batch=batch)
    ring = cache._ring
    if (batch, shared, size) != (ring.batch, ring.heads, ring.head_size) or not heads:
        raise ValueError(
            f"attention: the cache is for a batch of {ring.batch} with {ring.heads} heads of"
            f" {ring.head_size}, got q of shape {queries.shape} and k of shape {keys.shape}"
        )
    if context:
        ring = cache._ring_on(context)
        result = on_gpu.attention(context, queries, keys, values, ring, cache.position, factor)
        cache._position[0] += tokens
        return result
    assert isinstance(ring, Ring)
    out, dtype = np.empty(queries.shape, np.float32), queries.dtype
    queries, keys, values = widened(queries), widened(keys), widened(values)
    if tokens > _CHUNK:
        for first in range(0, tokens, _CHUNK):
            part = np.s_[..., first : first + _CHUNK, :, :]
            out[part] = attention(queries[part], keys[part], values[part], cache, scale=factor)
    elif tokens:
        widths = heads * size, shared * size
        attend(ring, cache._position, queries, keys, values, widths, factor, out)
        cache._position[0] = cache.position + tokens
    return narrowed(out, dtype)


def cache_dtype(call: str, name: str, dtype: Any) -> np.dtype[Any]:
    try:
        chosen: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError):
        chosen = np.dtype(object)
    if chosen not in _DTYPES:
        raise TypeError(f"{call}: {name} must be float16, bfloat16, int8 or float32, got {dtype!r}")
    return chosen


def cache_length(call: str, name: str, length: Any) -> int:
    return _size(call, name, length, MAX_LENGTH)


def _size(call: str, name: str, value: Any, most: int = 1 << 31) -> int:
    if not 1 <= integer(call, name, value) <= most:
        raise ValueError(f"{call}: {name} must be from 1 to {most}, got {value}")
    return int(value)
