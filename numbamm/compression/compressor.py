"""Top-k compression with a memory of what has not yet been sent."""

import functools
import json
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._arrays import BFLOAT16
from .._checks import check_type, flag, integer_within, real_number
from . import state
from .agreement import agree
from .collectives import Collectives, MpiCollectives
from .config import GradientCompressionConfig, patterns
from .groups import BATCH_NORM_STATISTICS, Group, check_names, group_gradients
from .packet import CompressedGradient, packet_at
from .partition import Partition
from .reduction import SAME_INDICES, dense_mean, sparse_mean
from .runs import batch_of, one_by_one, packet_dict, runs_over
from .spares import Spares
from .state import Memories
from .step import Settings, Step
from .values import working_dtype

_LARGEST_SCALE = float(np.finfo(np.float32).max)


class _State(NamedTuple):
    """All that a call changes. It is replaced in one assignment."""

    memories: Memories
    bytes_sent: int = 0
    bytes_received: int = 0
    spread: int = SAME_INDICES


class GradientCompressor:
    """Keeps the largest elements of each gradient, and carries the rest into the next step.

    Each worker has its own. A call that raises, or is interrupted, changes nothing.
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
    whole : sequence of str
        Shell patterns. Tensors whose names match are sent whole and unrounded, as integers
        always are. The default matches batch normalization's statistics.
    global_top_k : bool
        `allreduce` keeps only the largest elements of the mean, as many as one rank sends, so its
        traffic does not grow with the ranks. The others stay in their senders' residuals.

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
        whole: Iterable[str] = BATCH_NORM_STATISTICS,
        global_top_k: bool = False,
    ) -> None:
        call = "GradientCompressor"
        check_type(call, "config", config, GradientCompressionConfig)
        error_feedback = flag(call, "error_feedback", error_feedback)
        momentum = real_number(call, "momentum", momentum)
        if not 0 <= momentum < 1:
            raise ValueError(f"{call}: momentum must be from 0 to below 1, got {momentum}")
        if momentum and not error_feedback:
            raise ValueError(f"{call}: momentum needs error_feedback")
        warmup_steps = integer_within(call, "warmup_steps", warmup_steps, 0)
        rounding = _value_dtype(call, value_dtype)
        kept = {"residual": error_feedback, "velocity": momentum > 0}
        self._config, self._momentum, self._warmup_steps = config, momentum, warmup_steps
        self._rounding = rounding if config.enabled else None
        self._fields = tuple(field for field in kept if kept[field] and config.enabled)
        self._whole = patterns(call, "whole", whole)
        self._global_top_k = flag(call, "global_top_k", global_top_k) and config.enabled
        self._state, self._lock, self._spares = _State({}), threading.Lock(), Spares()

    @property
    def config(self) -> GradientCompressionConfig:
        """The config that it was made with."""
        return self._config

    @property
    def bytes_sent(self) -> int:
        """The total size of this rank's `allreduce` messages. One for all ranks counts once."""
        return self._state.bytes_sent

    @property
    def bytes_received(self) -> int:
        """What `allreduce` has brought from other ranks. Dense sums count as a ring moves them."""
        return self._state.bytes_received

    @overload
    def compress(
        self, gradient: Mapping[str, ArrayLike], *, loss_scale: float = 1.0
    ) -> dict[str, CompressedGradient]: ...
    @overload
    def compress(
        self, gradient: ArrayLike, name: str | None = None, *, loss_scale: float = 1.0
    ) -> CompressedGradient: ...
    def compress(self, gradient: Any, name: str | None = None, *, loss_scale: float = 1.0) -> Any:
        """Take one step: a packet for an array, or a dict of packets for a dict of arrays.

        Parameters
        ----------
        gradient : array_like, or a dict of them
        name : str, optional
            Which tensor an array is. Error feedback and warm-up need one.
        loss_scale : float
            What the loss was multiplied by. Gradients are divided by it first, so the packets and
            the residuals are in true units, and the scale may change from step to step. Integers
            and batch normalization's statistics are not gradients, and are left as they are.

        Raises
        ------
        NonFiniteGradientError
            If a gradient is not finite.
        ValueError
            If its shape is not the one that its name had before.
        """
        call = "GradientCompressor.compress"

        def work(before: _State) -> tuple[Any, _State]:
            memories, named = _draft(before, gradient, name), self._named(call, gradient, name)
            partition, steps = self._steps(call, named, memories, loss_scale)
            for step in steps:
                step.finish()
            batches, after = [step.batch for step in steps], before._replace(memories=memories)
            if isinstance(gradient, Mapping):
                return packet_dict(named, runs_over(partition, batches)), after
            return packet_at(batches[0], 0), before if name is None else after

        return self._all_or_nothing(work)

    @overload
    def allreduce(
        self, gradient: Mapping[str, ArrayLike], comm: Any, *, loss_scale: float = 1.0
    ) -> dict[str, NDArray[Any]]: ...
    @overload
    def allreduce(
        self, gradient: ArrayLike, comm: Any, name: str | None = None, *, loss_scale: float = 1.0
    ) -> NDArray[Any]: ...
    def allreduce(
        self, gradient: Any, comm: Any, name: str | None = None, *, loss_scale: float = 1.0
    ) -> Any:
        """Compress on every rank, and give each the dense mean of all the packets, bit for bit.

        If any rank's input is bad, or the ranks disagree on names or shapes, every rank raises the
        same error and no state changes. A CuPy gradient's mean is a CuPy array.

        Parameters
        ----------
        gradient, name, loss_scale
            As for `compress`.
        comm : mpi4py.MPI.Intracomm
        """
        call = "GradientCompressor.allreduce"
        return self._allreduce(call, MpiCollectives(call, comm), gradient, name, loss_scale)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of the state, as a flat and versioned dict of arrays. It holds no settings."""
        return state.save(self._state.memories)

    def load_state_dict(self, state_dict: Mapping[str, ArrayLike], /) -> None:
        """Replace the state with a copy of one from `state_dict`.

        Raises
        ------
        FormatError
            If it is damaged, or was saved by a compressor that keeps other arrays.
        """
        memories = state.load(state_dict, self._fields)
        self._all_or_nothing(lambda before: (None, before._replace(memories=memories)))

    def __getstate__(self) -> dict[str, Any]:
        """Pickles name these keys and `Memory`, so they stay for ever."""
        stored = vars(self).copy()
        del stored["_state"], stored["_lock"], stored["_spares"]
        memories, sent, received, _ = self._state
        counts = {"_bytes_sent": sent, "_bytes_received": received}
        return stored | counts | {"_memories": state.separate(memories)}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        stored = {"_whole": BATCH_NORM_STATISTICS, "_global_top_k": False, **stored}
        counts = stored.pop("_bytes_sent"), stored.pop("_bytes_received", 0)
        self._state = _State(stored.pop("_memories"), *counts)
        vars(self).update(stored, _lock=threading.Lock(), _spares=Spares())

    def _all_or_nothing(self, work: Callable[[_State], tuple[Any, _State]]) -> Any:
        after = None
        try:
            with self._lock:
                before = self._state
                result, after = work(before)
                self._state = after
            return result
        except BaseException:
            if self._state is after:  # an interrupt, at the last moment
                self._state = before
            raise

    def _named(self, call: str, gradient: Any, name: str | None) -> Mapping[str, Any]:
        if isinstance(gradient, Mapping):
            if name is not None:
                raise TypeError(f"{call}: a dict has its own names, so name must be None")
            return gradient
        if name is None and (self._fields or (self._warmup_steps and self._config.enabled)):
            raise ValueError(
                f"{call}: {'error feedback' if self._fields else 'warm-up'} needs a name for each"
                " tensor, to tell them apart; give name=, or a dict"
            )
        check_names(call, [key := "" if name is None else name])
        return {key: gradient}

    def _steps(
        self, call: str, named: Mapping[str, Any], memories: Memories, loss_scale: Any
    ) -> tuple[Partition, list[Step]]:
        loss_scale = real_number(call, "loss_scale", loss_scale)
        if not 0 < loss_scale <= _LARGEST_SCALE:
            raise ValueError(f"{call}: loss_scale must be a positive float32, got {loss_scale}")
        enabled = self._config.enabled
        fraction = self._config.top_k_fraction if enabled else 1.0
        options = self._warmup_steps, self._momentum, self._rounding, self._fields
        settings = Settings(call, fraction, *options, loss_scale, self._spares)
        partition, *columns = group_gradients(call, named, enabled, self._whole)
        return partition, [Step(settings, memories, *row) for row in zip(*columns, strict=True)]

    def _allreduce(
        self, call: str, peers: Collectives, gradient: Any, name: str | None, loss_scale: Any
    ) -> Any:
        def work(before: _State) -> tuple[Any, _State]:
            memories, spread = _draft(before, gradient, name), before.spread
            outcome: str | Exception
            try:
                named = self._named(call, gradient, name)
                ordered = {key: named[key] for key in sorted(named, key=str)}
                partition, steps = self._steps(call, ordered, memories, loss_scale)
                tensors = one_by_one(runs_over(partition, [step.batch for step in steps]))
                groups = tuple(step.group for step in steps)
                outcome, kinds = _layout(groups, self._config.enabled, self._global_top_k)
                batches = [*map(batch_of, kinds.split(tensors))]
            except Exception as error:  # the other ranks are waiting to hear from this one
                outcome = error
            agree(call, peers, outcome)
            means = []
            for (is_whole, _), batch in zip(kinds.keys, batches, strict=True):
                if is_whole:
                    mean = dense_mean(peers, batch.values)
                else:
                    mean, spread = sparse_mean(peers, batch, self._global_top_k, spread)
                means.append(batch.extents.split(mean))
            results: dict[str, Any] = {}
            for step, own in zip(steps, partition.split(kinds.merge(means)), strict=True):
                step.finish(own if self._global_top_k else None)
                results.update(zip(step.group.names, step.beside_gradients(own), strict=True))
            counts = before.bytes_sent + peers.sent, before.bytes_received + peers.received, spread
            if isinstance(gradient, Mapping):
                return {key: results[key] for key in named}, _State(memories, *counts)
            kept = before.memories if name is None else memories
            return results.popitem()[1], _State(kept, *counts)

        return self._all_or_nothing(work)


def _draft(before: _State, gradient: Any, name: str | None) -> Memories:
    """The memories for a call to change. An array without a name has none, and leaves none."""
    return {} if name is None and not isinstance(gradient, Mapping) else dict(before.memories)


@functools.lru_cache(8)
def _layout(groups: tuple[Group, ...], enabled: bool, global_top_k: bool) -> tuple[str, Partition]:
    """What the ranks must agree on, and which tensors, in order of name, are reduced together."""
    tensors = sorted(
        (name, shape, group.exempt or not enabled, working_dtype(group.dtype).name)
        for group in groups
        for name, shape in zip(group.names, group.extents.shapes, strict=True)
    )
    held = {
        repr(name): f"{'whole ' * is_whole}{dtype}{list(shape)}"
        for name, shape, is_whole, dtype in tensors
    }
    text = json.dumps({"global_top_k": global_top_k} | held)
    return text, Partition([tensor[2:] for tensor in tensors])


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
