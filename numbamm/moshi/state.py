"""`MoshiGenState`: the table of delayed codes, and the step that fills it."""

from array import array
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..nn.sampling import LogitsProcessor
from ..ops.arguments import as_indices, check_type, integer, integer_within
from .config import GenerateConfig
from .lm import MoshiLm
from .runner import Runner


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
        self._runner: Runner | None = None
        self._logits: NDArray[np.float32] | None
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
        return None if self._logits is None else self._logits.copy()

    def last_extra_heads(self) -> NDArray[np.float32] | None:
        """The last step's probabilities, (heads, classes), from an STT model's voice activity
        heads. Other models have 0 heads. None before the first step.
        """
        if self._runner is None or not self._text:
            return None
        scores = (self._runner.lm._weights.extra_heads * self._runner.hidden()).sum(axis=-1)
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

        If it raises, the conversation stands where it did.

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
        config, model, step = self._config, lm._stored.architecture, self.step_idx()
        if self._runner is not None and self._runner.lm is not lm and step:
            raise ValueError("step: this conversation began with another model; reset it first")
        if self._max_steps is not None and step >= self._max_steps:
            raise ValueError(
                f"step: all {self._max_steps} of max_steps have been taken; reset the state, or"
                " give max_steps=None for no end"
            )
        runner = self._runner_for(lm)
        text_token = _token("text_token", text_token, model.text_start + 1)
        if force_text_token is not None:
            force_text_token = _token("force_text_token", force_text_token, model.text_vocabulary)
        heard = as_indices("step", "input_audio", input_audio, config.audio_vocab_size)
        if heard.shape != (config.input_audio_codebooks,):
            raise ValueError(
                f"step: input_audio must be one frame of {config.input_audio_codebooks} codes,"
                f" got shape {heard.shape}"
            )

        pad = config.audio_pad_token()
        inputs = [
            self._row(step - 1 - delay)[column] if step > delay else pad
            for column, delay in enumerate(self._delays)
        ]
        logits = runner.text_logits(step, text_token, inputs)
        text = force_text_token
        if text is None:
            text = self._text_lp.sample(logits, self._words, config.text_pad_token)
            text = _token("the sampled token", text, len(logits))
        drawn = [text]
        for index in range(config.generated_audio_codebooks):
            code = self._audio_lp.sample(runner.audio_logits(index, drawn[-1]))
            drawn.append(_token("the sampled code", code, pad))

        self._row(step)[len(drawn) - 1 :] = heard.tolist()
        for column, code in enumerate(drawn[1:]):
            self._row(max(step - self._delays[column], 0))[column] = code
        if text not in (config.text_pad_token, config.text_eop_token, config.text_start_token):
            self._words.append(text)
        self._runner, self._logits = runner, logits
        self._text.append(text)
        return text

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
        self._runner = self._runner_for(lm)
        self._start(max_steps, text_lp, audio_lp)

    def _start(
        self, max_steps: int | None, text_lp: LogitsProcessor, audio_lp: LogitsProcessor
    ) -> None:
        self._max_steps, self._text_lp, self._audio_lp = max_steps, text_lp, audio_lp
        self._text, self._words = array("i"), array("i")
        self._logits = None
        # A row is a frame in real time, the model's codes first. Only the latest are read.
        self._frames = [[0] * len(self._delays) for _ in range(max(self._delays, default=0) + 2)]

    def _row(self, frame: int) -> list[int]:
        return self._frames[frame % len(self._frames)]

    def _runner_for(self, lm: MoshiLm) -> Runner:
        if self._runner is not None and self._runner.lm is lm:
            return self._runner
        return Runner(lm, self._config)


def _token(name: str, value: Any, count: int) -> int:
    return integer_within("step", name, value, 0, count - 1)


def _check_settings(call: str, max_steps: Any, text_lp: Any, audio_lp: Any) -> None:
    if max_steps is not None and integer(call, "max_steps", max_steps) < 0:
        raise ValueError(f"{call}: max_steps must be None or at least 0, got {max_steps}")
    check_type(call, "text_lp", text_lp, LogitsProcessor)
    check_type(call, "audio_lp", audio_lp, LogitsProcessor)
