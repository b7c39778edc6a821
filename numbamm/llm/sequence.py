"""`Sequence`, and a step of several at once."""

from collections import abc
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._checks import check_type, flag, integer_within
from ..nn.decoder import Cache
from ..ops.arguments import as_indices
from .network import CHUNK, Network


class Sequence:
    """The tokens fed to a model, with their KV cache. Get one from `LanguageModel.start`.

    `copy.deepcopy` forks it, and the fork shares only the model. Use each on one thread at a time.

    Examples
    --------
    >>> import copy
    >>> from numbamm.llm import LanguageModel
    >>> sequence = LanguageModel.load(tiny_llama).start()
    >>> sequence.feed([1, 40, 41]).shape
    (384,)
    >>> fork = copy.deepcopy(sequence)
    >>> fork.feed([42, 43], all_logits=True).shape, sequence.tokens
    ((2, 384), (1, 40, 41))
    """

    __module__ = "numbamm.llm"
    _network: Network
    _cache: Cache
    _tokens: list[int]
    _furthest: int  # the most positions that the cache has held since it was last empty

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a Sequence with LanguageModel.start")

    @classmethod
    def _over(cls, network: Network, cache: Cache, tokens: list[int], furthest: int) -> "Sequence":
        sequence = object.__new__(cls)
        sequence._network, sequence._cache = network, cache
        sequence._tokens, sequence._furthest = tokens, furthest
        return sequence

    @property
    def tokens(self) -> tuple[int, ...]:
        """All that it has been fed."""
        return tuple(self._tokens)

    @property
    def position(self) -> int:
        """How many tokens it has been fed."""
        return len(self._tokens)

    @property
    def context(self) -> int:
        """How many tokens it can hold."""
        return self._cache.length

    def feed(self, tokens: ArrayLike, all_logits: bool = False) -> NDArray[np.float32]:
        """Append tokens, and give the logits of the token that follows.

        Parameters
        ----------
        tokens : sequence of int
            One or more. On the CPU, no logit depends on how they are divided among calls.
        all_logits : bool
            Give the logits that follow each of them, and not just the last.

        Returns
        -------
        float32 array of shape (vocabulary,), or (len(tokens), vocabulary)

        Raises
        ------
        ValueError
            The tokens don't fit the context. The sequence is then as it was.
        """
        given = as_tokens("feed", tokens, self._network)
        flag("feed", "all_logits", all_logits)
        if not len(given):
            raise ValueError("feed: there must be at least one token")
        self._check_room("feed", len(given))
        vocabulary = self._network.description.vocabulary
        logits = np.empty((len(given) if all_logits else 0, vocabulary), np.float32)
        for first in range(0, len(given), CHUNK):
            chunk = given[first : first + CHUNK]
            wanted = len(chunk) if all_logits else int(first + CHUNK >= len(given))
            result = _advance([self], chunk[None], wanted)
            if all_logits:
                logits[first : first + CHUNK] = result
        return logits if all_logits else result[0]

    def rewind(self, position: int) -> None:
        """Forget all but the first `position` tokens.

        If a sliding window has dropped what those need, they are fed again.
        """
        position = integer_within("rewind", "position", position, 0, self.position)
        kept = self._tokens[:position]
        if kept and self._cache.can_go_back(self._furthest, position):
            self._tokens = kept
            return
        self._tokens, self._furthest = [], 0
        if kept:
            self.feed(kept)

    def __copy__(self) -> "Sequence":
        cache = self._cache.copy(self._furthest)
        return self._over(self._network, cache, list(self._tokens), self._furthest)

    def __deepcopy__(self, memo: Any) -> "Sequence":
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<Sequence of {self.position} tokens, with a context of {self.context}>"

    def _check_room(self, call: str, count: int) -> None:
        if self.position + count > self.context:
            raise ValueError(
                f"{call}: {count} more tokens after {self.position} don't fit the context of"
                f" {self.context}"
            )


def as_tokens(call: str, tokens: ArrayLike, network: Network) -> NDArray[np.int64]:
    if isinstance(tokens, str):
        raise TypeError(f"{call}: tokens must be integers, got a str; `encode` gives its tokens")
    given = as_indices(call, "tokens", tokens, network.description.vocabulary)
    if given.ndim != 1:
        raise ValueError(f"{call}: tokens must have one axis, got shape {given.shape}")
    return given.astype(np.int64, copy=False)


def check_sequence(call: str, sequence: Any, network: Network) -> None:
    check_type(call, "sequence", sequence, Sequence)
    if sequence._network is not network:
        raise ValueError(f"{call}: this Sequence is another model's")


def step(
    network: Network, sequences: abc.Sequence[Sequence], tokens: ArrayLike
) -> NDArray[np.float32]:
    given = as_tokens("step", tokens, network)
    for sequence in sequences:
        check_sequence("step", sequence, network)
        sequence._check_room("step", 1)
    if len(given) != len(sequences):
        raise ValueError(f"step: got {len(sequences)} sequences and {len(given)} tokens")
    if len(set(sequences)) != len(sequences):
        raise ValueError("step: a sequence is given twice; fork it with copy.deepcopy")
    if 0 < len(given) <= CHUNK:
        return _advance(sequences, given[:, None], len(given))
    logits = np.empty((len(given), network.description.vocabulary), np.float32)
    for first in range(0, len(given), CHUNK):
        batch = slice(first, first + CHUNK)
        logits[batch] = _advance(sequences[batch], given[batch, None], len(given[batch]))
    return logits


def _advance(
    sequences: abc.Sequence[Sequence], tokens: NDArray[np.int64], wanted: int
) -> NDArray[np.float32]:
    """If this is interrupted, the caches' spare slots leave each sequence able to go on."""
    for sequence in sequences:
        sequence._furthest = max(sequence._furthest, sequence.position + tokens.shape[1])
    caches, positions = [s._cache for s in sequences], [s.position for s in sequences]
    logits = sequences[0]._network.run(caches, positions, tokens, wanted)
    for sequence, own in zip(sequences, tokens.tolist(), strict=True):
        sequence._tokens += own
    return logits
