"""One layer's attention and its MLP, each run alone on a window, with its products laid open."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._arrays import FLOAT32
from ...device.choice import CPU
from ...device.protocol import Step
from ...nn.decoder import Buffers, Cache, Pass
from ..stored import StoredModel
from ..weights import load_layer

Floats = NDArray[np.float32]


class Branch:
    """A norm, some products of its result, and then a last product that joins the residual.

    What it gives, and `inputs`, `outputs` and `experts`, are buffers that the next call overwrites.
    """

    def __init__(self, x: Floats, steps: Sequence[Step], inputs: Floats, cache: Cache) -> None:
        self._x, self._steps, self._cache = x, steps, cache
        last: Any = next(step.buffers for step in steps if _is(step.buffers[0], inputs))
        self.inputs, self.outputs = last[0], last[-1]  # of the last product
        self.experts: NDArray[np.int64] | None = last[1] if len(last) == 4 else None  # by row

    def normalise(self, x: Floats) -> Floats:
        plan, (_, weight, bias, normed) = self._steps[0]
        plan(x, weight, bias, normed)
        return np.asarray(normed)

    def run(self, x: Floats) -> Floats:
        """The residual after the branch."""
        self._x[:] = x
        for plan, buffers in self._steps:
            plan(*buffers)
        return self._x


def branches(model: StoredModel, index: int, tokens: int) -> tuple[Branch, Branch]:
    """A layer's two branches, for windows of this many tokens."""
    decoder, buffers = load_layer(model, CPU, index), Buffers(CPU)
    x, cache = CPU.zeros((tokens, model.description.width)), Cache(decoder, tokens, FLOAT32, tokens)
    layer = Pass(decoder, x, 1, FLOAT32, tokens, buffers)
    layer.seek([cache], [0])
    normed, mixed, hidden = (buffers(role, 1) for role in ("normed", "mixed", "hidden"))
    _, middle = (n for n, step in enumerate(layer.steps) if _is(step.buffers[-1], normed))
    return (
        Branch(x, layer.steps[:middle], mixed, cache),
        Branch(x, layer.steps[middle:], hidden, cache),
    )


def _is(buffer: Any, other: Floats) -> bool:
    return bool(np.may_share_memory(buffer, other))
