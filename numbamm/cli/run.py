"""Generate text with a language model: answer a prompt or, without one, chat."""

import argparse
import contextlib
import re
import sys
import time
from collections.abc import Iterator

from ..io.files import printable
from ..llm import LanguageModel, LogitsProcessor, Sequence
from ..ops.gpu import Gpu
from .shared import add_model, add_threads, selectors, set_threads

_CLEAR = "/clear"
_USUAL_MAX_TOKENS = 2048  # a model that repeats itself would otherwise fill its context
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which could steer a terminal


def add_language_model(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "MODEL")
    parser.add_argument(
        "--quantize", metavar="FORMAT", help="quantize float weights on loading, such as to q4_k_m"
    )
    parser.add_argument("--gpu", action="store_true", help="run on a GPU")
    add_threads(parser)


def load_language_model(arguments: argparse.Namespace) -> tuple[LanguageModel, Gpu | None]:
    set_threads(arguments)
    gpu = Gpu() if arguments.gpu else None
    options = selectors(arguments)
    return LanguageModel.load(arguments.model, quantize=arguments.quantize, gpu=gpu, **options), gpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_language_model(parser)
    # Not nargs="?": before Python 3.12.7, that can't follow an option.
    parser.add_argument("prompt", metavar="[PROMPT]", help="or - for stdin").required = False
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt as it is, without the chat template"
    )
    parser.add_argument(
        "--max-tokens", type=int, metavar="N", help=f"in a reply (default: {_USUAL_MAX_TOKENS})"
    )
    parser.add_argument("--context", type=int, metavar="N", help="default: the model's own")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest")
    parser.add_argument("--top-k", type=int, default=40, metavar="K", help="default: %(default)s")
    parser.add_argument(
        "--top-p", type=float, default=0.95, metavar="P", help="default: %(default)s"
    )
    parser.add_argument("--repetition-penalty", type=float, default=1.0, metavar="X")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--timings", action="store_true", help="print each reply's speed on stderr")


def run(arguments: argparse.Namespace) -> None:
    sampler = LogitsProcessor(
        arguments.temperature,
        arguments.top_k,
        arguments.seed,
        arguments.top_p,
        repetition_penalty=arguments.repetition_penalty,
    )
    model, _ = load_language_model(arguments)
    sequence = model.start(arguments.context)
    most = _USUAL_MAX_TOKENS if arguments.max_tokens is None else arguments.max_tokens
    is_raw = arguments.raw or model.chat_template is None
    if is_raw and (arguments.prompt is None or arguments.system is not None):
        cause = "--raw is given" if arguments.raw else "this model has no chat template"
        raise ValueError(f"{cause}, so there must be a PROMPT to continue, and no --system")

    def answer(prompt: str | list[dict[str, str]]) -> str:
        reply = model.stream(prompt, most, sampler, sequence=sequence)
        text = _show(reply, sequence if arguments.timings else None)
        may_be_cut = arguments.max_tokens is None and sequence.position >= most
        if may_be_cut and sequence.position + 1 == len(model.encode(prompt)) + most:
            print(f"Stopped at {most} tokens; --max-tokens allows more.", file=sys.stderr)
        return text

    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    if arguments.prompt is not None:
        text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
        answer(text if is_raw else [*opening, {"role": "user", "content": text}])
        return

    messages = opening
    for line in _lines():
        if line == _CLEAR:
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            _check_fits(model.encode(asked), sequence.context)
        except ValueError as problem:  # at a terminal, a bad message must not end the chat
            if not sys.stdin.isatty():
                raise
            print(f"Not sent: {printable(problem)}. {_CLEAR} starts again.", file=sys.stderr)
        else:
            messages = [*asked, {"role": "assistant", "content": answer(asked)}]


def _check_fits(chat: list[int], context: int) -> None:
    if len(chat) > context:
        raise ValueError(f"the chat would have {len(chat)} tokens, and the context holds {context}")


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):  # Windows edits lines without it
            import readline  # noqa: F401
        print(f"{_CLEAR} starts again, Ctrl-C stops a reply, and Ctrl-D ends.", file=sys.stderr)
    while True:
        try:
            line = input("\n> " if is_terminal else "").strip()
        except EOFError:
            return
        if line:
            yield line


def _show(reply: Iterator[str], timed: Sequence | None) -> str:
    """Print a reply as it comes. At a terminal, Ctrl-C ends just the reply."""
    parts: list[str] = []
    start = first = time.perf_counter()
    prompt, is_terminal = 0, sys.stdout.isatty()
    try:
        for part in reply:
            if timed and not parts:
                first, prompt = time.perf_counter(), timed.position
            parts.append(part)
            shown = _CONTROL.sub(lambda found: printable(found[0]), part) if is_terminal else part
            print(shown, end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    finally:
        print(flush=True)
    if timed and parts:
        count = timed.position - prompt
        rate = f", then {count} at {count / (time.perf_counter() - first):.1f} a second" * bool(
            count
        )
        print(f"[the first token in {first - start:.2f} s{rate}]", file=sys.stderr)
    return "".join(parts)
