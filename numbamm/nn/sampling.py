"""`LogitsProcessor`."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from .._checks import integer_within, number_within
from ..device.choice import CPU
from ..ops.arguments import as_indices, as_real_array

_CALL = "LogitsProcessor"
_MOST_TOKENS = 1 << 30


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
        self._temperature = number_within(_CALL, "temperature", temperature, 0, 1e30)
        self._top_k = 0 if top_k is None else integer_within(_CALL, "top_k", top_k, 0)
        self._top_p = 1.0 if top_p is None else number_within(_CALL, "top_p", top_p, 0, 1)
        self._penalty = number_within(_CALL, "repetition_penalty", repetition_penalty, 1e-6, 1e6)
        self._context = integer_within(_CALL, "repetition_context", repetition_context, 0)
        self._pad_bias = number_within(_CALL, "pad_bias", pad_bias, -1e4, 1e4)
        seed = None if seed is None else integer_within(_CALL, "seed", seed, 0)
        self._random = np.random.default_rng(seed)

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
        if scores.ndim != 1 or not 0 < scores.size <= _MOST_TOKENS:
            raise ValueError(
                f"sample: logits must be a row of 1 to 2**30, got shape {scores.shape}"
            )
        if scores.dtype != np.float32:
            scores = scores.astype(np.float64)
        if self._penalty != 1 and self._context and len(history):
            recent = as_indices("sample", "history", history[-self._context :], len(scores))
            scores = scores.copy()
            scores[recent] *= np.where(scores[recent] < 0, self._penalty, 1 / self._penalty)
        if self._pad_bias and pad_token is not None:
            pad = as_indices("sample", "pad_token", pad_token, len(scores))
            scores = scores.copy()
            scores[pad] += self._pad_offset
        best = int(scores.argmax())  # the first NaN, if there is one
        peak = scores.item(best)
        if not math.isfinite(peak):
            raise ValueError(f"sample: the largest logit must be finite, got {peak}")
        if not self._temperature:
            return best
        if scores.itemsize == 8:
            with np.errstate(over="ignore", under="ignore"):
                scores = (scores - peak).astype(np.float32)
        settings, token = np.array(self._settings(len(scores))), np.empty(1, np.int64)
        CPU.sample(1, len(scores))(np.ascontiguousarray(scores), settings, token)
        return token.item()

    @property
    def _is_plain(self) -> bool:
        """Whether `_settings` and `_pad_offset` say all that `sample` would do."""
        is_ours = getattr(self.sample, "__func__", None) is _SAMPLE
        return is_ours and (self._penalty == 1 or not self._context)

    @property
    def _pad_offset(self) -> float:
        return self._temperature * self._pad_bias

    def _settings(self, vocabulary: int) -> tuple[float, float, float, float]:
        """The next draw's, as `Device.sample` takes them."""
        k = min(self._top_k or vocabulary, vocabulary)
        return self._temperature, k, self._top_p, self._random.random() if self._temperature else 0


_SAMPLE = LogitsProcessor.sample
