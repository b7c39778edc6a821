"""One conversation's passes through a model: its buffers, KV caches and programs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..device.protocol import FLOAT32, Buffer, Step
from ..nn.decoder import Buffers, Cache, Pass
from .config import GenerateConfig
from .lm import MoshiLm
from .weights import Slice

END_OF_TEXT = 2
_CALL = "MoshiGenState"


class _Program(NamedTuple):
    tokens: Buffer  # a row for each embedding
    run: Callable[[], None]
    logits: Buffer


class Runner:
    """A pass depends only on its arguments and on earlier positions, so it can be made again."""

    def __init__(self, lm: MoshiLm, config: GenerateConfig) -> None:
        _check_fit(lm, config)
        model, weights = lm._stored.architecture, lm._weights
        self.lm, self._weights, self._device = lm, weights, weights.decoder.device
        self._guidance = config.guidance
        self._batch = batch = 1 if config.guidance == 1 else 2
        conditions = np.zeros((batch, model.shape.width), FLOAT32)
        for row, value in enumerate((config.condition, config.negative_condition)[:batch]):
            conditions[row] = weights.condition(_CALL, value)
        # Hibiki may end its text before the speaker does, and then hears padding in its place.
        self._heard_as = {END_OF_TEXT: model.text_pad} if model.model_type == "hibiki" else {}

        usual = np.float32 if weights.is_float32 else np.float16
        dtype = np.dtype(usual if config.cache_dtype is None else config.cache_dtype)
        context = config.context or model.context
        self._caches = [Cache(weights.decoder, context, dtype, 1) for _ in range(batch)]
        slices = weights.slices[: config.generated_audio_codebooks]
        self._slice_caches = [
            Cache(own.decoder, len(slices), FLOAT32, 1) for own in slices[:1] * batch
        ]
        with self._device as device:
            self._hidden = device.zeros(conditions.shape)
            self._temporal = self._prepare_temporal(conditions, config.total_audio_codebooks())
            buffers = Buffers(device)
            self._slices = [self._prepare_slice(*each, buffers) for each in enumerate(slices)]

    def text_logits(self, position: int, text: int, audio: Sequence[int]) -> NDArray[np.float32]:
        with self._device:
            self._layers.seek(self._caches, [position] * self._batch)
            return self._run(self._temporal, [self._heard_as.get(text, text), *audio])

    def audio_logits(self, index: int, previous: int) -> NDArray[np.float32]:
        """Slices go in order after the text, and each is given the token drawn before it."""
        with self._device:
            return self._run(self._slices[index], [previous])

    def hidden(self) -> NDArray[Any]:
        """The last step's, which every head reads."""
        with self._device as device:
            return np.asarray(device.read(self._hidden)[0])

    def _run(self, program: _Program, tokens: list[int]) -> NDArray[np.float32]:
        self._device.write(program.tokens, np.array(tokens, np.int64).repeat(self._batch))
        program.run()
        rows = self._device.read(program.logits)
        logits: NDArray[np.float32] = rows[0]
        return logits if self._batch == 1 else rows[1] + (logits - rows[1]) * self._guidance

    def _prepare_temporal(self, conditions: NDArray[np.float32], streams: int) -> _Program:
        device, weights, batch, cache = self._device, self._weights, self._batch, self._caches[0]
        tables = weights.text_embedding, *weights.audio_embeddings[:streams]
        tokens, x = device.zeros((len(tables), batch), np.int64), device.zeros(conditions.shape)
        logits = device.zeros((batch, weights.text_head.outputs))
        self._layers = Pass(weights.decoder, x, batch, cache.dtype, cache.length)
        steps = [
            Step(device.activate(x.size, "none"), (device.put(conditions, FLOAT32), x)),
            *(
                Step(device.take(table, batch, add=True), (tokens[n], x))
                for n, table in enumerate(tables)
            ),
            *self._layers.steps,
            weights.norm.step(device, x, self._hidden),
            weights.text_head.step(device, self._hidden, logits),
        ]
        return _Program(tokens, device.program(steps), logits)

    def _prepare_slice(self, index: int, own: Slice, buffers: Buffers) -> _Program:
        device, batch, caches = self._device, self._batch, self._slice_caches
        tokens, x = device.zeros((1, batch), np.int64), buffers("x", batch, own.project_in.outputs)
        embedded = buffers("embedded", batch, own.embedding.shape[1]) if own.low_rank else x
        logits = buffers("logits", batch, own.head.outputs)
        layers = Pass(own.decoder, x, batch, FLOAT32, caches[0].length, buffers)
        layers.seek(caches, [index] * batch)
        steps = [
            Step(device.take(own.embedding, batch), (tokens[0], embedded)),
            *([own.low_rank.step(device, embedded, x)] if own.low_rank else []),
            own.project_in.step(device, self._hidden, x, add=True),
            *layers.steps,
            *([own.norm.step(device, x, x)] if own.norm else []),
            own.head.step(device, x, logits),
        ]
        return _Program(tokens, device.program(steps), logits)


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
