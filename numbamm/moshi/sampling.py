"""`LogitsProcessor`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..ops.arguments import as_real_array, integer, real_number
from ..ops.routing import as_indices
from ..ops.top_k import top_k as select_top_k

_CALL = "LogitsProcessor"


class LogitsProcessor:
    """Draws tokens from logits. It holds a random generator, so give each conversation its own.

    The steps come in the order of the repetition penalty, the temperature, the pad bias, top-k
    and top-p.

    Parameters
    ----------
    temperature : float
        0 is greedy: the first of the largest logits.
    top_k : int or None
        Keep only so many tokens. 0 or None keeps all.
    seed : int, optional
        The same seed and logits give the same tokens.
    top_p : float, optional
        Keep the fewest tokens whose probabilities add up to this.
    repetition_penalty : float
        Divides the positive logits, and multiplies the negative ones, of recent tokens.
    repetition_context : int
        How many tokens are recent.
    pad_bias : float
        Multiplies the padding token's probability by `exp(pad_bias)`: above 0, the model speaks
        less. Kyutai calls it `pad_mult`. A greedy choice ignores it.

    Examples
    --------
    >>> from numbamm.moshi import LogitsProcessor
    >>> LogitsProcessor(temperature=0).sample([0.1, 2.0, 1.5])
    1
    >>> LogitsProcessor(0, repetition_penalty=2).sample([0.1, 2.0, 1.5], history=[1])
    2
    """

    __module__ = "numbamm.moshi"

    def __init__(
        self,
        temperature: float = 0.8,
        top_k: int | None = 250,
        seed: int | None = None,
        top_p: float | None = None,
        *,
        repetition_penalty: float = 1.0,
        repetition_context: int = 64,
        pad_bias: float = 0.0,
    ) -> None:
        self._temperature = _within("temperature", temperature, 0, 1e30)
        self._top_k = 0 if top_k is None else _count("top_k", top_k)
        self._top_p = 1.0 if top_p is None else _within("top_p", top_p, 0, 1)
        self._penalty = _within("repetition_penalty", repetition_penalty, 1e-6, 1e6)
        self._context = _count("repetition_context", repetition_context)
        self._pad_bias = _within("pad_bias", pad_bias, -1e4, 1e4)
        self._random = np.random.default_rng(None if seed is None else _count("seed", seed))

    def sample(
        self, logits: ArrayLike, history: Sequence[int] = (), pad_token: int | None = None
    ) -> int:
        """One token.

        Parameters
        ----------
        logits : array of shape (vocabulary,)
            Minus infinity rules a token out. They are not changed.
        history : sequence of int
            Earlier tokens, the latest last, for the repetition penalty.
        pad_token : int, optional
            The token that `pad_bias` applies to.
        """
        scores = as_real_array("sample", "logits", logits)
        if scores.ndim != 1 or not scores.size:
            raise ValueError(f"sample: logits must have shape (vocabulary,), got {scores.shape}")
        if scores.dtype != np.float32:
            scores = scores.astype(np.float64)
        best = int(scores.argmax())  # the first NaN, if there is one
        if not math.isfinite(scores[best]):
            raise ValueError(f"sample: the largest logit must be finite, got {scores[best]}")
        if self._penalty != 1 and self._context and len(history):
            recent = as_indices("sample", "history", history[-self._context :], len(scores))
            scores = scores.copy()
            scores[recent] *= np.where(scores[recent] < 0, self._penalty, 1 / self._penalty)
            best = int(scores.argmax())
        if not self._temperature:
            return best
        if self._pad_bias and pad_token is not None:
            scores = scores.copy()
            pad = as_indices("sample", "pad_token", pad_token, len(scores))
            scores[pad] += self._temperature * self._pad_bias
        if not 0 < self._top_k < len(scores):
            return self._draw(scores)
        kept, tokens = select_top_k(scores, self._top_k, sorted=False)
        return int(tokens[self._draw(kept)])

    def _draw(self, scores: NDArray[Any]) -> int:
        order = np.argsort(-scores, kind="stable") if self._top_p < 1 else None
        weights = (scores if order is None else scores[order]).astype(np.float64)
        with np.errstate(over="ignore", under="ignore"):
            totals = np.exp((weights - weights.max()) / self._temperature).cumsum()
        last = totals.searchsorted(self._top_p * totals[-1])
        place = totals[:last].searchsorted(self._random.random() * totals[last], side="right")
        return int(place if order is None else order[place])


def _within(name: str, value: Any, least: float, most: float) -> float:
    number = real_number(_CALL, name, value)
    if not least <= number <= most:
        raise ValueError(f"{_CALL}: {name} must be from {least:g} to {most:g}, got {number}")
    return number


def _count(name: str, value: Any) -> int:
    if integer(_CALL, name, value) < 0:
        raise ValueError(f"{_CALL}: {name} must not be negative, got {value}")
    return int(value)
