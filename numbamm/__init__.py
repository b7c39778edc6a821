"""Fast, exact arithmetic for quantized models. Only the names in `__all__` are public."""

from . import nn
from ._errors import FormatError, GpuUnavailableError, NonFiniteGradientError
from ._version import __version__
from .compression.average import average_gradients
from .compression.compressor import GradientCompressor
from .compression.config import GradientCompressionConfig
from .compression.message import gradients_from_bytes, gradients_to_bytes
from .compression.packet import CompressedGradient
from .formats.table import FORMATS
from .gpu.config import (
    GpuConfig,
    GraphOptimizationLevel,
    MemoryStrategy,
    TensorCoresConfig,
    TensorDataType,
)
from .io import load, save
from .nn import Linear, MatMul, QMatMul, QuantMethod
from .ops import jit as _jit  # noqa: F401  (registers the overloads)
from .ops.array import QuantizedArray, dequantize
from .ops.concatenate import concatenate
from .ops.config import show_config
from .ops.gather import gather_qmatmul
from .ops.gpu import Gpu, gpu_available
from .ops.matmul import matmul
from .ops.qmatmul import qmatmul
from .ops.quantize import quantize
from .ops.search import qmatmul_top_k
from .ops.threads import get_num_threads, set_num_threads
from .ops.top_k import top_k

__all__ = [
    "FORMATS",
    "CompressedGradient",
    "FormatError",
    "Gpu",
    "GpuConfig",
    "GpuUnavailableError",
    "GradientCompressionConfig",
    "GradientCompressor",
    "GraphOptimizationLevel",
    "Linear",
    "MatMul",
    "MemoryStrategy",
    "NonFiniteGradientError",
    "QMatMul",
    "QuantMethod",
    "QuantizedArray",
    "TensorCoresConfig",
    "TensorDataType",
    "__version__",
    "average_gradients",
    "concatenate",
    "dequantize",
    "gather_qmatmul",
    "get_num_threads",
    "gpu_available",
    "gradients_from_bytes",
    "gradients_to_bytes",
    "load",
    "matmul",
    "nn",
    "qmatmul",
    "qmatmul_top_k",
    "quantize",
    "save",
    "set_num_threads",
    "show_config",
    "top_k",
]
