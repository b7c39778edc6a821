"""Layers over dense or quantized weights, after mistralrs-quant."""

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
]
