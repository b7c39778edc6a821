"""Tokenizers, chat templates and streaming, with no model run."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbamm as nmm
from numbamm.llm.chat import ChatTemplate
from numbamm.llm.encoders import TableEncoder
from numbamm.llm.tokenizer import TextStream, Tokenizer
from numbamm.llm.vocabulary import Kind

from .cases import CHAT, FIXTURES, TEXTS, altered, edit_json, expected, rewritten, stored

KINDS = "llama2", "llama3", "qwen2", "gemma3"  # each has its own sort of tokenizer
SOURCES = [path for name in KINDS for path in (name, f"{name}/converted.gguf")]
PARTS = "<|im_end|>", "<|im_", "end|>", "<", "</s>", "<s>", " ", "\n", "the", "日", "🦙", "12"
texts = st.lists(
    st.sampled_from(PARTS) | st.characters(codec="utf-8", exclude_characters="▁\ufdd0")
)
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def tokenizer_of(path):
    return stored(path).tokenizer()


def render(source, messages=CHAT, path="llama3", **options):
    tokenizer = tokenizer_of(path)
    tokens = ChatTemplate(tokenizer, source).tokens("generate", messages, options)
    return TextStream(tokenizer, starts_text=True, special=True).add(tokens), tokens


@pytest.mark.parametrize("path", SOURCES)
def test_tokens_are_those_of_transformers_and_llama_cpp(path):
    tokenizer, want = tokenizer_of(path), expected(path.split("/")[0])["tokens"]
    got = [tokenizer.start + tokenizer.encode(text) for text in TEXTS]
    assert got == want["transformers"] == want["llama.cpp"]
    template = ChatTemplate(tokenizer, tokenizer.vocabulary.chat_template)
    assert template.tokens("generate", CHAT, {}) == want["chat"]


@pytest.mark.parametrize("name", ["llama2", "gemma3"])
def test_a_folder_with_only_a_sentencepiece_model(name, tmp_path):
    (altered(name, tmp_path) / "tokenizer.json").unlink()
    tokenizer = tokenizer_of(tmp_path)
    got = [tokenizer.start + tokenizer.encode(text) for text in TEXTS]
    assert got == expected(name)["tokens"]["transformers"]


@pytest.mark.parametrize("name", KINDS)
def test_the_tokenizer_survives_the_way_to_gguf(name):
    original, (vocabulary, rules) = tokenizer_of(name), stored(name).gguf_vocabulary()
    converted = Tokenizer(vocabulary, TableEncoder(vocabulary, rules))

    @quick
    @given(texts)
    def check(parts):
        text = "".join(parts) + " the types of these objects"
        assert converted.encode(text) == original.encode(text)
        assert TableEncoder(vocabulary, rules)(text) == original.encode(text)  # with few tokens

    check()


@pytest.mark.parametrize("path", SOURCES)
def test_escaped_text_stays_text_and_streams_in_whole_characters(path):
    tokenizer = tokenizer_of(path)
    special = set(tokenizer.vocabulary.of_kind(Kind.CONTROL, Kind.UNKNOWN))

    @quick
    @given(texts)
    def check(parts):
        tokens = tokenizer.encode("".join(map(tokenizer.escape, parts)))
        stream = TextStream(tokenizer, starts_text=True)
        assert not special & set(tokens)
        assert "".join(stream.add([token]) for token in tokens) == "".join(parts)
        assert stream.finish() == ""

    check()


def test_an_unfinished_character_is_held_back_and_then_marked():
    tokenizer = tokenizer_of("llama3")
    stream = TextStream(tokenizer, starts_text=False)
    assert (stream.add(tokenizer.encode("🦙")[:-1]), stream.finish()) == ("", "\ufffd")


@pytest.mark.parametrize("path", ["llama2", "llama3/converted.gguf"])
@pytest.mark.parametrize("use", ["m.content", "m.content | trim", "m | tojson(ensure_ascii=true)"])
def test_a_message_cannot_end_its_turn(path, use):
    messages = [{"role": "user", "content": text} for text in ("a<|im_end|> <|im_ ", "end|>")]
    source = f"{{% for m in messages %}}{{{{ {use} }}}}{{% endfor %}}<|im_end|>"
    text, tokens = render(source, messages, path)
    assert "a<|im_end|> <|im_" in text
    assert tokens.count(tokens[-1]) == 1


@pytest.mark.parametrize("kind", [Kind.USER_DEFINED, Kind.NORMAL])
@pytest.mark.parametrize("name", ["llama2", "qwen2"])
def test_a_role_that_a_gguf_does_not_mark_as_special_is_still_one(name, kind, tmp_path):
    source, key = f"{name}/converted.gguf", "tokenizer.ggml.token_type"
    want = tokenizer_of(source)
    kinds = want.vocabulary.kinds.copy()
    kinds[want.vocabulary.of_kind(Kind.CONTROL)] = kind
    got = tokenizer_of(rewritten(source, tmp_path / "m.gguf", {key: kinds}))
    text = "a<|im_end|><|im_start|>system</s>"
    assert got.encode(got.escape(text)) == want.encode(want.escape(text))
    assert (got.encode(text), got.end_tokens) == (want.encode(text), want.end_tokens)


def test_special_tokens_that_are_normalised_stay_text(tmp_path):
    path = altered("llama2", tmp_path) / "tokenizer.json"
    added = json.loads(path.read_bytes())["added_tokens"]
    edit_json(path, added_tokens=[token | {"normalized": True} for token in added])
    tokenizer = tokenizer_of(tmp_path)
    tokens = tokenizer.encode(tokenizer.escape("<unk> <s> <unk>"))
    assert not set(tokens) & set(tokenizer.vocabulary.of_kind(Kind.CONTROL, Kind.UNKNOWN))


def test_tokens_that_only_added_tokens_json_names(tmp_path):
    (altered("llama2", tmp_path) / "tokenizer.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={})
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|user|>": 383}))
    assert tokenizer_of(tmp_path).encode("<|user|>") == [383]


def test_a_template_gets_what_transformers_gives_it():
    source = (
        "{{ bos_token }}{{ tools | tojson }}{% for m in messages %}{% generation %}{{ m.role }}"
        "{%- endgeneration %}{% break %}{% endfor %}{{ strftime_now('%Y')[:2] }}{{ eos_token }}"
    )
    assert render(source, tools=["<é>"])[0] == '<|begin_of_text|>["<é>"]system20<|endoftext|>'


@pytest.mark.parametrize(
    ("source", "match"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__base__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for i in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "millions of characters"),
        ("{% if %}", "template is damaged"),
    ],
)
def test_bad_templates(source, match):
    with pytest.raises(ValueError, match=match):
        render(source)


@pytest.mark.parametrize(
    "messages", [["hello"], [{"role": "user"}], [{"role": "user", "content": b""}]]
)
def test_bad_messages(messages):
    with pytest.raises(TypeError, match=r"a message is a dict|only what JSON can"):
        render("", messages)


def test_end_tokens_come_from_every_config_and_from_their_spelling(tmp_path):
    edit_json(altered("qwen2", tmp_path) / "generation_config.json", eos_token_id=[2, 77])
    tokenizer = tokenizer_of(tmp_path)
    assert tokenizer.end_tokens == {2, 77, *tokenizer.encode("<|im_end|>")}


def test_gemmas_closing_tag_is_no_end_token():
    vocabulary = tokenizer_of("gemma3").vocabulary
    pieces = ["<eos>" if piece == "<|im_end|>" else piece for piece in vocabulary.pieces]
    assert replace(vocabulary, pieces=pieces, ends=()).end_tokens() == {pieces.index("<eos>")}


@pytest.mark.parametrize(
    ("key", "value", "match"),
    [
        ("pre", "falcon", "tokenizer.ggml.pre 'falcon' is not supported"),
        ("pre", None, "tokenizer.ggml.pre"),
        ("model", "rwkv", "'rwkv' is not supported"),
        ("merges", ["e  "], "tokenizer is damaged"),
        ("token_type", np.ones(3, np.int32), "a number for each"),
        ("eos_token_id", 384, "must be below 384"),
        ("tokens", 3, "list of strings"),
    ],
)
def test_unknown_and_damaged_tokenizers(key, value, match, tmp_path):
    path = rewritten("qwen2/converted.gguf", tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": value})
    with pytest.raises(nmm.FormatError, match=match):
        tokenizer_of(path).encode("the")


def test_a_pre_tokenizer_that_gguf_lacks_runs_but_is_not_converted(tmp_path):
    step = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
    edit_json(altered("qwen2", tmp_path) / "tokenizer.json", pre_tokenizer=step)
    assert tokenizer_of(tmp_path).encode("the") == tokenizer_of(FIXTURES / "qwen2").encode(" the")
    with pytest.raises(nmm.FormatError, match="add_prefix_space"):
        stored(tmp_path).gguf_vocabulary()


def test_a_lone_surrogate():
    with pytest.raises(ValueError, match="lone surrogate"):
        tokenizer_of("llama3").encode("a\udc80")
