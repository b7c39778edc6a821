"""`KVCache`, and attention over it."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._arrays import BFLOAT16, FLOAT16, FLOAT32
from .._checks import integer_within, number_within
from ..device.choice import CPU, device_for, refuse_in_recording
from ..device.protocol import MAX_CACHE_LENGTH, MAX_HEAD_SIZE, Device
from ..ops.arguments import as_dtype
from .functional import as_rows, result_like

_CHUNK = 64  # tokens that are stored at once
_MOST = 1 << 31
_FLOAT16_MOST = float(np.finfo(np.float16).max)
_DTYPES = FLOAT16, BFLOAT16, np.dtype(np.int8), FLOAT32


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
        float16 refuses values beyond 65504. int8 has a scale for each head and position.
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
        self._batch = integer_within("KVCache", "batch", batch, 1, _MOST)
        self._heads = integer_within("KVCache", "heads", heads, 1, _MOST)
        self._head_size = integer_within("KVCache", "head_size", head_size, 1, MAX_HEAD_SIZE)
        self._length = cache_length("KVCache", "length", length)
        self._dtype, self._position = cache_dtype("KVCache", "dtype", dtype), 0
        self._move_to(CPU)

    @property
    def position(self) -> int:
        """How many tokens it has been given, which is the next one's offset for `rope`."""
        return self._position

    @property
    def length(self) -> int:
        return self._length

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return self._rings.nbytes

    def reset(self) -> None:
        """Forget everything."""
        self._position = 0

    def __repr__(self) -> str:
        return f"<KVCache of {self.length} positions in {self.dtype}, at {self.position}>"

    def __reduce__(self) -> Any:
        raise TypeError("a KVCache can't be pickled: its layout depends on the processor")

    def __deepcopy__(self, memo: Any) -> "KVCache":
        twin = object.__new__(KVCache)
        twin.__dict__ |= self.__dict__
        with CPU if self._device_id is None else device_for("KVCache", resident=self):
            twin._rings = self._rings.copy(self._position)
        return twin

    def _move_to(self, device: Device) -> None:
        if self._position:
            raise ValueError(
                f"attention: this call is on a GPU, but the cache holds {self.position} positions"
                " on the host; reset it, or use another"
            )
        sizes = self._batch, self._heads, self._head_size, self._length
        self._rings, self._device_id = device.rings(*sizes, self._dtype, _CHUNK), device.id


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cache: KVCache | None = None,
    *,
    scale: float | None = None,
) -> NDArray[Any]:
    """Causal attention: each token sees itself and those before it.

    On the CPU, a token's result has the same bits at any thread count, however tokens are cut
    into calls.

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
    factor = number_within(
        "attention", "scale", max(size, 1) ** -0.5 if scale is None else scale, 1e-30, 1e30
    )
    if cache is not None and not isinstance(cache, KVCache):
        raise TypeError(f"attention: cache must be a KVCache or None, got {type(cache).__name__}")
    with device_for("attention", q, k, v, resident=cache) as device:
        out = device.empty(queries.shape, FLOAT32)
        if cache is None and not out.size:
            return result_like(device, out, queries)
        if cache is None:
            integer_within("attention", "D", size, 1, MAX_HEAD_SIZE)
            length = cache_length("attention", "tokens", tokens)
            cache = KVCache(shared, size, length, np.float32, batch=batch)
        elif device is not CPU:
            refuse_in_recording("advance a KVCache: every replay would be at one position")
        if (batch, shared, size) != (cache._batch, cache._heads, cache._head_size) or not heads:
            raise ValueError(
                f"attention: the cache is for a batch of {cache._batch} with {cache._heads} heads"
                f" of {cache._head_size}, got q of shape {queries.shape} and k of shape"
                f" {keys.shape}"
            )
        if cache._device_id != device.id:
            cache._move_to(device)
        inputs = [device.put(array, FLOAT32) for array in (queries, keys, values)]
        if cache._dtype == np.float16:
            _check_range(*inputs[1:])
        if tokens > _CHUNK:
            for first in range(0, tokens, _CHUNK):
                part = np.s_[..., first : first + _CHUNK, :, :]
                chunks = [device.put(array[part], FLOAT32) for array in inputs]
                result = device.empty(chunks[0].shape, FLOAT32)
                _attend(device, cache, factor, *chunks, result)
                device.fill(out[part], result)
        elif tokens:
            _attend(device, cache, factor, *inputs, out)
        return result_like(device, out, queries)


def _check_range(*arrays: Any) -> None:
    """On a GPU, where looking would stall the stream, such values give NaN instead."""
    for array in arrays:
        if isinstance(array, np.ndarray) and not np.vdot(array, array) < _FLOAT16_MOST**2:  # quick
            peak = np.abs(array).max(where=np.isfinite(array), initial=0)
            if peak > _FLOAT16_MOST:
                raise ValueError(
                    f"attention: k or v reaches {peak:g}, and a float16 cache holds"
                    f" {_FLOAT16_MOST:g} at most; use bfloat16 or float32"
                )


def _attend(device: Device, cache: KVCache, scale: float, *buffers: Any) -> None:
    q, k, v, out = buffers
    (tokens, heads, size), shared = q.shape[-3:], cache._heads
    places = np.empty((cache._batch, 4), np.int64)
    places[:, :3], places[:, 3] = cache._rings.table, cache._position
    plan = device.attention(
        *(cache._batch, tokens, heads, shared, size, cache._dtype),
        pitches=(heads * size, shared * size, shared * size),
        scale=scale,
        longest=cache._length,
    )
    plan(q, k, v, None, None, None, device.put(places, places.dtype), out)
    cache._position += tokens


def cache_dtype(call: str, name: str, dtype: Any) -> np.dtype[Any]:
    return as_dtype(call, name, dtype, _DTYPES, "float16, bfloat16, int8 or float32")


def cache_length(call: str, name: str, length: Any) -> int:
    return integer_within(call, name, length, 1, MAX_CACHE_LENGTH)
