"""Replies, drawn a token at a time, alone or in a batch."""

import itertools
import logging
from collections import abc
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from ..nn.sampling import LogitsProcessor
from .sequence import Sequence, step
from .tokenizer import TextStream, Tokenizer

_log = logging.getLogger("numbamm")


class Reply:
    """One prompt's generation. `sequence` may hold other tokens, of which what matches is kept."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        sequence: Sequence,
        prompt: list[int],
        max_tokens: int,
        sampler: LogitsProcessor,
        starts_text: bool,
    ) -> None:
        self.sequence, self.tokens, self.is_done = sequence, list(prompt), not max_tokens
        self._ends, self._sampler = tokenizer.end_tokens, sampler
        self._most = len(prompt) + max_tokens
        self._text = TextStream(tokenizer, starts_text=starts_text)

    def begin(self) -> str:
        """Read the prompt, and draw the first token."""
        if self.is_done:
            return ""
        pairs = zip(self.sequence.tokens, self.tokens[:-1], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        self.sequence.rewind(shared)
        return self.draw(self.sequence.feed(self.tokens[shared:]))

    def draw(self, logits: NDArray[Any]) -> str:
        """The text that the next token completes, which may be none."""
        token, text = self._sampler.sample(logits, self.tokens), ""
        if token not in self._ends:
            self.tokens.append(token)
            text = self._text.add([token])
        self.is_done = token in self._ends or len(self.tokens) == self._most
        if not self.is_done and len(self.tokens) > self.sequence.context:
            _log.warning("the reply is cut short: the context of %d is full", self.sequence.context)
            self.is_done = True
        return text + self._text.finish() if self.is_done else text


def pieces(replies: abc.Sequence[Reply]) -> Iterator[tuple[int, str]]:
    """Each piece of text as it comes, with the number of its reply."""
    for number, reply in enumerate(replies):
        yield number, reply.begin()
    while going := {number: reply for number, reply in enumerate(replies) if not reply.is_done}:
        sequences = [reply.sequence for reply in going.values()]
        if any(reply.sequence.position != len(reply.tokens) - 1 for reply in going.values()):
            raise ValueError("stream: the sequence was changed while its reply was under way")
        logits = step(sequences[0]._network, sequences, [r.tokens[-1] for r in going.values()])
        for (number, reply), row in zip(going.items(), logits, strict=True):
            yield number, reply.draw(row)
