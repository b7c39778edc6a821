"""Chat messages to tokens, through the model's template, which runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from .._checks import check_type
from .._errors import FormatError
from ..io.files import printable, quoted
from .encoders import BREAK
from .tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
_MAX_TEMPLATE_TEXT = 1 << 22  # characters that a template may add to the messages' own
_GENERATION_TAG = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")


class ChatTemplate:
    """It gives a template what transformers does."""

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        from jinja2 import TemplateError  # here, as a plain prompt needs none of it
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": _now}
        vocabulary = tokenizer.vocabulary
        for name, token in ("bos", vocabulary.bos), ("eos", next(iter(vocabulary.ends), None)):
            sandbox.globals[f"{name}_token"] = "" if token is None else vocabulary.pieces[token]
        self._tokenizer = tokenizer
        try:
            # These tags only mark the assistant's text, for training.
            self._template = sandbox.from_string(_GENERATION_TAG.sub(_as_if, source))
        except (TemplateError, RecursionError) as error:
            raise FormatError(f"the model's chat template is damaged: {printable(error)}") from None

    def tokens(self, call: str, messages: Messages, options: Mapping[str, Any] | None) -> list[int]:
        """The conversation so far, and the start of the assistant's turn."""
        _check(call, messages)
        check_type(call, "chat_options", options := {} if options is None else options, Mapping)
        variables = {"add_generation_prompt": True, "tools": None, "documents": None}
        variables |= self._escaped({**options, "messages": messages})
        limit, parts = _MAX_TEMPLATE_TEXT + 16 * len(repr(variables)), []
        try:
            for part in self._template.generate(variables):
                parts.append(part)
                if (limit := limit - len(part)) < 0:
                    raise ValueError("it writes millions of characters of its own")
        except Exception as error:  # a template is a program, and may fail in any way
            raise ValueError(
                f"{call}: the model's chat template failed: {printable(error)}"
            ) from None
        return self._tokenizer.encode("".join(parts))

    def _escaped(self, value: Any) -> Any:
        """A copy of plain data, in whose strings no special token is found."""
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise TypeError(f"a chat holds only what JSON can, got {type(value).__name__}")


def _check(call: str, messages: Messages) -> None:
    if not messages:
        raise ValueError(f"{call}: a chat needs at least one message")
    for message in messages:
        is_message = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not is_message or not message.keys() & {"content", "tool_calls"}:
            raise TypeError(
                f"{call}: a message is a dict with a 'role' and a 'content', got {quoted(message)}"
            )


def _as_if(tag: re.Match[str]) -> str:
    return f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return text.replace(json.dumps(BREAK)[1:-1], BREAK)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)
