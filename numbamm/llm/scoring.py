"""Perplexity and KL divergence on a text, by llama-perplexity's method, so that figures compare."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .model import LanguageModel

_ROWS_AT_ONCE = 256  # of logits, which bounds the memory
_FEWEST_TOKENS = 3


class Mean(NamedTuple):
    value: float
    error: float  # the standard error

    @classmethod
    def of(cls, parts: Sequence[NDArray[np.floating]]) -> "Mean":
        values = np.concatenate(parts, dtype=np.float64)
        return cls(float(values.mean()), float(values.std()) / math.sqrt(max(len(values) - 1, 1)))

    def exp(self) -> "Mean":
        with np.errstate(over="ignore"):
            value = float(np.exp(self.value))
        return Mean(value, value * self.error)


class Scores(NamedTuple):
    tokens: int  # that were scored
    perplexity: Mean
    base_perplexity: Mean | None = None
    divergence: Mean | None = None  # KL, from the base, in nats
    agreement: Mean | None = None  # how often the two find the same token the likeliest


def chunks_of(model: LanguageModel, text: str, context: int) -> list[list[int]]:
    """Whole chunks of `context` tokens, or one of a shorter text. Each has any start token."""
    if not _FEWEST_TOKENS <= context <= model.context:
        raise ValueError(f"the context must be {_FEWEST_TOKENS} to {model.context}, got {context}")
    tokens, start = model.encode(text, special=False), model.encode("")
    if len(tokens) < _FEWEST_TOKENS:
        raise ValueError(f"the text must have {_FEWEST_TOKENS} tokens or more, got {len(tokens)}")
    size = min(context, len(tokens))
    firsts = range(0, len(tokens) - size + 1, size)
    return [start + tokens[first + len(start) : first + size] for first in firsts]


def score(
    model: LanguageModel, chunks: Iterable[Sequence[int]], base: LanguageModel | None = None
) -> Scores:
    """Only a chunk's second half is scored, so that each token has some context."""
    models = [model] if base is None else [model, base]
    losses: list[list[NDArray[np.floating]]] = [[] for _ in models]
    divergences, agreements = [], []
    for chunk in chunks:
        half = len(chunk) // 2
        sequences = [each.start(len(chunk)) for each in models]
        for sequence in sequences:
            sequence.feed(chunk[:half])
        for first in range(half, len(chunk) - 1, _ROWS_AT_ONCE):
            following = chunk[first + 1 : first + 1 + _ROWS_AT_ONCE]
            given = chunk[first : first + len(following)]
            predictions = [_log_softmax(s.feed(given, all_logits=True)) for s in sequences]
            for own, predicted in zip(losses, predictions, strict=True):
                own.append(-predicted[np.arange(len(following)), following])
            if base is not None:
                ours, theirs = predictions
                agreements.append((ours.argmax(axis=1) == theirs.argmax(axis=1)).astype(float))
                divergences.append((np.exp(theirs) * (theirs - ours)).sum(axis=1))
    perplexities = [Mean.of(own).exp() for own in losses]
    comparisons = [] if base is None else [Mean.of(divergences), Mean.of(agreements)]
    return Scores(sum(map(len, losses[0])), *perplexities, *comparisons)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """In place, and a row at a time, which stays in the cache."""
    for row in logits:
        row -= row.max()
        row -= np.log(np.exp(row).sum())
    return logits
