"""Two copies of the text go through the model: one as it was, and one as it is being quantized.

Each matrix is rounded for the inputs that it gets from the quantized matrices before it. The last
of a branch is first moved, so that it takes the second copy back towards the first.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...io.entries import Entry, Tensor
from ...io.files import quoted
from ...io.importance import Sums
from ..conversion.step import Step
from ..stored import StoredModel
from ..tensors import EMBEDDING, HEAD
from .branches import Branch, Floats, branches
from .moments import Moments

# For each branch, the matrices that take its norm's result, and then the last.
_DENSE = (("attn_q", "attn_k", "attn_v"), "attn_output"), (("ffn_gate", "ffn_up"), "ffn_down")
_MIXTURE = _DENSE[0], (("ffn_gate_exps", "ffn_up_exps"), "ffn_down_exps")


class Calibration:
    """Gives a conversion its tensors. Asked in the model's order, it holds a layer at most.

    `windows` are tokens of shape (count, length).
    """

    def __init__(
        self, model: StoredModel, steps: Mapping[str, Step], windows: NDArray[np.int64]
    ) -> None:
        self._model, self.windows = model, windows
        self._steps = {
            name: step
            for name, step in steps.items()
            if step.is_quantized and "ffn_gate_inp" not in name  # a router is never calibrated
        }
        self._ready: dict[str, Tensor] = {}
        self._coming = self._tensors()
        self._sums: dict[str, Sums] = {}

    def apply(self, step: Step, weights: NDArray[Any]) -> Tensor:
        """In place of `Step.apply`."""
        if step.name not in self._steps:
            return step.apply(weights)
        while step.name not in self._ready:
            with np.errstate(all="ignore"):  # the sums are checked
                self._ready |= next(self._coming)
        return self._ready.pop(step.name)

    def finish(self) -> dict[str, Sums]:
        """The sums for an imatrix, after running any layers that had nothing to quantize."""
        with np.errstate(all="ignore"):
            for _ in self._coming:
                pass
        return self._sums

    def _tensors(self) -> Iterator[dict[str, Tensor]]:
        model = self._model
        table = model.tensors[EMBEDDING]()
        exact = self._embed(table)
        if EMBEDDING in self._steps:
            table = self._steps[EMBEDDING].apply(np.asarray(table))
            yield {EMBEDDING: table}
        actual = self._embed(table)
        del table
        for index in range(model.description.layers):
            yield self._layer(index, exact, actual)
        if HEAD in model.tensors:
            gain = np.asarray(model.tensors["output_norm.weight"](), np.float32)
            moments = Moments(model.description.width)
            for x in actual:
                moments.add(x * self._inverse_rms(x) * gain)
            yield self._quantize([HEAD], [moments])

    def _embed(self, table: Tensor) -> Floats:
        description = self._model.description
        x = np.asarray(table[self.windows.ravel()], np.float32).reshape(*self.windows.shape, -1)
        return x * np.float32(description.width**0.5) if description.family.scales_embedding else x

    def _layer(self, index: int, exact: Floats, actual: Floats) -> dict[str, Tensor]:
        """Quantize a layer's matrices, and take both copies of the text through it, in place."""
        model, done = self._model, dict[str, Tensor]()

        def so_far() -> tuple[Branch, Branch]:
            tensors = model.tensors | {name: Entry.of(tensor) for name, tensor in done.items()}
            return branches(replace(model, tensors=tensors), index, exact.shape[1])

        original = so_far()
        for which, (first, last) in enumerate(_MIXTURE if model.description.experts else _DENSE):
            moments = Moments(model.description.width)
            for x in actual:
                moments.add(original[which].normalise(x))
            done |= self._quantize([f"blk.{index}.{part}.weight" for part in first], [moments])
            each = self._measure(original[which], so_far()[which], exact, actual)
            done |= self._quantize([f"blk.{index}.{last}.weight"], each)
            quantized = so_far()[which]
            for x in actual:
                x[:] = quantized.run(x)
        return done

    def _measure(
        self, original: Branch, changed: Branch, exact: Floats, actual: Floats
    ) -> list[Moments]:
        """The moments of a branch's last product, or of each expert's. It advances `exact`."""
        count = 1 if changed.experts is None else self._model.description.experts
        each = [Moments(changed.inputs.shape[1]) for _ in range(count)]
        for wanted, given in zip(exact, actual, strict=True):
            wanted[:] = original.run(wanted)
            changed.run(given)
            if changed.experts is None:
                # A norm comes next, so a token's error counts in proportion to the token's size.
                scales = self._inverse_rms(original.outputs)
                each[0].add(changed.inputs, original.outputs - changed.outputs, scales)
            else:  # the copies may choose different experts, so their outputs don't compare
                for expert in np.unique(changed.experts).tolist():
                    each[expert].add(changed.inputs[changed.experts == expert])
        return each

    def _inverse_rms(self, x: Floats) -> Floats:
        squares = np.einsum("ij,ij->i", x, x)[:, None] / x.shape[1]
        return np.asarray((squares + self._model.description.eps) ** -0.5, np.float32)

    def _quantize(self, names: Sequence[str], each: Sequence[Moments]) -> dict[str, Tensor]:
        """Matrices that have the same inputs. `each` has one entry, or one for each expert."""
        if not all(moments.is_finite() for moments in each):
            raise ValueError(f"--calibrate: the model gives NaN or infinity at {quoted(names[0])}")
        covariances = [moments.covariance() for moments in each]
        covariance = covariances.pop() if len(each) == 1 else np.stack(covariances)
        squares, counts = np.array([m.squares for m in each]), np.array([m.rows for m in each])
        results = {}
        for name in names:
            entry = self._model.tensors[name]
            copies = entry.shape[0] // len(each) if len(entry.shape) == 3 else 1
            self._sums[name] = Sums(squares.repeat(copies, axis=0), counts.repeat(copies))
            if name in self._steps:
                results[name] = self._steps[name].apply(
                    each[0].corrected(np.asarray(entry())), covariance
                )
        return results
