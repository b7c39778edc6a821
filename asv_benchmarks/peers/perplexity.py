"""llama.cpp's perplexity on a model quantized by `numbamm quantize` and by `llama-quantize`.

Both start from one float16 GGUF file and give every tensor the same type. To run a format at a
time: `python -m asv_benchmarks.peers.perplexity FOLDER [FORMAT ...]`.
"""

import contextlib
import ctypes
import io
import json
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import llama_cpp
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

import numbamm as nmm
from numbamm.cli import main

from .timing import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE_TYPES = {
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "iq4_nl": gguf.LlamaFileType.MOSTLY_IQ4_NL,
    "q4_k": gguf.LlamaFileType.MOSTLY_Q4_K_M,
}
_TOPICS = "objects", "execmodel", "types"  # prose from Python's language reference
_CHUNKS, _CONTEXT = 6, 512
_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


def _write_float_model(path: Path) -> None:
    config, tokenizer = (
        json.loads(Path(hf_hub_download(MODEL, name)).read_bytes())
        for name in ("config.json", "tokenizer.json")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds[token in special] for token in range(len(vocabulary))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in nmm.load(MODEL).items():
        weights = np.asarray(tensor).astype(np.float16 if tensor.ndim > 1 else np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring rows of a head, where transformers rotates its halves.
            rows = np.arange(len(weights)).reshape(-1, 2, head // 2)
            weights = weights[rows.transpose(0, 2, 1).reshape(-1)]
        writer.add_tensor(str(names.get_name(name, try_suffixes=[".weight"])), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _types(path: Path) -> dict[str, str]:
    return {n: t.format for n, t in nmm.load(path).items() if isinstance(t, nmm.QuantizedArray)}


def _quantize_both_ways(source: Path, format: str) -> dict[str, Path]:
    theirs, ours = source.with_name("theirs.gguf"), source.with_name("ours.gguf")
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype, parameters.nthread = FILE_TYPES[format], nmm.get_num_threads()
    if llama_cpp.llama_model_quantize(bytes(source), bytes(theirs), ctypes.byref(parameters)):
        raise SystemExit(f"llama.cpp could not quantize to {format}")
    overrides = [f"--override={name}={kind}" for name, kind in _types(theirs).items()]
    with contextlib.redirect_stdout(io.StringIO()):
        failed = main(["quantize", str(source), str(ours), "--format", format, *overrides])
    if failed or _types(ours) != _types(theirs):
        raise SystemExit(f"numbamm did not give llama.cpp's types for {format}")
    return {"llama-quantize": theirs, "numbamm": ours}


def _predictions(path: Path) -> Iterator[tuple[NDArray[np.float32], list[int]]]:
    """For each chunk of the text, the log-probabilities of each next token, and those tokens."""
    threads = nmm.get_num_threads()
    options: dict[str, Any] = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
    with contextlib.closing(
        llama_cpp.Llama(str(path), n_ctx=_CONTEXT, logits_all=True, **options)
    ) as model:
        text = re.sub(r"\s+", " ", " ".join(topics[name] for name in _TOPICS))
        tokens = model.tokenize(text.encode(), add_bos=False)
        for start in range(0, _CHUNKS * _CONTEXT, _CONTEXT):
            model.reset()
            model.eval(tokens[start : start + _CONTEXT])
            logits = model.scores[:_CONTEXT]
            logits -= logits.max(axis=1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
            yield logits, tokens[start + 1 : start + _CONTEXT + 1]


def _losses(predicted: NDArray[np.float32], following: list[int]) -> NDArray[np.float32]:
    return -predicted[np.arange(_CONTEXT), following]


def _rows(folder: Path, formats: Sequence[str]) -> Iterator[list[str]]:
    source, reference = folder / "float16.gguf", folder / "float16.npz"
    if not reference.exists():
        _write_float_model(source)
        chunks = [(p.copy(), _losses(p, following)) for p, following in _predictions(source)]
        np.savez(reference, *(p for p, _ in chunks), losses=[losses for _, losses in chunks])
    with np.load(reference) as floats:
        yield _row("float16", "", source, [*floats["losses"]], [np.zeros(1)])
        for format in formats:
            for maker, path in _quantize_both_ways(source, format).items():
                losses, divergences = [], []
                for chunk, (predicted, following) in enumerate(_predictions(path)):
                    expected = floats[f"arr_{chunk}"]
                    losses.append(_losses(predicted, following))
                    divergences.append((np.exp(expected) * (expected - predicted)).sum(axis=1))
                yield _row(FILE_TYPES[format].name[7:], maker, path, losses, divergences)


def _row(
    types: str, maker: str, path: Path, losses: list[NDArray[Any]], divergences: list[NDArray[Any]]
) -> list[str]:
    size, perplexity = path.stat().st_size / 1e6, np.exp(np.mean(losses, dtype=np.float64))
    return [types, maker, f"{size:.1f}", f"{perplexity:.2f}", f"{np.mean(divergences):.4f}"]


def report(folder: Path | None = None, formats: Sequence[str] = tuple(FILE_TYPES)) -> None:
    """`folder` keeps the float16 model and its predictions between runs."""
    llama_cpp.llama_log_set(_SILENCE, ctypes.c_void_p())
    print(f"{MODEL}, {_CHUNKS} chunks of {_CONTEXT} tokens\n")
    with tempfile.TemporaryDirectory() as scratch:
        header = "Types", "Made by", "MB", "Perplexity", "KL divergence from float16"
        print_table(header, _rows(folder or Path(scratch), formats))


if __name__ == "__main__":
    report(Path(sys.argv[1]), sys.argv[2:])
