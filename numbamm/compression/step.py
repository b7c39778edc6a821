"""One group's step: what it sends, and what it will then remember. It changes no state."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import NonFiniteGradientError
from ..gpu.context import Context
from .batch import Batch
from .groups import Group, label
from .passes import passes_for
from .state import Memory, recall
from .values import Encoded, is_integer, offsets, working_dtype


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
        context: Context | None,
        loss_scale: float,
    ) -> None:
        self.group, self.arrays, self.passes = group, arrays, passes_for(context)
        self._call, self._settings, self._memories = call, settings, memories
        self._loss_scale = 1.0 if is_integer(group.dtype) else loss_scale
        self._memory: Memory | None = None
        flat = self.passes.flatten(arrays, group.dtype)
        if group.exempt:
            indices, self._exact = None, self._with_what_is_owed(self._whole(flat))
        else:
            indices, self._exact = self._select(flat, context)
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
                arrived = passes_for(None).flatten(means, means[0].dtype)[indices] != 0
                indices, unsent = indices[arrived], None if unsent is None else unsent[arrived]
            if indices.size:
                self.passes.settle(memory.residual, memory.velocity, indices, unsent)
        self._memories.update(dict.fromkeys(self.group.names, memory))

    def beside_gradients(self, means: list[NDArray[Any]]) -> list[Any]:
        """Each mean, where its gradient was."""
        if isinstance(self.arrays[0], np.ndarray):
            return means
        return [self.passes.export(mean) for mean in means]

    def _select(
        self, flat: Any, context: Context | None
    ) -> tuple[NDArray[np.int64] | None, NDArray[Any]]:
        settings, extents = self._settings, self.group.extents
        memory = recall(self._call, self._memories, self.group, settings.fields).on(context)
        firsts = offsets(settings.counts(extents.sizes, memory.steps))
        self._memory = memory._replace(steps=memory.steps + 1)
        if not extents.size or (firsts[-1] == extents.size and not settings.fields):
            return None, self._whole(flat)
        if not settings.fields:
            indices, values = self.passes.select(flat, extents.starts, firsts)
            return indices, self._unscaled(values)
        residual, velocity = self.passes.accumulate(
            flat, memory.residual, memory.velocity, settings.momentum, self._loss_scale
        )
        self._memory = self._memory._replace(residual=residual, velocity=velocity)
        indices, values = self.passes.select(residual, extents.starts, firsts)
        return indices, values

    def _whole(self, flat: Any) -> NDArray[Any]:
        values = self._unscaled(self.passes.download(flat))
        return values.copy() if values is flat and len(self.arrays) == 1 else values

    def _unscaled(self, values: NDArray[Any]) -> NDArray[Any]:
        if self._loss_scale == 1:
            return values
        with np.errstate(all="ignore"):
            values = values.astype(working_dtype(values.dtype), copy=False) / self._loss_scale
        return values

    def _with_what_is_owed(self, values: NDArray[Any]) -> NDArray[Any]:
        """A state that was saved under other patterns may hold residuals of these tensors."""
        names, fields = self.group.names, self._settings.fields
        if not fields or self._memories.keys().isdisjoint(names):
            return values
        owed = recall(self._call, self._memories, self.group, fields).on(None).residual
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
        array, reason = self.arrays[place], otherwise
        gradient = self.passes.download(self.passes.flatten([array], self.group.dtype))
        with np.errstate(invalid="ignore"):  # bfloat16 warns of a NaN
            finite = np.isfinite(gradient)
        if not finite.all():
            position = tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))
            reason = f"must be finite, got {gradient[finite.argmin()]} at {position}"
        raise NonFiniteGradientError(f"{self._call}: {label(self.group.names[place])} {reason}")
