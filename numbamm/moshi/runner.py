"""One conversation's passes through a model: its buffers, KV caches and recorded steps.

Embeddings and guidance stay on the host, beside the sampling, whatever the backend.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..nn.transformer import Shape, Stack
from ..ops.backend import Backend, Buffer
from ..ops.rotation import rotation
from .config import GenerateConfig
from .lm import MoshiLm
from .weights import Slice, Weights

END_OF_TEXT = 2
_CALL = "MoshiGenState"
_FLOAT32 = np.dtype(np.float32)


class _Pass(NamedTuple):
    x: Buffer
    run: Callable[[], None]
    logits: Buffer


class _Position:
    """Where a token stands, as `Backend.attend` reads it."""

    def __init__(self, backend: Backend, shape: Shape, index: int = 0) -> None:
        self._backend, self._shape = backend, shape
        self.index = backend.zeros((1,), np.int64)
        self.turns = backend.zeros((1, 2, shape.head_size)) if shape.rope_base else None
        self.move(index)

    def move(self, index: int) -> None:
        backend, shape = self._backend, self._shape
        backend.write(self.index, np.array([index], np.int64))
        if shape.rope_base:
            turns = rotation(index, 1, shape.head_size, shape.rope_base, shape.interleaved)
            backend.write(self.turns, turns)


class Runner:
    """A pass depends only on its arguments and on earlier positions, so it can be made again."""

    def __init__(self, lm: MoshiLm, config: GenerateConfig) -> None:
        _check_fit(lm, config)
        model, weights, backend = lm._stored.architecture, lm._weights, lm._backend
        self.lm, self._weights, self._backend = lm, weights, backend
        self._guidance = config.guidance
        self._batch = batch = 1 if config.guidance == 1 else 2
        self._conditions = np.zeros((batch, model.shape.width), _FLOAT32)
        for row, value in enumerate((config.condition, config.negative_condition)[:batch]):
            self._conditions[row] = weights.condition(_CALL, value)
        # Hibiki may end its text before the speaker does, and then hears padding in its place.
        self._heard_as = {END_OF_TEXT: model.text_pad} if model.model_type == "hibiki" else {}

        usual = np.float32 if weights.is_float32 else np.float16
        dtype = np.dtype(usual if config.cache_dtype is None else config.cache_dtype)
        context = config.context or model.context
        self._stack = stack = Stack(backend, model.shape, weights.layers, batch, context, dtype)
        self._position = _Position(backend, model.shape)
        logits = backend.zeros((batch, model.text_vocabulary))
        step = partial(_temporal_step, backend, weights, stack, self._position, logits)
        self._temporal = _Pass(stack.x, backend.record(step), logits)

        self._slices: list[_Pass] = []
        slices = weights.slices[: config.generated_audio_codebooks]
        if model.depformer and slices:
            shape, layers = model.depformer.shape, [layer for s in slices for layer in s.layers]
            stack = Stack(backend, shape, layers, batch, len(slices), _FLOAT32)
            logits = backend.zeros((batch, model.audio_pad))
            x = backend.zeros((batch, model.depformer.rank)) if model.depformer.rank else stack.x
            for index, own in enumerate(slices):
                buffers = _Position(backend, shape, index), self._stack.normed, x, logits
                step = partial(_slice_step, backend, own, stack, *buffers)
                self._slices.append(_Pass(x, backend.record(step), logits))

    def text_logits(self, position: int, text: int, audio: Sequence[int]) -> NDArray[np.float32]:
        x = self._weights.text_embedding[self._heard_as.get(text, text)]
        for embedding, code in zip(self._weights.audio_embeddings, audio, strict=False):
            x += embedding[code]
        self._position.move(position)
        return self._run(self._temporal, x + self._conditions)

    def audio_logits(self, index: int, previous: int) -> NDArray[np.float32]:
        """Slices go in order after the text, and each is given the token drawn before it."""
        x = self._weights.slices[index].embedding[previous]
        return self._run(self._slices[index], x[None].repeat(self._batch, axis=0))

    def hidden(self) -> NDArray[Any]:
        """The last step's, which every head reads."""
        return np.asarray(self._backend.read(self._stack.normed)[0])

    def _run(self, step: _Pass, x: NDArray[np.float32]) -> NDArray[np.float32]:
        self._backend.write(step.x, x)
        step.run()
        rows = self._backend.read(step.logits)
        logits: NDArray[np.float32] = rows[0]
        return logits if self._batch == 1 else rows[1] + (logits - rows[1]) * self._guidance


def _temporal_step(
    backend: Backend, weights: Weights, stack: Stack, position: _Position, logits: Buffer
) -> None:
    stack.run(weights.layers, position.index, position.turns)
    backend.linear(stack.normalise(weights.norm), weights.text_head, logits)


def _slice_step(
    backend: Backend,
    own: Slice,
    stack: Stack,
    position: _Position,
    hidden: Buffer,
    embedded: Buffer,
    logits: Buffer,
) -> None:
    if own.low_rank is not None:
        backend.linear(embedded, own.low_rank, stack.x)
    backend.linear(hidden, own.project_in, stack.x, add=True)
    stack.run(own.layers, position.index, position.turns)
    backend.linear(stack.normalise(own.norm) if own.norm else stack.x, own.head, logits)


def _check_fit(lm: MoshiLm, config: GenerateConfig) -> None:
    model = lm._stored.architecture
    # The user's columns follow the generated ones, and must meet the user's embeddings.
    fewest = model.slices if config.input_audio_codebooks and model.streams > model.slices else 0
    for name, value, least, most in (
        ("generated_audio_codebooks", config.generated_audio_codebooks, fewest, model.slices),
        ("total_audio_codebooks", config.total_audio_codebooks(), 0, model.streams),
        ("audio_vocab_size", config.audio_vocab_size, model.audio_pad + 1, model.audio_pad + 1),
        ("text_pad_token", config.text_pad_token, 0, model.text_vocabulary - 1),
        ("text_start_token", config.text_start_token, 0, model.text_start),
        ("context", config.context or 1, 1, model.context),
    ):
        if not least <= value <= most:
            allowed = most if least == most else f"at most {most}"
            raise ValueError(
                f"{_CALL}: the config's {name} is {value}, but must be {allowed} for this model;"
                " start from GenerateConfig.for_model(lm)"
            )
    if config.guidance != 1 and not model.conditioner:
        raise ValueError(f"{_CALL}: guidance must be 1, since this model takes no condition")
