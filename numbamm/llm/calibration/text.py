"""The tokens to calibrate on: windows from a text, or a text that the model writes itself."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..._integers import ceildiv
from ...device.choice import CPU
from ...nn.sampling import LogitsProcessor
from ..network import Network
from ..stored import StoredModel
from ..weights import load_weights

DEFAULT_TOKENS = 16384
_WINDOW = 512
_LEAST_TOKENS = 32
_BATCH = 32  # the most windows that are written together
_CACHE_BYTES = 3.5e9  # the most for their keys and values
_MOST_IN_8_BITS = 4e9  # weights; a larger model writes in 4 bits, to fit in memory


def _window_shape(model: StoredModel, tokens: int) -> tuple[int, int]:
    """The fewest windows of one length that hold about this many tokens."""
    if tokens < _LEAST_TOKENS:
        raise ValueError(f"--calibrate: needs at least {_LEAST_TOKENS} tokens, got {tokens}")
    count = ceildiv(tokens, min(_WINDOW, model.description.context))
    return count, tokens // count


def windows_of(model: StoredModel, text: str, most: int) -> NDArray[np.int64]:
    """At most `most` tokens, from all through the text. Each window has any start token."""
    tokenizer = model.tokenizer()
    tokens, start = np.array(tokenizer.encode(text), np.int64), tokenizer.start
    count, length = _window_shape(model, min(most, len(tokens)))
    lefts = np.linspace(0, len(tokens) - length, count).astype(int)
    return np.array([[*start, *tokens[left : left + length]][:length] for left in lefts], np.int64)


def write_windows(
    model: StoredModel, tokens: int, progress: Callable[[int], object]
) -> NDArray[np.int64]:
    """Samples of the model's own distribution, each from a random token. They are seeded.

    Each is a new beginning, so they range over the languages and the kinds of text that it knows.
    """
    description, (count, length) = model.description, _window_shape(model, tokens)
    start = model.tokenizer().start if model.has_tokenizer else []
    is_small = sum(math.prod(entry.shape) for entry in model.tensors.values()) <= _MOST_IN_8_BITS
    weights = load_weights(model, CPU, "q8_0" if is_small else "q4_0", exact=False)
    network, sampler = Network(description, weights, np.dtype(np.float16)), LogitsProcessor(1, 0, 0)
    windows = np.random.default_rng(0).integers(description.vocabulary, size=(count, length))
    windows[:, : len(start)] = start
    together = int(np.clip(_CACHE_BYTES / network.cache(length).nbytes, 1, _BATCH))
    for batch in np.array_split(windows, ceildiv(count, together)):
        caches = [network.cache(length) for _ in batch]
        progress(len(batch))
        for position in range(1, length):
            latest = np.ascontiguousarray(batch[:, position - 1 : position])
            logits = network.run(caches, [position - 1] * len(batch), latest, len(batch))
            if not np.isfinite(logits.max()):
                raise ValueError("--calibrate: the model's logits are NaN or infinite")
            if position > len(start):
                batch[:, position] = [sampler.sample(row) for row in logits]
            progress(len(batch))
    return windows
