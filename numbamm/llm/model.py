"""`LanguageModel`."""

import copy
import os
from collections import abc
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._checks import check_type, flag, integer_within
from .._errors import FormatError
from ..device.protocol import MAX_CACHE_LENGTH
from ..io.loading import locate
from ..nn import kv_cache
from ..nn.sampling import LogitsProcessor
from ..ops.gpu import Gpu, device_of
from .chat import ChatTemplate, Messages
from .generation import Reply, pieces
from .network import Network
from .sequence import Sequence, as_tokens, check_sequence, step
from .stored import open_model
from .tokenizer import TextStream, Tokenizer
from .weights import checked_format, load_weights

Prompt: TypeAlias = str | Messages | abc.Sequence[int] | NDArray[np.integer[Any]]
_USUAL_GPU_CONTEXT = 8192  # a GPU's cache takes all of its memory at once


class LanguageModel:
    """A decoder-only language model with its tokenizer. Get one from `load`.

    It never changes, so threads may share it.

    Examples
    --------
    >>> from numbamm.llm import LanguageModel
    >>> model = LanguageModel.load(tiny_llama, quantize="q8_0")
    >>> model.decode(model.encode("Why is the sky blue?"))
    'Why is the sky blue?'
    >>> chat = [{"role": "user", "content": "Why is the sky blue?"}]
    >>> model.generate(chat, max_tokens=5) == "".join(model.stream(chat, max_tokens=5))
    True
    """

    __module__ = "numbamm.llm"
    _network: Network
    _own_tokenizer: Tokenizer | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a LanguageModel with LanguageModel.load")

    @classmethod
    def load(
        cls,
        file_folder_or_hub_id: str | os.PathLike[str],
        filename: str | None = None,
        revision: str | None = None,
        quantize: str | None = None,
        gpu: Gpu | None = None,
        *,
        cache_dtype: DTypeLike | None = None,
        exact: bool = False,
    ) -> "LanguageModel":
        """Load a GGUF file, or safetensors with their config.json and tokenizer.

        Parameters
        ----------
        file_folder_or_hub_id, filename, revision
            As for `numbamm.load`. Quantized weights, in any dialect, run as they are.
        quantize : str, optional
            For the matrices that are floats: one of llama.cpp's mixtures, such as "q4_k_m" or
            "q4_0", or any other format of `numbamm.quantize`.
        gpu : Gpu, optional
            Where the weights and the caches are kept.
        cache_dtype : float32, float16, bfloat16 or int8, optional
            Of keys and values. It is float16 for a quantized model, and otherwise float32.
        exact : bool
            As for `numbamm.qmatmul`: activations are not rounded to 8 bits.

        Raises
        ------
        FormatError
            The architecture is unknown, or a key or a tensor that would change the result is.
        """
        call = "LanguageModel.load"
        format, device = checked_format(quantize), device_of(call, gpu)
        dtype = (
            None if cache_dtype is None else kv_cache.cache_dtype(call, "cache_dtype", cache_dtype)
        )
        stored = open_model(*locate(file_folder_or_hub_id, filename, revision))
        tokenizer = stored.tokenizer() if stored.has_tokenizer else None
        weights = load_weights(stored, device, format, flag(call, "exact", exact))
        usual = np.dtype(np.float16 if weights.is_quantized else np.float32)
        model = object.__new__(cls)
        model._network = Network(stored.description, weights, usual if dtype is None else dtype)
        model._own_tokenizer = tokenizer
        return model

    @property
    def context(self) -> int:
        """The most tokens that a sequence can hold."""
        return min(self._network.description.context, MAX_CACHE_LENGTH)

    @property
    def vocabulary(self) -> int:
        """The number of tokens, and so of logits."""
        return self._network.description.vocabulary

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokens at which generation stops."""
        return self._tokenizer.end_tokens

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that turns messages into text. A base model may have none."""
        return self._tokenizer.vocabulary.chat_template

    def encode(
        self,
        text: str | Messages,
        *,
        special: bool = True,
        chat_options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens that `generate` begins with, for a text or for chat messages.

        A text starts with the model's start token, if it uses one. With `special=False`, the
        spelling of a special token is ordinary text, as it always is within a message.
        """
        if isinstance(text, str):
            tokenizer = self._tokenizer
            return tokenizer.start + tokenizer.encode(text if special else tokenizer.escape(text))
        if not isinstance(text, list | tuple):
            raise TypeError(
                f"encode: expected a str or a list of messages, got {type(text).__name__}"
            )
        return self._template.tokens("encode", text, chat_options)

    def decode(self, tokens: ArrayLike, *, special: bool = True) -> str:
        """The text of some tokens, without the start token that `encode` adds.

        With `special=False`, all special tokens are left out. Bytes that are not UTF-8 give U+FFFD.
        """
        given, start = as_tokens("decode", tokens, self._network).tolist(), self._tokenizer.start
        text = TextStream(self._tokenizer, starts_text=True, special=special)
        return text.add(given[1:] if given[:1] == start else given) + text.finish()

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 256,
        sampler: LogitsProcessor | None = None,
        *,
        sequence: Sequence | None = None,
        chat_options: Mapping[str, Any] | None = None,
    ) -> str:
        """Continue a text, or reply to a chat, up to an end token.

        Parameters
        ----------
        prompt : str, list of messages, or list of tokens
            A message is a dict such as `{"role": "user", "content": "Hello"}`.
        max_tokens : int
            The most to generate. A full context stops it too, with a warning in the log.
        sampler : LogitsProcessor, optional
            Without one, it takes the likeliest token each time.
        sequence : Sequence, optional
            The cache to work in. Whatever it holds of the start of the prompt is not read again,
            so pass the same one for each turn of a chat.
        chat_options : dict, optional
            Variables for the chat template, such as `tools` or `enable_thinking`.

        Returns
        -------
        str
            The new text, without special tokens.

        Raises
        ------
        ValueError
            The prompt is longer than the context.
        """
        reply = self._reply("generate", prompt, max_tokens, sampler, sequence, chat_options)
        return "".join(text for _, text in pieces([reply]))

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 256,
        sampler: LogitsProcessor | None = None,
        *,
        sequence: Sequence | None = None,
        chat_options: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """What `generate` gives, in pieces as they come. No piece splits a character."""
        reply = self._reply("stream", prompt, max_tokens, sampler, sequence, chat_options)
        return (text for _, text in pieces([reply]) if text)

    def generate_many(
        self,
        prompts: abc.Iterable[Prompt],
        max_tokens: int = 256,
        sampler: LogitsProcessor | abc.Sequence[LogitsProcessor] | None = None,
        *,
        chat_options: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """What `generate` gives for each prompt, with one pass over the weights for each step.

        With one `sampler`, each prompt draws from a copy of it, so equal prompts get equal replies.
        For several replies to one prompt, give a list with a sampler for each.
        """
        call = "generate_many"
        if isinstance(prompts, str | Mapping):
            raise TypeError(
                f"{call}: prompts must be a list of them, got a {type(prompts).__name__}"
            )
        given = list(prompts)
        samplers: abc.Sequence[LogitsProcessor | None]
        if isinstance(sampler, abc.Sequence):
            if len(samplers := sampler) != len(given):
                raise ValueError(f"{call}: got {len(given)} prompts and {len(samplers)} samplers")
        else:  # the first advances the sampler, so that the next call draws anew
            samplers = [copy.deepcopy(sampler) if n else sampler for n in range(len(given))]
        replies = [
            self._reply(call, prompt, max_tokens, own, None, chat_options)
            for prompt, own in zip(given, samplers, strict=True)
        ]
        texts: list[list[str]] = [[] for _ in replies]
        for number, text in pieces(replies):
            texts[number].append(text)
        return ["".join(parts) for parts in texts]

    def start(self, context: int | None = None) -> Sequence:
        """An empty sequence, with room for `context` tokens.

        By default that is the model's own context: on the CPU, a cache takes memory only as it
        fills. On a GPU the default is at most 8,192.
        """
        if context is None:
            is_cpu = self._network.device.id is None
            context = self.context if is_cpu else min(self.context, _USUAL_GPU_CONTEXT)
        context = integer_within("start", "context", context, 1, self.context)
        return Sequence._over(self._network, self._network.cache(context), [], 0)

    def step(self, sequences: abc.Iterable[Sequence], tokens: ArrayLike) -> NDArray[np.float32]:
        """Feed each sequence one token, in one pass over the weights.

        The sequences may be at any positions. The logits have shape (len(sequences), vocabulary),
        and on the CPU each row has the bits that `feed` would give.
        """
        return step(self._network, list(sequences), tokens)

    def __copy__(self) -> "LanguageModel":
        return self

    def __deepcopy__(self, memo: Any) -> "LanguageModel":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a LanguageModel can't be pickled; load it in the other process")

    def __repr__(self) -> str:
        model = self._network.description
        return f"<LanguageModel: {model.family.model_type}, {model.layers} layers of {model.width}>"

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._own_tokenizer is None:
            raise FormatError("this model's files have no tokenizer, so it only gives logits")
        return self._own_tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise ValueError("this model has no chat template, so its prompt must be a text")
        return ChatTemplate(self._tokenizer, self.chat_template)

    def _reply(
        self,
        call: str,
        prompt: Any,
        max_tokens: int,
        sampler: LogitsProcessor | None,
        sequence: Sequence | None,
        chat_options: Mapping[str, Any] | None,
    ) -> Reply:
        max_tokens = integer_within(call, "max_tokens", max_tokens, 0)
        sampler = LogitsProcessor(temperature=0) if sampler is None else sampler
        check_type(call, "sampler", sampler, LogitsProcessor)
        if not isinstance(prompt, str | list | tuple | np.ndarray):
            raise TypeError(
                f"{call}: a prompt is a str, or a list of messages or of tokens,"
                f" got {type(prompt).__name__}"
            )
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt)
        if is_chat:
            tokens = self._template.tokens(call, cast(Messages, prompt), chat_options)
        elif isinstance(prompt, str):
            tokens = self.encode(prompt)
        else:
            tokens = as_tokens(call, prompt, self._network).tolist()
        if not tokens:
            raise ValueError(f"{call}: the prompt has no tokens")
        if sequence is None:
            sequence = self.start(min(len(tokens) + max_tokens, self.context))
        check_sequence(call, sequence, self._network)
        if len(tokens) > sequence.context:
            raise ValueError(
                f"{call}: the prompt has {len(tokens)} tokens, and the context holds"
                f" {sequence.context}"
            )
        starts_text = is_chat or tokens == self._tokenizer.start
        return Reply(self._tokenizer, sequence, tokens, max_tokens, sampler, starts_text)
