"""Measure a language model's perplexity on a text, and its KL divergence from a base model."""

import argparse

from tqdm import tqdm

from ..io.files import quoted
from ..io.text import read_text
from ..llm.model import LanguageModel
from ..llm.scoring import chunks_of, score
from .run import add_language_model, load_language_model

_USUAL_CONTEXT = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_language_model(parser)
    parser.add_argument("text", metavar="TEXT", help="a file of UTF-8 text")
    parser.add_argument("--base", metavar="MODEL", help="to compare with, such as the float model")
    parser.add_argument(
        "--context", type=int, metavar="N", help=f"tokens in a chunk (default: {_USUAL_CONTEXT})"
    )
    parser.add_argument("--chunks", type=int, metavar="N", help="score only the first N")


def run(arguments: argparse.Namespace) -> None:
    if arguments.chunks is not None and arguments.chunks < 1:
        raise ValueError(f"--chunks must be at least 1, got {arguments.chunks}")
    text = read_text(arguments.text)
    model, gpu = load_language_model(arguments)
    context = min(_USUAL_CONTEXT, model.context) if arguments.context is None else arguments.context
    chunks, base = chunks_of(model, text, context), None
    if arguments.base is not None:
        base = LanguageModel.load(arguments.base, gpu=gpu)
        if base.vocabulary != model.vocabulary or chunks_of(base, text, context) != chunks:
            raise ValueError(f"--base: {quoted(arguments.base)} has another tokenizer")
    chunks = chunks[: arguments.chunks]
    scores = score(model, tqdm(chunks, unit=" chunks", leave=False, disable=None), base)

    print(f"Scored {scores.tokens:,} tokens, in {len(chunks):,} x {len(chunks[0]):,}")
    for label, mean, form in (
        ("Perplexity", scores.perplexity, ".4f"),
        ("Base's perplexity", scores.base_perplexity, ".4f"),
        ("KL divergence", scores.divergence, ".6f"),
        ("Same top token", scores.agreement, ".2%"),
    ):
        if mean is not None:
            print(f"{label}: {mean.value:{form}} +/- {mean.error:{form}}")
