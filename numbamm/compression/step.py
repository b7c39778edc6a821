"""One group's step: what it sends, and what it will then remember. It changes no state."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import NonFiniteGradientError
from ..device.choice import CPU
from ..device.protocol import Device
from . import passes
from .batch import Batch
from .groups import Group, label
from .passes import Feedback
from .state import Memory, recall
from .values import Encoded, offsets, working_dtype


class Settings(NamedTuple):
    fraction: float
    warmup_steps: int
    momentum: float
    rounding: np.dtype[Any] | None
    fields: tuple[str, ...]  # the arrays that a memory has

    def counts(self, sizes: NDArray[np.int64], steps: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many elements each tensor sends."""
        fractions: Any = self.fraction
        if self.warmup_steps and steps.min() < self.warmup_steps:
            powers = np.minimum((steps + 1) / (self.warmup_steps + 1), 1).tolist()
            fractions = [self.fraction**power for power in powers]
        counts: NDArray[np.int64] = np.ceil(sizes * fractions).astype(np.int64)
        return np.minimum(np.maximum(counts, 1), sizes, out=counts)


class Step:
    """`memories` is the caller's own copy of the state, which `finish` brings up to date."""

    def __init__(
        self,
        call: str,
        settings: Settings,
        memories: dict[str, Memory],
        group: Group,
        arrays: list[Any],
        device: Device,
        loss_scale: float,
    ) -> None:
        self.group, self._arrays, self._device = group, arrays, device
        self._call, self._settings, self._memories = call, settings, memories
        self._loss_scale = loss_scale if group.is_gradient else 1.0
        self._memory: Memory | None = None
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
        memory = self._memory
        if memory is None:
            return
        if memory.residual is not None and self._exact.size:
            indices = self.batch.places()
            unsent = None if self._settings.rounding is None else self._exact - self.batch.values
            if means is not None:
                mean = np.concatenate(means, None) if len(means) > 1 else means[0].reshape(-1)
                arrived = mean[indices] != 0
                indices, unsent = indices[arrived], None if unsent is None else unsent[arrived]
            if indices.size:
                passes.settle(
                    self._device, Feedback(memory.residual, memory.velocity), indices, unsent
                )
        self._memories.update(dict.fromkeys(self.group.names, memory))

    def beside_gradients(self, means: list[NDArray[Any]]) -> list[Any]:
        """Each mean, where its gradient was."""
        if self._device is CPU or isinstance(like := self._arrays[0], np.ndarray):
            return means
        with self._device as device:
            return [device.deliver(device.put(means[0], means[0].dtype), like)]

    def _select(self) -> tuple[NDArray[np.int64] | None, NDArray[Any]]:
        settings, group, device = self._settings, self.group, self._device
        memory = recall(self._call, self._memories, group, settings.fields).on(device)
        firsts = offsets(settings.counts(group.extents.sizes, memory.steps))
        self._memory = memory = memory._replace(steps=memory.steps + 1)
        if not group.extents.size or (firsts[-1] == group.extents.size and not settings.fields):
            return None, self._whole()
        old, factors = (
            Feedback(memory.residual, memory.velocity),
            (settings.momentum, self._loss_scale),
        )
        indices, values, new = passes.select(device, group, self._arrays, firsts, old, *factors)
        self._memory = memory._replace(residual=new.residual, velocity=new.velocity)
        return indices, values if settings.fields else self._unscaled(values)

    def _whole(self) -> NDArray[Any]:
        return self._unscaled(passes.on_host(self._device, self._arrays, self.group.dtype))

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
        owed = recall(self._call, self._memories, self.group, fields).on(CPU).residual
        for name in names:
            self._memories.pop(name, None)
        with np.errstate(all="ignore"):
            total: NDArray[Any] = values.astype(owed.dtype) + owed
        return total

    def _check(self, otherwise: str) -> None:
        if self.batch.is_finite():
            return
        first_bad = np.isfinite(self.batch.values).argmin()
        place = int(self.batch.firsts.searchsorted(first_bad, "right")) - 1
        array, reason = self._arrays[place], otherwise
        gradient = passes.on_host(self._device, [array], self.group.dtype)
        with np.errstate(invalid="ignore"):  # bfloat16 warns of a NaN
            finite = np.isfinite(gradient)
        if not finite.all():
            position = tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))
            reason = f"must be finite, got {gradient[finite.argmin()]} at {position}"
        raise NonFiniteGradientError(f"{self._call}: {label(self.group.names[place])} {reason}")
