"""`MoshiGenState`: the table of delayed codes, and the steps that fill it."""

import contextlib
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._checks import as_columns, check_type, integer_within
from .._interrupts import uninterrupted
from ..nn.decoder import Cache
from ..nn.sampling import LogitsProcessor
from ..ops.arguments import as_indices
from .batch import Kind, Request, Result
from .config import GenerateConfig
from .lm import MoshiLm

END_OF_TEXT = 2
_CALL = "MoshiGenState"


class _Memory:
    """What a conversation keeps for one model: its KV caches, and what is added to each input."""

    def __init__(self, lm: MoshiLm, config: GenerateConfig) -> None:
        _check_fit(lm, config)
        model, weights, is_guided = lm._stored.architecture, lm._weights, config.guidance != 1
        given = (config.condition, config.negative_condition)[: 1 + is_guided]
        self.lm, self.conditions = lm, np.zeros((len(given), model.shape.width), np.float32)
        for row, value in zip(self.conditions, given, strict=True):
            row[:] = weights.condition(_CALL, value)
        usual = np.float32 if weights.is_float32 else np.float16
        dtype = np.dtype(usual if config.cache_dtype is None else config.cache_dtype)
        self.caches = [
            Cache(weights.decoder, config.context or model.context, dtype, 1) for _ in given
        ]
        self.kind = Kind(
            config.total_audio_codebooks(), config.generated_audio_codebooks, dtype, is_guided
        )


class _Next(NamedTuple):
    """A conversation's step, before it is taken."""

    state: "MoshiGenState"
    memory: _Memory
    request: Request
    codes: list[int]  # the user's


class MoshiGenState:
    """One conversation: its tokens, its samplers and its KV cache. Each step is an 80 ms frame.

    It belongs to one thread at a time, and to the model of its first step until it is reset.

    Parameters
    ----------
    max_steps : int or None
        How many steps are allowed. With None there is no end, and only the text history grows.
    text_lp, audio_lp : LogitsProcessor
    config : GenerateConfig

    Examples
    --------
    >>> from numbamm.moshi import GenerateConfig, LogitsProcessor, MoshiGenState, MoshiLm
    >>> lm, greedy = MoshiLm.load(tiny_moshi), LogitsProcessor(temperature=0)
    >>> state = MoshiGenState(None, greedy, greedy, GenerateConfig.for_model(lm))
    >>> token = state.step(lm, state.config().text_start_token, [5, 9])
    >>> state.last_audio_frame() is None  # the second codebook lags by a frame
    True
    >>> token = state.step(lm, token, [7, 1])
    >>> state.step_idx(), len(state.last_audio_frame())
    (2, 2)
    """

    __module__ = "numbamm.moshi"

    def __init__(
        self,
        max_steps: int | None,
        text_lp: LogitsProcessor,
        audio_lp: LogitsProcessor,
        config: GenerateConfig,
    ) -> None:
        check_type("MoshiGenState", "config", config, GenerateConfig)
        _check_settings("MoshiGenState", max_steps, text_lp, audio_lp)
        self._config, self._delays = config, config._delays()
        self._memory: _Memory | None = None
        self._last: Result | None
        self._start(max_steps, text_lp, audio_lp)

    def config(self) -> GenerateConfig:
        return self._config

    def step_idx(self) -> int:
        """How many steps have been taken."""
        return len(self._text)

    def text_tokens(self) -> list[int]:
        """Each step's text token, padding included."""
        return self._text.tolist()

    def last_text_logits(self) -> NDArray[np.float32] | None:
        """The last step's, after guidance and before the sampler; None before the first."""
        return None if self._last is None else self._last.text_logits.copy()

    def last_extra_heads(self) -> NDArray[np.float32] | None:
        """The last step's probabilities, (heads, classes), from an STT model's voice activity
        heads. Other models have 0 heads. None before the first step.
        """
        if self._memory is None or self._last is None:
            return None
        scores = (self._memory.lm._weights.extra_heads * self._last.hidden).sum(axis=-1)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))

    def last_audio_frame(self) -> list[int] | None:
        """The model's latest whole frame. None during the delay, or if it doesn't speak."""
        spoken = self._config.generated_audio_codebooks
        frame = self.step_idx() - 1 - max(self._delays[:spoken], default=0)
        return self._row(frame)[:spoken] if spoken and frame >= 0 else None

    def step(
        self,
        lm: MoshiLm,
        text_token: int,
        input_audio: ArrayLike,
        force_text_token: int | None = None,
    ) -> int:
        """Take one frame from the user, and make one of text and audio.

        If it raises, the conversation and its samplers stand where they did.

        Parameters
        ----------
        lm : MoshiLm
        text_token : int
            `config().text_start_token` at first, and then what the step before returned.
        input_audio : sequence of int
            The user's codes, one for each input codebook. The model hears them from the next step.
        force_text_token : int, optional
            Say this instead of sampling. The audio follows it.

        Returns
        -------
        int
            The text token.
        """
        check_type("step", "lm", lm, MoshiLm)
        return _take(lm, [self._request("step", lm, text_token, input_audio, force_text_token)])[0]

    def reset(
        self,
        lm: MoshiLm,
        max_steps: int | None,
        text_lp: LogitsProcessor,
        audio_lp: LogitsProcessor,
    ) -> None:
        """Start again with this model, limit and samplers. The same model keeps its buffers."""
        check_type("reset", "lm", lm, MoshiLm)
        _check_settings("reset", max_steps, text_lp, audio_lp)
        self._memory = self._memory_for(lm)
        self._start(max_steps, text_lp, audio_lp)

    def _start(
        self, max_steps: int | None, text_lp: LogitsProcessor, audio_lp: LogitsProcessor
    ) -> None:
        self._max_steps, self._text_lp, self._audio_lp = max_steps, text_lp, audio_lp
        self._text, self._words = array("i"), array("i")
        self._last = None
        # A row is a frame in real time, the model's codes first. Only the latest are read.
        self._frames = [[0] * len(self._delays) for _ in range(max(self._delays, default=0) + 2)]

    def _row(self, frame: int) -> list[int]:
        return self._frames[frame % len(self._frames)]

    def _memory_for(self, lm: MoshiLm) -> _Memory:
        memory = self._memory
        return memory if memory and memory.lm is lm else _Memory(lm, self._config)

    def _request(self, call: str, lm: MoshiLm, text: Any, audio: ArrayLike, forced: Any) -> _Next:
        """The next step, checked. Nothing changes."""
        config, model, step = self._config, lm._stored.architecture, self.step_idx()
        if self._memory is not None and self._memory.lm is not lm and step:
            raise ValueError(f"{call}: this conversation began with another model; reset it first")
        if self._max_steps is not None and step >= self._max_steps:
            raise ValueError(
                f"{call}: all {self._max_steps} of max_steps have been taken; reset the state, or"
                " give max_steps=None for no end"
            )
        memory = self._memory_for(lm)
        text = integer_within(call, "text_token", text, 0, model.text_start)
        if forced is not None:
            forced = integer_within(call, "force_text_token", forced, 0, model.text_vocabulary - 1)
        codes = as_indices(call, "input_audio", audio, config.audio_vocab_size)
        if codes.shape != (config.input_audio_codebooks,):
            raise ValueError(
                f"{call}: input_audio must be one frame of {config.input_audio_codebooks} codes,"
                f" got shape {codes.shape}"
            )
        if text == END_OF_TEXT and model.model_type == "hibiki":  # the speaker may yet go on
            text = model.text_pad
        delayed = [
            self._row(step - 1 - delay)[column] if step > delay else config.audio_pad_token()
            for column, delay in enumerate(self._delays)
        ]
        request = Request(
            *(memory.caches, step, [text, *delayed], memory.conditions, config.guidance),
            *(self._text_lp, self._audio_lp, self._words, config.text_pad_token, forced),
        )
        return _Next(self, memory, request, codes.tolist())

    def _commit(self, memory: _Memory, result: Result, codes: list[int]) -> None:
        config, step, (text, *spoken) = self._config, self.step_idx(), result.tokens
        self._row(step)[len(spoken) :] = codes
        for column, code in enumerate(spoken):
            self._row(max(step - self._delays[column], 0))[column] = code
        if text not in (config.text_pad_token, config.text_eop_token, config.text_start_token):
            self._words.append(text)
        self._memory, self._last = memory, result
        self._text.append(text)


def step_many(
    lm: MoshiLm,
    states: Iterable[MoshiGenState],
    text_tokens: Iterable[int],
    input_audio: Iterable[ArrayLike],
    force_text_tokens: Iterable[int | None] | None = None,
) -> list[int]:
    """`MoshiGenState.step` for each state, in one pass over the weights.

    On the CPU each gives the same bits as it does alone. Any state may be at any step, and may be
    left out of any call. If it raises, every conversation stands where it did.

    Parameters
    ----------
    lm : MoshiLm
    states : sequence of MoshiGenState
        Those that differ in their codebooks, their cache's dtype or in having guidance take
        separate passes.
    text_tokens, input_audio, force_text_tokens : sequences
        Each state's arguments to `step`.

    Returns
    -------
    list of int
        Each one's text token.

    Examples
    --------
    >>> from numbamm.moshi import GenerateConfig, LogitsProcessor, MoshiGenState, MoshiLm, step_many
    >>> lm, greedy = MoshiLm.load(tiny_moshi), LogitsProcessor(temperature=0)
    >>> config = GenerateConfig.for_model(lm)
    >>> states = [MoshiGenState(None, greedy, greedy, config) for _ in range(2)]
    >>> tokens = step_many(lm, states, [config.text_start_token] * 2, [[5, 9], [7, 1]])
    >>> tokens = step_many(lm, states[:1], tokens[:1], [[2, 4]])
    >>> [state.step_idx() for state in states]
    [2, 1]
    """
    given = {"states": states, "text_tokens": text_tokens, "input_audio": input_audio}
    if force_text_tokens is not None:
        given["force_text_tokens"] = force_text_tokens
    members, *arguments = as_columns("step_many", given)
    if force_text_tokens is None:
        arguments.append([None] * len(members))
    check_type("step_many", "lm", lm, MoshiLm)
    for state in members:
        check_type("step_many", "each of states", state, MoshiGenState)
    if len({*members}) < len(members):
        raise ValueError("step_many: a state is given twice")
    rows = zip(members, *arguments, strict=True)
    return _take(lm, [state._request("step_many", lm, *rest) for state, *rest in rows])


def _take(lm: MoshiLm, steps: list[_Next]) -> list[int]:
    """All of the steps or none, with a pass for each kind. It gives their text tokens."""
    results: dict[MoshiGenState, Result] = {}
    with _rewinding_on_failure([step.request for step in steps]):
        for kind in dict.fromkeys(step.memory.kind for step in steps):
            requests = {step.state: step.request for step in steps if step.memory.kind == kind}
            with lm._batches.borrow(kind, len(requests)) as batch:
                results |= zip(requests, batch.run([*requests.values()]), strict=True)
    with uninterrupted():
        for state, memory, _, codes in steps:
            state._commit(memory, results[state], codes)
    return [results[step.state].tokens[0] for step in steps]


@contextlib.contextmanager
def _rewinding_on_failure(requests: list[Request]) -> Iterator[None]:
    """Take back the samplers' draws if the block raises. A subclass may have no generator."""
    samplers = [sampler for each in requests for sampler in (each.text_sampler, each.audio_sampler)]
    generators = [each._random.bit_generator for each in samplers if hasattr(each, "_random")]
    before = [generator.state for generator in generators]
    try:
        yield
    except BaseException:
        for generator, state in zip(generators, before, strict=True):
            generator.state = state
        raise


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


def _check_settings(call: str, max_steps: Any, text_lp: Any, audio_lp: Any) -> None:
    if max_steps is not None:
        integer_within(call, "max_steps", max_steps, 0)
    check_type(call, "text_lp", text_lp, LogitsProcessor)
    check_type(call, "audio_lp", audio_lp, LogitsProcessor)
