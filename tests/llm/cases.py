"""What the fixtures were made from, and ways to get at them."""

import json
import shutil
from pathlib import Path

import numpy as np

import numbamm as nmm
from numbamm.io.loading import locate
from numbamm.llm.stored import open_model

FIXTURES = Path(__file__).parent / "fixtures"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = "llama2", "llama3", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma3"
QUANTIZED = {"llama3": "q4_0", "qwen3_moe": "q8_0", "gemma3": "q8_0"}
PACKED = "mlx/llama3", "mlx/qwen3_moe", "mlx/gemma3", "bitsandbytes/qwen3", "awq/qwen2"
TOKENS = [(7 + 37 * place + place**2) % 384 for place in range(40)]
TEXTS = [
    "",
    " ",
    "The object's type, and THEY'LL see.",
    "  two\n\n\tlines  \r\n end ",
    "12 1234567 3.14",
    "naïve 日本語 🦙 é",
    "<|im_start|>user\nthe <think> of<|im_end|> <|im_",
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " What is a type? 日本 "},
]


def expected(name):
    with np.load(FIXTURES / name / "expected.npz") as arrays:
        return dict(arrays) | {"tokens": json.loads(arrays["tokens"].item())}


def altered(name, folder, **changes):
    """A copy of a model's folder, with other values in config.json."""
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **changes)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def stored(path):
    return open_model(*locate(FIXTURES / path, None, None))


def rewritten(path, target, metadata=(), tensors=()):
    """A copy of a GGUF or safetensors file with other keys and tensors. None removes one."""
    source = nmm.load(FIXTURES / path)
    keys, arrays = {**source.metadata, **dict(metadata)}, {**source, **dict(tensors)}
    keys, arrays = ({k: v for k, v in d.items() if v is not None} for d in (keys, arrays))
    nmm.save(target, arrays, metadata=keys)
    return target
