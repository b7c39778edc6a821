"""Generate text with a Llama model from Hugging Face, quantized as it loads.

pip install tokenizers
python examples/llama.py "Why is the sky blue?" --format q4_0
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

import numbamm as nmm
from numbamm.moshi import LogitsProcessor
from numbamm.nn import KVCache, attention, rms_norm, rope, swiglu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def model_file(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


class Llama:
    def __init__(self, model: str = MODEL, format: str | None = None) -> None:
        self.config = config = json.loads(model_file(model, "config.json").read_bytes())
        config |= config.get("rope_parameters") or {}  # where transformers 5 keeps them
        extras = [config.get(key) for key in ("rope_scaling", "attention_bias", "mlp_bias")]
        is_scaled = config.get("rope_type", "default") != "default"
        if config["model_type"] != "llama" or is_scaled or any(extras):
            raise ValueError(f"{model} is not a plain Llama, without biases or RoPE scaling")
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        tensors = nmm.load(model)

        def vector(name: str) -> NDArray[np.float32]:
            return np.asarray(tensors[f"{name}.weight"], np.float32)

        def matrix(*names: str) -> Any:
            """Matrices with the same input become one, which saves calls."""
            weights = np.concatenate([tensors[f"{name}.weight"] for name in names])
            return nmm.quantize(weights, format) if format else weights

        self.embedding = tensors["model.embed_tokens.weight"]
        self.layers = [
            (
                vector(f"{layer}.input_layernorm"),
                matrix(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
                matrix(f"{layer}.self_attn.o_proj"),
                vector(f"{layer}.post_attention_layernorm"),
                matrix(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                matrix(f"{layer}.mlp.down_proj"),
            )
            for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"]))
        ]
        self.norm = vector("model.norm")
        self.head = matrix("lm_head" if "lm_head.weight" in tensors else "model.embed_tokens")
        self.project = nmm.qmatmul if format else lambda x, weights: nmm.matmul(x, weights.T)

    def caches(self, length: int, dtype: Any = np.float16) -> list[KVCache]:
        return [KVCache(self.kv_heads, self.head_size, length, dtype) for _ in self.layers]

    def logits(
        self, tokens: Sequence[int], caches: list[KVCache], rows: Any = -1
    ) -> NDArray[np.float32]:
        """Feed the next tokens, and give the logits that follow those of `rows`."""
        eps, base, project = self.config["rms_norm_eps"], self.config["rope_theta"], self.project
        heads, turned = self.heads, self.heads + self.kv_heads
        x = np.asarray(self.embedding[list(tokens)], np.float32)
        for (norm1, qkv, out, norm2, up, down), cache in zip(self.layers, caches, strict=True):
            fused = project(rms_norm(x, norm1, eps), qkv).reshape(len(x), -1, self.head_size)
            qk = rope(fused[:, :turned], cache.position, base=base)
            mixed = attention(qk[:, :heads], qk[:, heads:], fused[:, turned:], cache)
            x += project(mixed.reshape(len(x), -1), out)
            x += project(swiglu(project(rms_norm(x, norm2, eps), up)), down)
        return np.asarray(project(rms_norm(x[rows], self.norm, eps), self.head))

    def generate(self, prompt: list[int], most: int, sampler: LogitsProcessor) -> Iterator[int]:
        caches, tokens = self.caches(len(prompt) + most), prompt
        for _ in range(most):
            tokens = [sampler.sample(self.logits(tokens, caches))]
            if np.isin(tokens[0], self.config["eos_token_id"]):
                return
            yield tokens[0]


def main() -> None:
    from tokenizers import Tokenizer, decoders

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default=MODEL, help="a folder or a hub id")
    parser.add_argument("--format", help="such as q4_0 or q8_0 (default: not quantized)")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.2)
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(model_file(arguments.model, "tokenizer.json")))
    text = arguments.prompt
    if tokenizer.token_to_id("<|im_start|>") is not None:  # a chat model
        text = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    llama, stream = Llama(arguments.model, arguments.format), decoders.DecodeStream()
    sampler = LogitsProcessor(arguments.temperature, 50, arguments.seed)
    times = []
    for token in llama.generate(tokenizer.encode(text).ids, arguments.tokens, sampler):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
