"""`generate` and its kin, the checks of their arguments, and the two commands."""

import copy
import io
import pickle
import re
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from numbamm.cli import main
from numbamm.llm import LanguageModel, LogitsProcessor
from numbamm.llm import sequence as sequences

from ..processes import ROOT
from .cases import CHAT, FIXTURES, TOKENS, altered, edit_json

PATH = FIXTURES / "llama3"
PROMPTS = "The type", CHAT, TOKENS[:3], "An object's value can change, and its type can't."


@pytest.fixture
def model(load):
    return load("llama3")


@pytest.fixture
def command(capsys, monkeypatch):
    def command(*arguments, stdin="", status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return command


def greedy(model, prompt, count):
    """Each token from a pass of its own over all before it."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model.start().feed(tokens).argmax()))
    return tokens[len(prompt) :]


def test_generation_is_greedy_and_stops_at_an_end_token(load, tmp_path):
    model = load("qwen2")
    tokens = greedy(model, model.encode("The type"), 8)
    assert model.generate("The type", 8) == model.decode(tokens, special=False)
    assert "".join(model.stream("The type", 8)) == model.generate("The type", 8)
    assert model.generate("The type", 0) == ""
    edit_json(altered("qwen2", tmp_path) / "generation_config.json", eos_token_id=[2, tokens[4]])
    want = model.decode(tokens[: tokens.index(tokens[4])], special=False)
    assert LanguageModel.load(tmp_path).generate("The type", 8) == want


@pytest.mark.parametrize("temperature", [0, 3.0])
def test_a_batch_gives_what_each_prompt_gives_alone(model, temperature):
    def sampler(seed=1):
        return LogitsProcessor(temperature, seed=seed, repetition_penalty=1.3)

    alone = [model.generate(prompt, 150, sampler()) for prompt in PROMPTS]
    assert model.generate_many(PROMPTS, 150, sampler()) == alone
    each = model.generate_many(["The"] * 2, 9, [sampler(2), sampler(3)])
    assert each == [model.generate("The", 9, sampler(seed)) for seed in (2, 3)]
    assert model.generate_many([]) == []


def test_a_copy_of_a_model_and_its_sequence_still_belong_together(model):
    twin, sequence = copy.deepcopy([model, model.start()])
    assert twin.generate(CHAT, 3, sequence=sequence) == model.generate(CHAT, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_that_was_edited_on_windows(model, encoding, tmp_path):
    for file in altered("llama3", tmp_path).glob("*.j*"):
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert LanguageModel.load(tmp_path).encode(CHAT) == model.encode(CHAT)


def test_threads_share_a_model(model):
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(lambda prompt: model.generate(prompt, 20), PROMPTS * 2))
    assert got == model.generate_many(PROMPTS * 2, 20)


def test_a_sequence_spares_reading_a_prompts_start_again(model, monkeypatch):
    sequence, want = model.start(), model.generate(TOKENS, 5)
    model.generate([*TOKENS[:30], 1, 1], 5, sequence=sequence)
    fed, advance = [], sequences._advance
    monkeypatch.setattr(sequences, "_advance", lambda *a: fed.append(a[1].size) or advance(*a))
    assert model.generate(TOKENS, 5, sequence=sequence) == want
    assert fed[0] == 10


def test_a_sequence_changed_during_its_reply(model):
    sequence = model.start()
    reply = model.stream("The type", sequence=sequence)
    next(reply)
    sequence.feed([5])
    with pytest.raises(ValueError, match="changed while"):
        list(reply)


def test_the_context_is_never_outgrown_silently(model, caplog):
    with pytest.raises(ValueError, match="the prompt has 280 tokens, and the context holds 256"):
        model.stream(TOKENS * 7)
    assert model.generate(TOKENS, 9, sequence=model.start(42)) == model.generate(TOKENS, 3)
    assert caplog.messages == ["the reply is cut short: the context of 42 is full"]
    sequence = model.start(41)
    sequence.feed(TOKENS)
    with pytest.raises(ValueError, match="2 more tokens after 40 don't fit the context of 41"):
        sequence.feed([1, 2])
    assert sequence.tokens == tuple(TOKENS)


def test_special_tokens_in_encode_and_decode(model):
    text = "a<|im_end|>"
    assert model.encode(text)[-1] in model.end_tokens
    assert not model.end_tokens & {*model.encode(text, special=False)}
    assert model.decode(model.encode(text)) == text
    assert model.decode(model.encode(text), special=False) == "a"
    assert model.decode([]) == model.decode([383]) == ""  # which pads the vocabulary


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda m: m.start().feed([384]), (ValueError, IndexError), "384"),
        (lambda m: m.start().feed([-1]), (ValueError, IndexError), "-1"),
        (lambda m: m.start().feed([]), ValueError, "at least one"),
        (lambda m: m.start().feed([[1]]), ValueError, "one axis"),
        (lambda m: m.start().feed("text"), TypeError, "`encode` gives"),
        (lambda m: m.start().feed([1.0]), TypeError, "integers"),
        (lambda m: m.start().rewind(1), ValueError, "0 to 0"),
        (lambda m: m.start(257), ValueError, "1 to 256"),
        (lambda m: m.step([m.start()], [1, 2]), ValueError, "1 sequences and 2 tokens"),
        (lambda m: m.step([m.start()] * 2, [1, 2]), ValueError, "given twice"),
        (lambda m: m.step([LanguageModel.load(PATH).start()], [1]), ValueError, "another model"),
        (lambda m: m.generate(None), TypeError, "a prompt is"),
        (lambda m: m.generate(CHAT, chat_options=3), TypeError, "chat_options"),
        (lambda m: m.generate(np.array(3)), ValueError, "one axis"),
        (pickle.dumps, TypeError, "can't be pickled"),
        (lambda m: m.generate([]), ValueError, "no tokens"),
        (lambda m: m.generate("a", -1), ValueError, "max_tokens"),
        (lambda m: m.generate("a", sampler=0.7), TypeError, "LogitsProcessor"),
        (lambda m: m.generate_many("abc"), TypeError, "a list"),
        (lambda m: m.load(PATH, quantize="q9"), ValueError, "q4_k_m"),
        (lambda m: m.load(PATH, gpu="cuda"), TypeError, "Gpu"),
    ],
)
def test_bad_arguments(model, call, error, match):
    with pytest.raises(error, match=match):
        call(model)


def test_run_answers_a_prompt(model, command):
    assert (
        command("run", PATH, "--max-tokens=7", "The", "--raw").out
        == model.generate("The", 7) + "\n"
    )
    options = "--max-tokens=7", "--system", CHAT[0]["content"], "--timings"
    printed = command("run", PATH, "-", *options, stdin=CHAT[1]["content"])
    assert printed.out == model.generate(CHAT, 7) + "\n"
    assert "the first token in" in printed.err


def test_run_says_when_its_own_limit_ends_a_reply(command, monkeypatch):
    monkeypatch.setattr("numbamm.cli.run._USUAL_MAX_TOKENS", 3)
    assert "Stopped at 3 tokens" in command("run", PATH, "The").err


def test_a_chat_remembers_clears_and_says_when_it_is_full(model, command):
    first = [{"role": "user", "content": "one"}]
    reply = model.generate(first, 4)
    both = [*first, {"role": "assistant", "content": reply}, {"role": "user", "content": "two"}]
    lines = f"one\ntwo\n/clear\none\n{'long ' * 99}\n"
    printed = command("run", PATH, "--max-tokens=4", "--context=99", stdin=lines, status=1)
    assert printed.out == f"{reply}\n{model.generate(both, 4)}\n{reply}\n"
    assert "the context holds 99" in printed.err


def test_at_a_terminal_a_bad_message_loses_no_chat(command, monkeypatch):
    arguments = "run", PATH, "--max-tokens=4"
    want = command(*arguments, stdin="one\ntwo\n").out

    def typed():
        monkeypatch.setattr("sys.stdin.isatty", lambda: True)
        return ["one", "half a character: \udcc3", "two"]

    monkeypatch.setattr("numbamm.cli.run._lines", typed)
    printed = command(*arguments)
    assert printed.out == want
    assert "Not sent" in printed.err


def test_perplexity_and_divergence(model, load, command, tmp_path):
    text = "The type of an object determines the operations that it supports.\n" * 2
    (tmp_path / "text").write_text(text, "utf-16", newline="\r\n")
    quantized, tokens, losses, divergences = (
        load("llama3/quantized.gguf"),
        model.encode(text),
        [],
        [],
    )
    for chunk in tokens[:20], tokens[:1] + tokens[21:40]:
        logits = [m.start().feed(chunk, True)[10:19].astype(float) for m in (quantized, model)]
        ours, base = (z - np.logaddexp.reduce(z, axis=1, keepdims=True) for z in logits)
        losses.append(-ours[range(9), chunk[11:]])
        divergences.append((np.exp(base) * (base - ours)).sum(axis=1))
    arguments = "perplexity", PATH / "quantized.gguf", tmp_path / "text", "--context=20"
    printed = command(*arguments, "--chunks=2", "--base", PATH).out
    figures = {label: float(value) for label, value in re.findall(r"(.*): ([\d.]+)", printed)}
    assert figures["Perplexity"] == pytest.approx(np.exp(np.mean(losses)), 1e-5)
    assert figures["KL divergence"] == pytest.approx(np.mean(divergences), abs=2e-6)
    assert "another tokenizer" in command(*arguments, "--base", FIXTURES / "llama2", status=1).err


def test_the_example(model, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", "Hi", f"--model={PATH}", "--tokens=5", "--temperature=0"])
    runpy.run_path(str(ROOT / "examples" / "llama.py"), run_name="__main__")
    assert capsys.readouterr().out == model.generate([{"role": "user", "content": "Hi"}], 5) + "\n"


def test_a_model_without_a_tokenizer_gives_only_logits(model, tmp_path):
    (altered("llama3", tmp_path) / "tokenizer.json").unlink()
    bare = LanguageModel.load(tmp_path)
    np.testing.assert_array_equal(bare.start().feed(TOKENS), model.start().feed(TOKENS))
    with pytest.raises(ValueError, match="no tokenizer"):
        bare.generate("The")
