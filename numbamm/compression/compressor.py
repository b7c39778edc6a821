"""Top-k compression with a memory of what has not yet been sent."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..gpu.context import Context
from ..gpu.tensor import Tensor
from ..ops import placement
from ..ops.arguments import BFLOAT16, FLOAT_DTYPES, integer, native, real_number
from . import exchange, state
from .average import average_gradients
from .config import GradientCompressionConfig, flag
from .packet import CompressedGradient
from .passes import GpuPasses, HostPasses
from .state import Memory
from .values import Encoded, working_dtype

_UNNAMED = ""


class _Step(NamedTuple):
    """A tensor's packet, and all that is needed to commit it. Making one changes no state."""

    packet: CompressedGradient
    memory: Memory
    commit: Callable[[], None] | None  # updates the memory's arrays
    from_device: bool

    def beside_gradient(self, mean: NDArray[Any]) -> Any:
        if self.memory.context is None or not self.from_device:
            return mean
        with self.memory.context as context:
            return placement.export(context, context.tensor(mean))


class GradientCompressor:
    """Keeps the largest elements of each gradient, and carries the rest into the next step.

    Each worker has its own, used by one thread at a time. A call that raises changes nothing.
    For CuPy gradients, or in a `Gpu` block, the work and the residuals are on the GPU.

    Parameters
    ----------
    config : GradientCompressionConfig
        If it is not enabled, gradients pass through whole and the other settings do nothing.
    error_feedback : bool
        Add what was not sent, the residual, to the next gradient of the same name.
    momentum : float
        From 0 to below 1: Deep Gradient Compression's momentum correction and masking. The packets
        then include momentum, so the optimizer must not add its own. Needs `error_feedback`.
    warmup_steps : int
        The fraction sent falls geometrically to `top_k_fraction` over this many steps.
    value_dtype : {None, "bfloat16", "int8"}
        Round the values that are sent. With `error_feedback`, the error joins the residual.

    Examples
    --------
    >>> import numbamm as nmm
    >>> config = nmm.GradientCompressionConfig(enabled=True, top_k_fraction=0.25)
    >>> compressor = nmm.GradientCompressor(config)
    >>> gradient = [4.0, -3.0, 2.0, 1.0]
    >>> compressor.compress(gradient, name="w").to_dense()
    array([4., 0., 0., 0.])
    >>> compressor.compress(gradient, name="w").to_dense()
    array([ 0., -6.,  0.,  0.])
    >>> compressor.state_dict()["residual/w"]
    array([4., 0., 4., 2.])
    """

    def __init__(
        self,
        config: GradientCompressionConfig,
        error_feedback: bool = True,
        *,
        momentum: float = 0.0,
        warmup_steps: int = 0,
        value_dtype: DTypeLike | None = None,
    ) -> None:
        call = "GradientCompressor"
        if not isinstance(config, GradientCompressionConfig):
            got = type(config).__name__
            raise TypeError(f"{call}: config must be a GradientCompressionConfig, got {got}")
        error_feedback = flag(call, "error_feedback", error_feedback)
        momentum = real_number(call, "momentum", momentum)
        if not 0 <= momentum < 1:
            raise ValueError(f"{call}: momentum must be from 0 to below 1, got {momentum}")
        if momentum and not error_feedback:
            raise ValueError(f"{call}: momentum needs error_feedback")
        if integer(call, "warmup_steps", warmup_steps) < 0:
            raise ValueError(f"{call}: warmup_steps must be at least 0, got {warmup_steps}")
        rounding = _value_dtype(call, value_dtype)
        self._config, self._momentum, self._warmup_steps = config, momentum, int(warmup_steps)
        self._rounding = rounding if config.enabled else None
        kept = {"residual": error_feedback, "velocity": momentum > 0}
        self._fields = tuple(field for field in kept if kept[field] and config.enabled)
        self._memories: dict[str, Memory] = {}
        self._bytes_sent = 0

    @property
    def config(self) -> GradientCompressionConfig:
        """The config that it was made with."""
        return self._config

    @property
    def bytes_sent(self) -> int:
        """The total size of this rank's `allreduce` messages; each goes to every other rank."""
        return self._bytes_sent

    @overload
    def compress(self, gradient: Mapping[str, ArrayLike]) -> dict[str, CompressedGradient]: ...
    @overload
    def compress(self, gradient: ArrayLike, name: str | None = None) -> CompressedGradient: ...
    def compress(self, gradient: Any, name: str | None = None) -> Any:
        """Take one step: a packet for an array, or a dict of packets for a dict of arrays.

        Parameters
        ----------
        gradient : array_like of float, or a dict of them
        name : str, optional
            Which tensor an array is. Those without a name share one residual.

        Raises
        ------
        ValueError
            If a gradient is not finite, or its shape is not the one that its name had before.
        """
        steps = self._prepare("GradientCompressor.compress", gradient, name)
        self._commit(steps)
        return _as_given(gradient, {key: step.packet for key, step in steps.items()})

    @overload
    def allreduce(
        self, gradient: Mapping[str, ArrayLike], comm: Any
    ) -> dict[str, NDArray[Any]]: ...
    @overload
    def allreduce(
        self, gradient: ArrayLike, comm: Any, name: str | None = None
    ) -> NDArray[Any]: ...
    def allreduce(self, gradient: Any, comm: Any, name: str | None = None) -> Any:
        """Compress on every rank, and give each the dense mean of all the packets, bit for bit.

        If any rank's input is bad, or the ranks disagree on names or shapes, every rank raises the
        same error and no state changes. A CuPy gradient's mean is a CuPy array.

        Parameters
        ----------
        gradient, name
            As for `compress`.
        comm : mpi4py.MPI.Intracomm
        """
        exchange.check_communicator(comm)
        outcome: tuple[bytes, str] | Exception
        try:
            steps = self._prepare("GradientCompressor.allreduce", gradient, name)
            own = {key: step.packet for key, step in steps.items()}
            outcome = exchange.pack(own)
        except Exception as error:  # the other ranks are waiting to hear from this one
            outcome = error
        messages, me = exchange.exchange(comm, outcome), comm.Get_rank()
        means = average_gradients(
            own if rank == me else exchange.unpack(message, own)
            for rank, message in enumerate(messages)
        )
        results = {key: step.beside_gradient(means[key]) for key, step in steps.items()}
        self._commit(steps)
        self._bytes_sent += messages[me].size
        return _as_given(gradient, results)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of the state, as a flat and versioned dict of arrays. It holds no settings."""
        return state.save(self._memories)

    def load_state_dict(self, state_dict: Mapping[str, ArrayLike], /) -> None:
        """Replace the state with a copy of one from `state_dict`.

        Raises
        ------
        FormatError
            If it is damaged, or was saved by a compressor that keeps other arrays.
        """
        self._memories = state.load(state_dict, self._fields)

    def _prepare(self, call: str, gradient: Any, name: str | None) -> dict[str, _Step]:
        if not isinstance(gradient, Mapping):
            gradient = {_UNNAMED if name is None else name: gradient}
        elif name is not None:
            raise TypeError(f"{call}: a dict has its own names, so name must be None")
        for key in gradient:
            if not isinstance(key, str):
                raise TypeError(f"{call}: a name must be a str, got {type(key).__name__}")
        return {key: self._step(call, key, value) for key, value in gradient.items()}

    def _step(self, call: str, name: str, value: Any) -> _Step:
        label = "the gradient" if name == _UNNAMED else f"gradient {name!r}"
        context = placement.context_for(call, value)
        array = _as_gradient(call, label, value)
        memory = self._memory(f"{call}: {label}", name, array, context)
        given = array, memory, self._momentum
        work = HostPasses(*given) if context is None else GpuPasses(context, *given)
        k = self._count(array.size, memory.steps)
        if k == 0 or (k == array.size and not self._fields):
            indices, values = None, work.whole()
        else:
            indices, values = work.select(k)
        with np.errstate(invalid="ignore"):  # bfloat16 warns of a NaN
            if not np.isfinite(values).all():
                reason = _why_not_finite(work.whole().reshape(array.shape))
                raise ValueError(f"{call}: {label} {reason}")
        encoded = Encoded.of(values, values.dtype if self._rounding is None else self._rounding)
        packet = CompressedGradient._adopt(indices, encoded, array.shape)
        if packet is None:
            raise ValueError(f"{call}: {label} has a value too large to send as {self._rounding}")
        commit = None
        if self._fields and k:
            commit = work.prepare_commit(None if self._rounding is None else values - packet.values)
        return _Step(packet, memory, commit, isinstance(array, Tensor))

    def _memory(
        self, subject: str, name: str, array: NDArray[Any] | Tensor, context: Context | None
    ) -> Memory:
        """The tensor's memory, where this step runs."""
        memory, dtype = self._memories.get(name), working_dtype(array.dtype)
        if memory is not None and memory.shape == array.shape:
            if memory.residual is not None and memory.residual.dtype != dtype:
                residual = f"its residual is {memory.residual.dtype}"
                raise TypeError(f"{subject} is {array.dtype}, but {residual}; convert it")
            return memory.on(context)
        if memory is not None and (self._fields or name != _UNNAMED):
            raise ValueError(f"{subject} has shape {array.shape}, but it had {memory.shape} before")
        with context or nullcontext():
            zeros = {field: (context or np).zeros(array.shape, dtype) for field in self._fields}
        return Memory(array.shape, 0, context=context, **zeros)

    def _count(self, size: int, steps: int) -> int:
        fraction = self._config.top_k_fraction if self._config.enabled else 1.0
        if steps < self._warmup_steps:
            fraction **= (steps + 1) / (self._warmup_steps + 1)
        return min(size, max(1, math.ceil(size * fraction)))

    def _commit(self, steps: dict[str, _Step]) -> None:
        for name, (_, memory, commit, _) in steps.items():
            if commit is not None:
                commit()
            memory.steps += 1
            self._memories[name] = memory


def _as_given(gradient: Any, results: dict[str, Any]) -> Any:
    return results if isinstance(gradient, Mapping) else results.popitem()[1]


def _as_gradient(call: str, label: str, value: Any) -> NDArray[Any] | Tensor:
    array = placement.operand(call, label, value)
    if isinstance(value, list | tuple) and array.dtype.kind == "i":  # as in [4, -3, 2, 1]
        return np.asarray(array, np.float64)
    if native(array.dtype) not in FLOAT_DTYPES:
        allowed = "float16, bfloat16, float32 or float64"
        raise TypeError(f"{call}: {label} must be {allowed}, got {array.dtype}")
    return array


def _value_dtype(call: str, given: Any) -> np.dtype[Any] | None:
    if given is None:
        return None
    try:
        dtype: np.dtype[Any] = np.dtype(given)
    except TypeError:
        dtype = np.dtype(object)
    if dtype not in (BFLOAT16, np.int8):
        raise ValueError(f"{call}: value_dtype must be None, 'bfloat16' or 'int8', got {given!r}")
    return dtype


def _why_not_finite(gradient: NDArray[Any]) -> str:
    finite = np.isfinite(gradient)
    if finite.all():
        return "overflows when its residual is added"
    position = tuple(map(int, np.unravel_index(finite.argmin(), gradient.shape)))
    return f"must be finite, got {gradient[position]} at {position}"
