"""The table of model families. What a row doesn't say is as in Llama."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Family(NamedTuple):
    model_type: str  # in config.json
    architecture: str  # in GGUF
    defaults: Mapping[str, Any]  # transformers' values for the keys that config.json leaves out
    activation: Literal["silu", "gelu_tanh"] = "silu"
    qkv_bias: bool = False
    qk_norm: bool = False  # each head's query and key are normalised before RoPE
    post_norms: bool = False  # so are the results of attention and of the MLP
    norm_offset: float = 0.0  # added to the norms' weights; in GGUF it has been already
    scales_embedding: bool = False  # by the square root of the width
    interleaved_in_gguf: bool = False  # Q's and K's rows are reordered, for RoPE on neighbours
    has_experts: bool = False


_LLAMA = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}
_MISTRAL = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_MIXTRAL = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}
_QWEN = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_QWEN_MOE = {
    "num_key_value_heads": 4,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
}
_GEMMA = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10_000.0,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
}

FAMILIES = (
    Family("llama", "llama", _LLAMA, interleaved_in_gguf=True),
    Family("mistral", "llama", _LLAMA | _MISTRAL, interleaved_in_gguf=True),
    Family(
        "mixtral", "llama", _LLAMA | _MISTRAL | _MIXTRAL, interleaved_in_gguf=True, has_experts=True
    ),
    Family("qwen2", "qwen2", _LLAMA | _QWEN | {"max_window_layers": 28}, qkv_bias=True),
    Family(
        "qwen3", "qwen3", _LLAMA | _QWEN | {"max_window_layers": 28, "head_dim": 128}, qk_norm=True
    ),
    Family("qwen3_moe", "qwen3moe", _LLAMA | _QWEN | _QWEN_MOE, qk_norm=True, has_experts=True),
    Family(
        "gemma3_text",
        "gemma3",
        _LLAMA | _GEMMA,
        activation="gelu_tanh",
        qk_norm=True,
        post_norms=True,
        norm_offset=1.0,
        scales_embedding=True,
    ),
)
