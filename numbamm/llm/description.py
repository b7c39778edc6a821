"""What a model computes, whichever kind of file it came from."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..io.settings import Settings
from .families import Family

MAX_LAYERS = 4096
_YARN_ROTATIONS = 32, 1  # within the trained context: above, a pair is kept; below, it is slowed


@dataclass(frozen=True)
class Rope:
    base: float
    factor: float = 1.0  # how many times longer the context has been made
    yarn_context: int | None = None  # the context before YaRN; None if all pairs slow alike
    divisors: tuple[float, ...] | None = None  # Llama 3's factor for each pair

    def frequencies(self, head_size: int) -> NDArray[np.float64]:
        """Each pair's angle for a position, in radians."""
        pairs = np.arange(head_size // 2, dtype=np.float64)
        plain: NDArray[np.float64] = self.base ** (-2 * pairs / head_size)
        if self.divisors is not None:
            plain /= self.divisors
        if self.yarn_context is None:
            return plain / self.factor
        fast, slow = (
            head_size / 2 * math.log(self.yarn_context / (rotations * math.tau), self.base)
            for rotations in _YARN_ROTATIONS
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_size - 1)
        slowed = np.clip((pairs - first) / (last - first or 0.001), 0, 1)
        return plain * (1 - slowed + slowed / self.factor)

    @property
    def gain(self) -> float:
        """What YaRN multiplies each query and key by."""
        if self.yarn_context is None or self.factor <= 1:
            return 1.0
        return 1 + 0.1 * math.log(self.factor)


@dataclass(frozen=True)
class Description:
    family: Family
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int  # the width of the MLP, or of one expert, after gating
    context: int
    eps: float
    score_scale: float  # of attention
    rope: Rope
    windows: tuple[int | None, ...]  # for each layer, how many tokens one attends to; None for all
    window_rope: Rope  # in the layers that have a window
    experts: int = 0
    experts_used: int = 0
    normalizes_experts: bool = True  # the chosen experts' weights add up to 1

    @property
    def layers(self) -> int:
        return len(self.windows)

    def checked(self, settings: Settings) -> "Description":
        if self.heads % self.kv_heads:
            raise settings.refusal(
                f"{self.heads} heads can't be shared among {self.kv_heads} key and value heads"
            )
        if self.head_size % 2 or not self.head_size:
            raise settings.refusal(f"RoPE needs heads of even size, got {self.head_size}")
        if self.experts_used > self.experts:
            raise settings.refusal(f"{self.experts_used} experts are used, of {self.experts}")
        if self.rope.yarn_context and self.rope.base <= 1:
            raise settings.refusal(f"YaRN needs a RoPE base above 1, got {self.rope.base}")
        return self
