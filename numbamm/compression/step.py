"""One group's step: what it sends, and what it then remembers. All devices give the same bits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import NonFiniteGradientError
from ..device.choice import CPU
from ..device.host import LONGEST_SEGMENT, select_segments
from ..device.protocol import Device
from .batch import Batch
from .groups import Group, label
from .spares import Spares
from .state import Memories, Memory, recall
from .values import Encoded, offsets, working_dtype


class Settings(NamedTuple):
    call: str
    fraction: float
    warmup_steps: int
    momentum: float
    rounding: np.dtype[Any] | None
    fields: tuple[str, ...]  # the arrays that a memory has
    loss_scale: float
    spares: Spares

    def counts(self, sizes: NDArray[np.int64], steps: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many elements each tensor sends."""
        fractions: Any = self.fraction
        if self.warmup_steps and steps.min() < self.warmup_steps:
            powers = np.minimum((steps + 1) / (self.warmup_steps + 1), 1).tolist()
            fractions = [self.fraction**power for power in powers]
        counts: NDArray[np.int64] = np.ceil(sizes * fractions).astype(np.int64)
        return np.minimum(np.maximum(counts, 1), sizes, out=counts)


class Step:
    """`memories` is the caller's own copy of the state. No array of the old state is written to."""

    def __init__(
        self,
        settings: Settings,
        memories: Memories,
        group: Group,
        arrays: list[Any],
        device: Device,
    ) -> None:
        self.group, self._arrays, self._device = group, arrays, device
        self._settings, self._memories = settings, memories
        self._loss_scale = settings.loss_scale if group.is_gradient else 1.0
        self._feedback: list[Any] = [None, None]  # the new residual and velocity
        if group.exempt:
            indices, self._exact = None, self._with_what_is_owed(self._whole())
        else:
            indices, self._exact = self._select()
        self.batch = Batch(group.extents, indices, Encoded.plain(self._exact))
        self._check("overflows when it is unscaled or its residual is added")
        if settings.rounding is not None and not group.exempt:
            rounded = Encoded.rounded(self._exact, settings.rounding, np.diff(self.batch.firsts))
            self.batch = Batch(group.extents, indices, rounded)
            self._check(f"has a value too large to send as {settings.rounding}")

    def finish(self, means: list[NDArray[Any]] | None = None) -> None:
        """Take what was sent from the residual; or, given `means`, only what reached them."""
        if (residual := self._feedback[0]) is None:
            return
        indices, dtype = self.batch.places(), residual.dtype
        unsent = None if self._settings.rounding is None else self._exact - self.batch.values
        if means is not None:
            mean = np.concatenate(means, None) if len(means) > 1 else means[0].reshape(-1)
            arrived = mean[indices] != 0
            indices, unsent = indices[arrived], None if unsent is None else unsent[arrived]
        if indices.size:
            with self._device as device:
                left = None if unsent is None else device.put(unsent, dtype)
                places = device.put(indices, np.int64)
                device.settle(indices.size, dtype)(*self._feedback, places, left)

    def beside_gradients(self, means: list[NDArray[Any]]) -> list[Any]:
        """Each mean, where its gradient was."""
        if isinstance(like := self._arrays[0], np.ndarray):
            return means
        with self._device as device:
            return [device.deliver(device.put(means[0], means[0].dtype), like)]

    def _select(self) -> tuple[NDArray[np.int64] | None, NDArray[Any]]:
        settings, group = self._settings, self.group
        memory = recall(settings.call, self._memories, group, settings.fields).on(self._device)
        firsts = offsets(settings.counts(group.extents.sizes, memory.steps))
        if not group.extents.size or (firsts[-1] == group.extents.size and not settings.fields):
            indices, values = None, self._whole()
        else:
            indices, values = self._top_k(memory, firsts)
            values = values if settings.fields else self._unscaled(values)
            memory = memory._replace(residual=self._feedback[0], velocity=self._feedback[1])
        self._memories[group.names[0]] = memory._replace(steps=memory.steps + 1)
        return indices, values

    def _top_k(
        self, memory: Memory, firsts: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """The indices and values of each tensor's top k, once its feedback is added.

        If any element is not finite, nor is one of the values. With no residual they are still
        scaled.
        """
        group, settings, old = self.group, self._settings, (memory.residual, memory.velocity)
        size, count = group.extents.size, int(firsts[-1])
        factors = settings.momentum, self._loss_scale
        with self._device as device:
            empty: Any = settings.spares.empty if device is CPU else device.empty
            self._feedback = new = [None if a is None else empty((size,), a.dtype) for a in old]
            if device is CPU and (len(self._arrays) > 1 or size <= LONGEST_SEGMENT):
                starts = group.extents.starts
                return select_segments(self._arrays, starts, firsts, (*old, *new), *factors)
            flat = device.put(self._arrays[0], group.dtype).reshape((size,))
            if settings.fields:
                device.accumulate(size, group.dtype, *factors)(flat, *old, *new)
                flat = new[0]
            values, indices = (device.empty((count,), dtype) for dtype in (flat.dtype, np.int64))
            layout = flat.dtype, flat.shape, flat.strides
            device.top_k(layout, count, "magnitude", False, nan_first=True)(flat, values, indices)
            return device.read(indices), device.read(values)

    def _whole(self) -> NDArray[Any]:
        return self._unscaled(self._on_host(self._arrays))

    def _on_host(self, arrays: Sequence[Any]) -> NDArray[Any]:
        """A flat copy of arrays, end to end."""
        if self._device is not CPU and not isinstance(arrays[0], np.ndarray):
            with self._device as device:
                arrays = [device.read(device.put(arrays[0], self.group.dtype))]
        return np.concatenate(arrays, axis=None, dtype=self.group.dtype)

    def _unscaled(self, values: NDArray[Any]) -> NDArray[Any]:
        if self._loss_scale == 1:
            return values
        with np.errstate(all="ignore"):
            unscaled: NDArray[Any] = values.astype(working_dtype(values.dtype)) / self._loss_scale
        return unscaled

    def _with_what_is_owed(self, values: NDArray[Any]) -> NDArray[Any]:
        """A state that was saved under other patterns may hold residuals of these tensors."""
        names, fields = self.group.names, self._settings.fields
        if not fields or self._memories.keys().isdisjoint(names):
            return values
        owed = recall(self._settings.call, self._memories, self.group, fields).on(CPU).residual
        for name in names:
            del self._memories[name]
        with np.errstate(all="ignore"):
            total: NDArray[Any] = values.astype(owed.dtype) + owed
        return total

    def _check(self, otherwise: str) -> None:
        if self.batch.is_finite():
            return
        first_bad = np.isfinite(self.batch.values).argmin()
        place = int(self.batch.firsts.searchsorted(first_bad, "right")) - 1
        array, reason = self._arrays[place], otherwise
        gradient = self._on_host([array])
        with np.errstate(invalid="ignore"):  # bfloat16 warns of a NaN
            finite = np.isfinite(gradient)
        if not finite.all():
            position = tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))
            reason = f"must be finite, got {gradient[finite.argmin()]} at {position}"
        raise NonFiniteGradientError(
            f"{self._settings.call}: {label(self.group.names[place])} {reason}"
        )
