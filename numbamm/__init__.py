"""Fast, exact arithmetic for quantized models. Only the names in `__all__` are public."""

from ._errors import FormatError
from ._version import __version__
from .formats.table import FORMATS
from .io import load
from .ops.array import QuantizedArray, dequantize
from .ops.qmatmul import qmatmul
from .ops.quantize import quantize
from .ops.threads import get_num_threads, set_num_threads

__all__ = [
    "FORMATS",
    "FormatError",
    "QuantizedArray",
    "__version__",
    "dequantize",
    "get_num_threads",
    "load",
    "qmatmul",
    "quantize",
    "set_num_threads",
]
