"""Adapters for torch: quantized layers, and gradient compression for DDP.

Only this package imports torch, and `import numbamm` does not import it.
"""

from .ddp import compress_gradients
from .linear import Linear
from .swap import quantize_

__all__ = ["Linear", "compress_gradients", "quantize_"]
