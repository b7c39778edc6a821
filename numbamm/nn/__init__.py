"""Layers over dense or quantized weights, after mistralrs-quant, and the pieces of a decoder."""

from .functional import rms_norm, rope, swiglu
from .kv_cache import KVCache, attention
from .linear import Linear, QMatMul
from .lora import LoraLinear
from .matmul import MatMul
from .protocols import (
    QuantMethod,
    SupportsDelta,
    SupportsDequantize,
    SupportsEmbedding,
    SupportsGather,
    SupportsQuantize,
    SupportsStats,
)

__all__ = [
    "KVCache",
    "Linear",
    "LoraLinear",
    "MatMul",
    "QMatMul",
    "QuantMethod",
    "SupportsDelta",
    "SupportsDequantize",
    "SupportsEmbedding",
    "SupportsGather",
    "SupportsQuantize",
    "SupportsStats",
    "attention",
    "rms_norm",
    "rope",
    "swiglu",
]
